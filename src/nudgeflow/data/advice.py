"""What a user should hear of a dataset that reads without a fault, but may not be read as they meant."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from nudgeflow.config.prompt_template import cell_text
from nudgeflow.data.layouts.cells import PROMPT_COLUMNS, TEXT_COLUMNS
from nudgeflow.data.layouts.choices import LIST_COLUMNS
from nudgeflow.data.layouts.general import GOLD_COLUMNS, gold_column
from nudgeflow.data.layouts.problems import CONTEXT_COLUMNS
from nudgeflow.data.rows import Row
from nudgeflow.problem import Problem

SAMPLE_ROWS = 1000
LINES_NAMED = 5
LONG_TEXT = 80  # characters
QUESTION_COLUMNS = frozenset({*PROMPT_COLUMNS, *TEXT_COLUMNS, *CONTEXT_COLUMNS, *LIST_COLUMNS, "title", "history"})
MEDIA_COLUMNS = ("image", "images", "audio", "video")
# Words in the name of a column that describes a row or answers it.
NOT_ASKED = re.compile(
    r"(?:^|_)(?:u?u?id|idx|index|url|link|source|path|file|date|time|created|updated|answers?|solutions?|responses?"
    r"|outputs?|rationale|explanation|reasoning|equation|code|tests?|notes?|meta|metadata|info|licen[cs]e)(?:_|$)"
)


class Advice:
    """Watches a dataset's rows go by."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._more_lines = 0
        self._sampled = 0
        self._unused = Counter[str]()
        self._golds: list[str] = []
        self._numbered = Counter[str]()

    def see(self, row: Row) -> None:
        if row.warning and len(self._lines) < LINES_NAMED:
            self._lines.append(f"{row.place}: {row.warning}.")
        elif row.warning:
            self._more_lines += 1
        if (problem := row.problem) and problem.lettered:
            numbers = [str(row.record[name]).strip() for name in GOLD_COLUMNS if name in row.record]
            self._numbered[_count_shown(numbers[0] if numbers else "", problem)] += 1
        if problem and problem.kind != "code" and self._sampled < SAMPLE_ROWS:
            self._sampled += 1
            self._unused.update(
                column for column, cell in problem.columns.items() if _is_left_out(column, cell, problem)
            )
            if row.layout == "general" and (gold := gold_column(row.record)) and gold not in problem.columns:
                self._golds = [gold, *(name for name in GOLD_COLUMNS if name in problem.columns)]

    def warnings(self, conflicting: Iterable[Problem]) -> Iterator[str]:
        """`conflicting` are the rows that give one prompt several answers."""
        yield from self._lines
        if self._more_lines:
            yield f"{self._more_lines:,} more lines have such warnings."
        unused = {column for column, rows in self._unused.items() if rows >= _enough(column, self._sampled)}
        for column in sorted(unused.intersection(MEDIA_COLUMNS)):
            yield f"The column `{column}` is not shown to the model, which reads only text."
        for column in sorted(unused.difference(MEDIA_COLUMNS)):
            yield f"The column `{column}` looks like part of the question, but is not in the prompt. {_to_use(column)}"
        for column in _telling_apart(conflicting):
            yield f"Rows with one prompt and several answers are dropped. They differ in `{column}`. {_to_use(column)}"
        if len(self._golds) > 1:
            gold, other = self._golds[:2]
            yield f"The gold is the column `{gold}`. To learn `{other}`, set data.sources.NAME.columns.answer to it."
        if self._numbered["unsure"] and not self._numbered["sure"]:
            yield "The answers are taken to count the options from 0, though none is 0. If not, write them as letters."


def _to_use(column: str) -> str:
    return f'To add it, set model.prompt_template to "{{prompt}}\\n{column}: {{{column}}}".'


def _enough(column: str, rows: int) -> float:
    return 1 if column in QUESTION_COLUMNS or column in MEDIA_COLUMNS else rows / 2


def _is_left_out(column: str, cell: object, problem: Problem) -> bool:
    if not cell or " ".join((text := cell_text(cell)).split()) in " ".join(problem.text.split()):
        return False
    if column in QUESTION_COLUMNS or column in MEDIA_COLUMNS or (column == "subject" and len(text.split()) > 3):
        return True
    return isinstance(cell, str) and len(text) > LONG_TEXT and " " in text and not NOT_ASKED.search(column)


def _count_shown(gold: str, problem: Problem) -> str:
    """Whether the row shows where the numbers of the options begin."""
    from_zero = gold.isdigit() and int(gold) == ord(problem.answer) - ord("A")
    return "unsure" if from_zero and int(gold) else "sure"


def _telling_apart(conflicting: Iterable[Problem]) -> list[str]:
    """The columns in which the rows of at least half of the prompts differ."""
    groups = defaultdict(list)
    for problem in conflicting:
        groups[problem.id].append(problem)
    explained = Counter[str]()
    for rows in groups.values():
        for column in {column for row in rows for column in row.columns if not NOT_ASKED.search(column)}:
            cells = [cell_text(row.columns.get(column)) for row in rows]
            is_shown = all(cell in row.text for cell, row in zip(cells, rows, strict=True))
            explained[column] += len(set(cells)) > 1 and not is_shown
    return sorted(column for column, count in explained.items() if count >= len(groups) / 2)
