"""Sends each response to its dataset's grader, retries outages, and stops when the graders keep failing."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from nudgeflow.config.rewards import RewardSettings, WeightedGrader
from nudgeflow.errors import FatalError, InputError
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade, Grader, GraderOutageError, GradeVerdict, graders_of
from nudgeflow.rewards.choice import grade_choice
from nudgeflow.rewards.labels import grade_labels
from nudgeflow.rewards.matching import grade_exact
from nudgeflow.rewards.math_grader import MathGrader
from nudgeflow.rewards.pool import Pool
from nudgeflow.rewards.sql_grader import SqlGrader

MIN_SAMPLE = 20  # at the default rate, one early failure does not stop a stage


class PluginGrader(Pool):
    """A user's function of (problem, response), run in the pool."""

    def grade(self, problems: Sequence[Problem], responses: Sequence[str]) -> list[Grade]:
        return self.map(list(zip(problems, responses, strict=True)))


class RegexGrader(Pool):
    def __init__(self, settings: RewardSettings) -> None:
        super().__init__("nudgeflow.rewards.matching:grade_regex", settings)

    def grade(self, problems: Sequence[Problem], responses: Sequence[str]) -> list[Grade]:
        return self.map([(*pair, self._settings) for pair in zip(problems, responses, strict=True)])


@dataclass(frozen=True)
class InProcessGrader:
    """For a function that is always quick."""

    function: Callable[[Problem, str], Grade]

    def grade(self, problems: Sequence[Problem], responses: Sequence[str]) -> list[Grade]:
        return [self.function(*pair) for pair in zip(problems, responses, strict=True)]


class Router:
    """A `Grader` for any mix of datasets. `counts` holds the verdicts given so far."""

    def __init__(self, settings: RewardSettings, reward_model: Path | None, cleanup: ExitStack) -> None:
        self.counts: Counter[GradeVerdict] = Counter()
        self.min_sample = MIN_SAMPLE  # the error limit is a share of at least this many responses
        self._settings = settings
        self._reward_model = reward_model
        self._cleanup = cleanup
        self._graders: dict[str, Grader] = {}
        self._tallies: dict[str, Counter[str]] = defaultdict(Counter)  # by grader: responses `graded`, and `failed`

    def grade(self, problems: Sequence[Problem], responses: Sequence[str], subject: str | None = None) -> list[Grade]:
        """A batch named by `subject` meets the error limit alone, so that other models and sets cannot dilute it."""
        lists = [graders_of(self._settings, problem) for problem, _ in zip(problems, responses, strict=True)]
        entries = {id(entry): entry for each in lists for entry in each}
        keys = {
            place: entry.model_dump_json(exclude={"weight", "name"}, exclude_unset=True)
            for place, entry in entries.items()
        }
        rows_of = defaultdict(list)
        for row, each in enumerate(lists):
            for key in dict.fromkeys(keys[id(entry)] for entry in each):
                rows_of[key].append(row)
        grades: dict[tuple[str, int], Grade] = {}
        for key, entry in {keys[place]: entry for place, entry in entries.items()}.items():
            if key not in self._graders:
                self._graders[key] = self._start(entry.grader, self._settings.of(entry))
            rows = rows_of[key]
            batch = self._with_retries(key, [problems[row] for row in rows], [responses[row] for row in rows])
            self._check_failures(
                entry.grader, batch, Counter() if subject else self._tallies[key], subject or "responses"
            )
            grades.update(((key, row), grade) for row, grade in zip(rows, batch, strict=True))
        combined = [
            _weighted_mean(each, [grades[keys[id(entry)], row] for entry in each]) for row, each in enumerate(lists)
        ]
        self.counts.update(grade.verdict for grade in combined)
        return combined

    def _with_retries(self, key: str, problems: list[Problem], responses: list[str]) -> list[Grade]:
        grades = self._graders[key].grade(problems, responses)
        for retry in range(self._settings.retries):
            if not (rows := [row for row, grade in enumerate(grades) if grade.is_outage]):
                break
            time.sleep(self._settings.retry_delay_seconds * 2**retry)
            again = self._graders[key].grade([problems[row] for row in rows], [responses[row] for row in rows])
            for row, grade in zip(rows, again, strict=True):
                grades[row] = grade
        return grades

    def _start(self, name: str, settings: RewardSettings) -> Grader:
        """Graders with slow imports are imported only here."""
        quick: dict[str, Any] = {
            "exact": partial(grade_exact, options=settings),
            "choice": grade_choice,
            "labels": grade_labels,
        }
        if name in quick:
            return InProcessGrader(quick[name])
        if name == "chrf":
            from nudgeflow.rewards.chrf import grade_chrf

            return InProcessGrader(grade_chrf)
        if name == "json":
            from nudgeflow.rewards.json_grader import JsonGrader

            return JsonGrader(settings)
        if name == "code":
            from nudgeflow.rewards.code_grader import CodeGrader

            return self._cleanup.enter_context(closing(CodeGrader(settings)))
        if name == "rubric":
            from nudgeflow.rewards.rubric import RubricGrader

            assert settings.rubric  # the settings are refused without
            return self._cleanup.enter_context(closing(RubricGrader(settings.rubric)))
        if name == "reward-model":
            if settings.reward_model is None:
                raise InputError(
                    "A prompt with no reply needs a judge. Set rewards.reward_model.name, or rewards.rubric."
                )
            from nudgeflow.rewards.reward_model import RewardModelGrader

            return RewardModelGrader(settings.reward_model, self._reward_model)
        pooled: dict[str, Any] = {"math": MathGrader, "regex": RegexGrader, "sql": SqlGrader}
        return self._cleanup.enter_context(closing(pooled.get(name, partial(PluginGrader, name))(settings)))

    def _check_failures(self, name: str, grades: list[Grade], counts: Counter[str], subject: str) -> None:
        """The rate is each grader's own, so that a healthy one cannot hide a broken one."""
        failures = [grade for grade in grades if grade.verdict == "error" or grade.is_outage]
        least = self.min_sample if subject == "responses" else MIN_SAMPLE
        counts.update(graded=len(grades), failed=len(failures))
        if failures and counts["failed"] > self._settings.max_error_rate * max(counts["graded"], least):
            message = (
                f"The {name} grader failed on {counts['failed']} of {counts['graded']} {subject}, more than "
                f"rewards.max_error_rate ({self._settings.max_error_rate:g}) allows. Last: {failures[-1].detail}"
            )
            if all(grade.is_outage for grade in failures):
                raise GraderOutageError(message)
            raise FatalError(f"{message}. Have it return 0 for a response that it cannot read, or raise the limit.")


