"""What is expected of a dataset, and the tables that it is checked on. validation.py runs the checks."""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from nudgeflow.config.data import DataSettings
from nudgeflow.data.demonstrations.ingest import faulty_episodes, read_ingested
from nudgeflow.data.duplicates import CONFLICT, DUPLICATE, NOT_FAULTS
from nudgeflow.data.identity import DECIMAL_COMMA
from nudgeflow.data.ingest import IngestedRow, read_entries, read_unusable
from nudgeflow.data.profile import QUANTILES, TRAITS, Profile, label_drift
from nudgeflow.rewards.base import Grader

COLUMNS = ("id", "place", "kind", "prompt", "answer", "solution", "prompt_length", "fault", "detail", "duplicate")
EMPTY_CELLS = ["no prompt", "no answer", "no tests", "empty reply"]
CHARACTERS_PER_TOKEN = 5  # generous: preparation counts the real tokens
DRIFT_FACTOR = 2.0
DRIFT_SHARE = 0.2
OWN_REMEDY = "Correct the rows, or change `data.expectations`."
STEP_COLUMNS = ["place", "episode", "seed", "step", "instruction", "height", "width", "dimensions", "fault", "detail"]


@dataclass(frozen=True)
class Check:
    """An expectation of a table, with what to tell the user when it is not met."""

    type: str
    kwargs: dict[str, Any]
    stops: bool
    finding: str  # what it means when the expectation is not met
    remedy: str


@dataclass(frozen=True)
class Table:
    name: str
    frame: pd.DataFrame
    checks: Sequence[Check]


def dataset_tables(settings: DataSettings, ingested: Path, name: str, grader: Grader, profile: Profile) -> list[Table]:
    """All of a dataset's rows with the built-in checks, and its kept rows with the user's. Adds to `profile`."""
    trained_on = name not in settings.benchmarks
    own = own_checks(settings, name)
    rows: list[tuple[Any, ...]] = []
    short_columns: list[dict[str, str]] = []
    for problem, _, place, reason, detail in read_entries(ingested, name):
        if not reason:
            if own:
                short_columns.append(problem.meta)
            if name in settings.train_names:
                profile.add(problem)
        text, fault = problem.text, None if reason in NOT_FAULTS else reason
        content = (problem.id, place, problem.kind, text, problem.gold_text or None, problem.solution, len(text))
        rows.append((*content, fault, detail, reason == DUPLICATE))
    for reject in read_unusable(ingested, name):
        rows.append((None, reject["place"], *[None] * 5, reject["reason"], reject["detail"], False))
    frame = pd.DataFrame(rows, columns=COLUMNS, dtype=object).astype({"prompt_length": float, "duplicate": bool})
    verdicts = _solution_verdicts(read_entries(ingested, name), settings.solutions_checked if trained_on else 0, grader)
    frame["solution_verdict"] = pd.Series(verdicts, dtype=object)
    tables = [Table(name, frame, _built_in_checks(settings))]
    if own:
        tables.append(Table(f"{name} (your expectations)", _kept_rows(frame, short_columns), own))
    return tables


def own_checks(settings: DataSettings, name: str) -> list[Check]:
    return [
        Check(
            given.type, given.kwargs, given.severity == "stop", f"{given.type}({given.kwargs}) is not met", OWN_REMEDY
        )
        for given in settings.expectations
        if name in given.datasets or (name not in settings.benchmarks and not given.datasets)
    ]


def drift_table(settings: DataSettings, profile: Profile, champion: dict[str, Any]) -> Table:
    def check(expectation: str, finding: str, **kwargs: Any) -> Check:
        remedy = "Check that this is the data you meant to train on; `nudgeflow data diff` compares two datasets."
        return Check(expectation, kwargs, settings.on_drift == "stop", finding, remedy)

    lengths = champion["prompt_length"]
    ranges = [[length / DRIFT_FACTOR, length * DRIFT_FACTOR] for length in lengths]
    checks = [
        check(
            "expect_table_row_count_to_be_between",
            f"there are under half as many rows as the champion's {champion['rows']:,}",
            min_value=int(champion["rows"] / DRIFT_FACTOR),
        ),
        check(
            "expect_column_quantile_values_to_be_between",
            f"prompt lengths have moved from the champion's {lengths} characters at quantiles {list(QUANTILES)}",
            column="prompt_length",
            quantile_ranges={"quantiles": list(QUANTILES), "value_ranges": ranges},
        ),
    ]
    checks += [
        check(
            "expect_column_mean_to_be_between",
            f"the share of rows with {trait} has moved from the champion's {share:.2f}",
            column=trait,
            min_value=share - DRIFT_SHARE,
            max_value=share + DRIFT_SHARE,
        )
        for trait, share in champion["shares"].items()
    ]
    frame = pd.DataFrame(profile.traits, columns=TRAITS, dtype=float).assign(prompt_length=profile.lengths)
    if drift := label_drift(champion, profile.summary()):
        moves = ", ".join(f"{name!r} from {before:.0%} to {after:.0%}" for name, before, after in drift[:3])
        frame["labels_moved"] = sum(abs(after - before) for _, before, after in drift) / 2  # total variation
        finding = f"the labels' shares have moved from the champion's, most of all {moves}"
        checks.append(check("expect_column_max_to_be_between", finding, column="labels_moved", max_value=DRIFT_SHARE))
    return Table("drift from the champion's data", frame, checks)


