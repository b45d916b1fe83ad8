"""Tells the user which rows `prepare` dropped: by reason, and by label or slice."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TypedDict

from nudgeflow.config.data import DataSettings
from nudgeflow.data.duplicates import CONFLICT
from nudgeflow.problem import Problem

TOO_LONG = "prompt too long"
OVERLAP = "occurs in an evaluation set"
REMOVALS = "removals.json"

LABEL = "answer"  # never among a row's short columns
MAX_VALUES = 200  # a column with more is an id, or free text
MIN_ROWS_PER_VALUE = 5
UNEVEN_SHARE, UNEVEN_ROWS = 0.1, 10
NAMED = 5


class Removal(TypedDict):
    dataset: str
    column: str
    value: str
    rows: int
    removed: int
    reasons: dict[str, int]
    uneven: bool  # whether it lost far more than the dataset's other rows did


class Removals:
    """Counts the dropped rows by label and by slice, to show when one lost far more than the others."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        self._removed: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
        self._all_rows, self._all_removed = Counter[str](), Counter[str]()

    def read(self, problem: Problem) -> None:
        self._all_rows[problem.dataset] += 1
        for column, value in self._cells(problem):
            self._rows[problem.dataset, column][value] += 1

    def remove(self, problem: Problem, reason: str) -> None:
        self._all_removed[problem.dataset] += 1
        for column, value in self._cells(problem):
            self._removed[problem.dataset, column, value][reason] += 1

    def table(self) -> list[Removal]:
        """Each label and slice that lost a row. The uneven ones come first, then the greatest losses."""
        found: list[Removal] = []
        for (dataset, column, value), reasons in sorted(self._removed.items()):
            values = self._rows[dataset, column]
            if len(values) <= min(MAX_VALUES, values.total() / MIN_ROWS_PER_VALUE):
                rows, removed = values[value], reasons.total()
                others = self._all_rows[dataset] - rows
                others_share = (self._all_removed[dataset] - removed) / others if others else 1
                uneven = removed >= UNEVEN_ROWS and removed / rows >= others_share + UNEVEN_SHARE
                counts = Removal(
                    dataset=dataset,
                    column=column,
                    value=value,
                    rows=rows,
                    removed=removed,
                    reasons=dict(reasons),
                    uneven=uneven,
                )
                found.append(counts)
        return sorted(found, key=lambda entry: (not entry["uneven"], -entry["removed"]))

    def _cells(self, problem: Problem) -> Iterator[tuple[str, str]]:
        for column, value in ((LABEL, problem.gold_text), *problem.meta.items()):
            if value and len(self._rows[problem.dataset, column]) <= MAX_VALUES:
                yield column, value


def describe_removals(table: Sequence[Removal]) -> str:
    uneven = [entry for entry in table if entry["uneven"]]
    losses = "; ".join(
        f"{loss['removed']:,} of {loss['rows']:,} with {loss['column']} {loss['value'][:80]!r} in {loss['dataset']}"
        for loss in (uneven or table)[:NAMED]
    )
    opening = (
        "Some labels or slices lost far more rows than others" if uneven else "Most rows removed by label or slice"
    )
    return f"{opening}: {losses}. The prepare stage's removals.json lists them all."


def describe_dropped(dropped: Mapping[str, Mapping[str, int]], settings: DataSettings) -> Iterator[str]:
    """For each dataset that lost rows, their number by reason, with what would keep them."""
    remedies = {
        TOO_LONG: f" (to keep them, raise data.max_prompt_tokens from {settings.max_prompt_tokens})",
        CONFLICT: " (to keep them, give each prompt one answer)",
        OVERLAP: " (a higher data.near_duplicate_threshold keeps those that are only similar)",
    }
    for name, reasons in dropped.items():
        counts = [f'{rows:,} as "{why}"{remedies.get(why, "")}' for why, rows in Counter(reasons).most_common()]
        if counts:
            yield f"Rows dropped from {name}: {'; '.join(counts)}. The prepare stage's rejects.jsonl lists each."
