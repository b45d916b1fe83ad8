"""A file of answers, whose rows are matched to a set's problems by their prompts."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nudgeflow.config.data import Source
from nudgeflow.config.model import cell_text
from nudgeflow.config.settings import Settings
from nudgeflow.data.asking import read_record
from nudgeflow.data.layouts.cells import as_json
from nudgeflow.data.readers import read_file
from nudgeflow.data.records import Record, UnusableRowError, column_name
from nudgeflow.errors import InputError
from nudgeflow.evaluation.outside import Answer
from nudgeflow.problem import Problem
from nudgeflow.rewards.calls import with_calls

ANSWER_COLUMNS = ("answer", "response", "prediction")


class AnswerFile:
    def __init__(self, path: Path, column: str | None, settings: Settings) -> None:
        """Without a `column`, it is the one of `ANSWER_COLUMNS` that does not hold the dataset's golds."""
        self._path, self._named, self._settings = path, column and column_name(column), settings
        wanted = [self._named] if self._named else ANSWER_COLUMNS
        self._records: list[Record] = []
        for row in read_file(path, Source(), lambda names: len(set(wanted).intersection(names))):
            if row.fault:
                raise InputError(f"{path}, {row.position}: {row.fault.reason}: {row.fault.detail}.")
            self._records.append(row.record)
        self._columns = list(dict.fromkeys(name for record in self._records for name in record))
        self._candidates = [name for name in wanted if name in self._columns]
        if not self._candidates:
            raise InputError(
                f"{path} has no column {' or '.join(map(repr, wanted))}. Name the column of answers with "
                f"--answer-column, from: {', '.join(self._columns) or '(none)'}."
            )

    def answer(self, set_name: str, problems: Sequence[Problem], notes: list[str]) -> list[Answer]:
        samples = {problem.dataset: problem for problem in problems}
        column = self._answer_column(samples)
        by_id: dict[str, list[Any]] = {}
        for record in self._records:
            for problem_id in set(self._ids(record, column, samples)) if column in record else ():
                by_id.setdefault(problem_id, []).append(as_json(record[column]))
        # An alias is the same question under another system prompt, or none.
        found = [next(filter(None, map(by_id.get, (each.id, *each.aliases))), []) for each in problems]
        if missing := [problem for problem, cells in zip(problems, found, strict=True) if not cells]:
            raise InputError(
                f"{self._path} has no answer to {len(missing)} of the {len(problems)} problems of {set_name}, such as "
                f"{missing[0].text[:80]!r}. Give it a row for each row of {missing[0].dataset}, with the same columns "
                "for the prompt, or choose another set with --on."
            )
        own = [cell_text(_cells(problem).get(column)) for problem in problems]
        if not self._named and any(own) and own == [cell_text(cells[0]) for cells in found]:
            raise InputError(
                f"The column {column!r} of {self._path} repeats the dataset's own in every row of {set_name}, so it "
                "seems to hold the golds. Name the column of answers with --answer-column."
            )
        if repeated := sum(any(cell != cells[0] for cell in cells) for cells in found):
            notes.append(
                f"{self._path.name} answers {repeated} problems of {set_name} in several ways. The first counts."
            )
        return [_as_answer(cells[0], problem) for problem, cells in zip(problems, found, strict=True)]

    def _answer_column(self, samples: Mapping[str, Problem]) -> str:
        in_the_data = {name for sample in samples.values() for name in _cells(sample)}
        candidates = [name for name in self._candidates if name not in in_the_data] or self._candidates
        if len(candidates) > 1:
            flags = " or ".join(f"--answer-column {name}" for name in candidates)
            raise InputError(f"Several columns of {self._path} could hold the answers. Give {flags}.")
        return candidates[0]

    def _ids(self, record: Record, column: str, samples: Mapping[str, Problem]) -> Iterator[str]:
        """The id that the row would have in each dataset. A layout may need a gold, so it borrows a sample's."""
        asked = {name: cell for name, cell in record.items() if name != column}
        for dataset, sample in samples.items():
            borrowed = {
                name: cell for name, cell in sample.cells.items() if name == column or name not in self._columns
            }
            for cells in (asked, borrowed | asked):
                with suppress(UnusableRowError):
                    yield read_record(cells, self._settings.data.source(dataset), self._settings.model.prompt).id


def _cells(problem: Problem) -> dict[str, Any]:
    return problem.columns | problem.cells


def _as_answer(cell: Any, problem: Problem) -> Answer:
    turn = cell[-1] if isinstance(cell, list) and cell else cell  # of a conversation
    if isinstance(turn, dict) and turn.get("role") == "assistant":
        return Answer(with_calls(cell_text(turn.get("content")), turn.get("tool_calls") or ()))
    text = cell if isinstance(cell, str) else cell_text(cell)
    return Answer(text, withheld="" if text or problem.answer == [] else "its cell is empty.")