def demonstration_table(settings: DataSettings, ingested: Path, name: str) -> Table:
    faults = faulty_episodes(read_ingested(ingested, name))
    rows = [
        {key: step.get(key) for key in STEP_COLUMNS}
        | {"dimensions": len(step["action"]) if isinstance(step["action"], list) else 1}
        | {"fault": faults.get(step["episode"]), "detail": step["episode"]}
        for step in read_ingested(ingested, name)
    ]
    mostly, share = _required_share(settings), f"{100 * settings.max_rejected_share:g}%"
    sound, one = "expect_column_values_to_be_null", "expect_column_unique_value_count_to_be_between"
    checks = [
        Check("expect_table_row_count_to_be_between", {"min_value": 1}, True, "it has no steps", "Check the files."),
        Check(
            sound,
            {"column": "fault", "mostly": mostly},
            True,
            f"more than {share} of the steps are in faulty episodes",
            "Correct them, or raise `data.max_rejected_share`.",
        ),
        Check(sound, {"column": "fault"}, False, "some episodes are faulty", "They are dropped."),
        *(
            Check(one, {"column": side, "max_value": 1}, False, f"the images differ in {side}", "Check the camera.")
            for side in ("height", "width")
        ),
    ]
    return Table(name, pd.DataFrame(rows, columns=STEP_COLUMNS), [*checks, *own_checks(settings, name)])


def _built_in_checks(settings: DataSettings) -> list[Check]:
    def check(expectation: str, column: str, finding: str, remedy: str, **kwargs: Any) -> Check:
        stops = "mostly" in kwargs
        return Check(f"expect_column_values_to_{expectation}", {"column": column, **kwargs}, stops, finding, remedy)

    mostly = _required_share(settings)
    limit = f"more than {settings.max_rejected_share * 100:g}% of"
    correct = "Correct them, or raise `data.max_rejected_share`."
    dropped = "They are dropped, and listed in rejects.jsonl."
    longest = settings.max_prompt_tokens * CHARACTERS_PER_TOKEN
    passed = {"value_set": ["correct"]}
    return [
        Check("expect_table_row_count_to_be_between", {"min_value": 1}, True, "it has no rows", "Check the files."),
        check("be_null", "fault", f"{limit} the rows are faulty", correct, mostly=mostly),
        check("not_be_in_set", "fault", "some cells are empty", dropped, value_set=EMPTY_CELLS),
        check("not_be_in_set", "fault", "some prompts have conflicting answers", dropped, value_set=[CONFLICT]),
        check("be_in_set", "fault", "some rows do not fit the schema", dropped, value_set=[*EMPTY_CELLS, CONFLICT]),
        check("be_in_set", "duplicate", "some rows repeat others", dropped, value_set=[False]),
        check(
            "not_match_regex",
            "answer",
            "some answers may have a decimal comma",
            "They are graded as lists; write decimals with a point.",
            regex=DECIMAL_COMMA.pattern,
        ),
        check(
            "be_between",
            "prompt_length",
            f"some prompts have over {longest:,} characters",
            "Those over `data.max_prompt_tokens` are dropped.",
            max_value=longest,
        ),
        check(
            "be_in_set",
            "solution_verdict",
            f"{limit} the solutions checked fail their own grader",
            correct,
            mostly=mostly,
            **passed,
        ),
        check("be_in_set", "solution_verdict", "some solutions fail their own grader", "Correct them.", **passed),
    ]


def _required_share(settings: DataSettings) -> float:
    """Great Expectations' `mostly`. The margin lets a dataset pass that is exactly at the limit."""
    return max(1 - settings.max_rejected_share - 1e-9, 0)


def _kept_rows(frame: pd.DataFrame, short_columns: list[dict[str, str]]) -> pd.DataFrame:
    kept = frame[frame["detail"].isna()].reset_index(drop=True)
    for column, values in pd.DataFrame(short_columns).items():
        if column not in kept:
            numbers = pd.to_numeric(values, errors="coerce")
            kept[column] = numbers if numbers.count() == values.count() else values
    return kept


def _solution_verdicts(entries: Iterable[IngestedRow], size: int, grader: Grader) -> dict[int, str]:
    """By row, for the solutions with the highest ids: a random sample that is the same in every run and row order."""
    kept = ((row, entry.problem) for row, entry in enumerate(entries) if not entry.reason)
    solved = ((problem.id, row, problem) for row, problem in kept if problem.solution and problem.kind != "dialogue")
    sample = {row: problem for _, row, problem in heapq.nlargest(size, solved)}
    grades = grader.grade(list(sample.values()), [each.solution or "" for each in sample.values()]) if sample else []
    pairs = zip(sample, grades, strict=True)
    # A grader's own failure says nothing about the solution.
    return {row: grade.verdict for row, grade in pairs if grade.verdict != "error" and not grade.is_outage}