def _weighted_mean(entries: Sequence[WeightedGrader], grades: Sequence[Grade]) -> Grade:
    """The weighted mean. A part that is excused excuses the whole, and one that failed counts as 0."""
    if len(grades) == 1:
        return grades[0]
    if excused := [grade for grade in grades if grade.excused]:
        return max(excused, key=lambda grade: grade.is_outage)
    titled = list(zip((entry.title for entry in entries), grades, strict=True))
    parts = {title: grade.reward or 0.0 for title, grade in titled}
    reward = sum(entry.weight * parts[entry.title] for entry in entries) / sum(entry.weight for entry in entries)
    parts |= {f"{title}/{name}": score for title, grade in titled for name, score in grade.parts.items()}
    detail = "; ".join(f"{title}: {grade.detail or grade.verdict}" for title, grade in titled)
    verdicts = {grade.verdict for grade in grades}
    label = next((grade.label for grade in grades if grade.label is not None), None)
    return Grade("correct" if verdicts == {"correct"} else "wrong", reward, detail, parts=parts, label=label)


@dataclass(frozen=True)
class PerBatchGrader:
    """A `Grader` that holds each batch to the error limit on its own. `subject` names the batch in the message."""

    router: Router
    subject: str

    def grade(self, problems: Sequence[Problem], responses: Sequence[str]) -> list[Grade]:
        return self.router.grade(problems, responses, self.subject)


@contextmanager
def open_grader(settings: RewardSettings, reward_model: Path | None = None) -> Iterator[Router]:
    """Graders start when first used and stop on leaving. `reward_model` is the folder of a trained one."""
    with ExitStack() as cleanup:
        yield Router(settings, reward_model, cleanup)
