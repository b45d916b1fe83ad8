"""Reads a file that has no golds, and makes of each row the request that a version's training rows gave."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from nudgeflow.config.data import Reading, Source
from nudgeflow.config.task_record import ASKING_ROLES, TaskRecord
from nudgeflow.data.asking import SAMPLE_ROWS, read_record
from nudgeflow.data.headers import roles_by_headers
from nudgeflow.data.layouts.choices import parse_multiple_choice
from nudgeflow.data.layouts.dialogue import parse_alpaca, parse_chat
from nudgeflow.data.records import RawRow, Record, UnusableRowError, column_name
from nudgeflow.data.roles import JOINED_ROLES, OWN_PROMPT, Arrangement, Roles, is_conversation, names_of, shown_columns
from nudgeflow.data.rows import data_files
from nudgeflow.errors import InputError
from nudgeflow.problem import Problem
from nudgeflow.system.files import digest_file, digest_files, digest_value


class FileRows:
    """Making one reads the file through, so that a fault of the whole file comes before any work."""

    def __init__(self, path: Path, source: Source, task: TaskRecord) -> None:
        if not (path.is_file() or path.is_dir()):
            raise InputError(f"{path} is no file. Name a file of rows, such as a CSV.")
        self.path, self._task, self._given, self.digest = path, task, source, _digest(path)
        # Its reader finds the header by these names.
        self._source = source.model_copy(update={"columns": next(iter(task.roles.values()), {}) | source.columns})
        self.count, self.columns = 0, dict[str, None]()
        for row in self:
            self.count += 1
            self.columns |= dict.fromkeys(row.record)
        if not self.count:
            raise InputError(f"{path} has no rows. Give it one for each question, under a header if it is a table.")
        self.roles = self._roles(list(islice((row.record for row in self if not row.fault), SAMPLE_ROWS)))
        self._arrangement = Arrangement(self.roles, task.template)

    def __iter__(self) -> Iterator[RawRow]:
        for file in data_files([self.path]):
            yield from file.raw_rows(self._source, self._task.template)

    def check_unchanged(self) -> None:
        if _digest(self.path) != self.digest:
            raise InputError(f"{self.path} changed while it was being answered. Give the same command again.")

    def problem(self, row: RawRow) -> Problem:
        """Raises `UnusableRowError`."""
        if row.fault:
            raise row.fault
        cells = self._arrangement.cells(row.record)
        # These layouts want a gold or a reply, which has no part in the prompt.
        if "choices" in self.roles:
            return parse_multiple_choice(cells | {"answer": "A"}, "letter")
        if "history" in self.roles and not is_conversation(cells.get("prompt")):
            return parse_alpaca(cells | {"solution": "?"})
        if self._task.adds_text:
            with suppress(UnusableRowError):
                if (problem := read_record(row.record, self._source, self._task.template)).kind == "code":
                    return problem
            # The record lists the prompt's column for any rows but those of code.
            is_listed = any(column_name(name) in (self._task.columns or ()) for name in self.roles.get("prompt", ()))
            if "starter_code" in cells or not (is_listed or is_conversation(cells.get("prompt"))):
                raise UnusableRowError("no tests", "the prompt of a code problem depends on them, so add them")
        return parse_chat(cells)

    def _roles(self, records: Sequence[Record]) -> Roles:
        """Those of a dataset that the version was trained on. An id would be answered like any other text."""
        task, given, shown = self._task, self._given.roles, shown_columns(self._task.template)
        trained = [Reading(columns=each).roles for each in task.roles.values()]
        candidates = [_asking(roles | given) for roles in trained if "prompt" in roles or shown]
        fitting = [roles for roles in candidates if not self._missing(roles)]
        if fitting := [roles for roles in fitting if len(roles) == max(map(len, fitting))]:
            if any(roles != fitting[0] for roles in fitting):
                raise InputError(
                    f"{self.path} has the columns of several datasets that the model was trained on. "
                    "Say which make the prompt, as in --column prompt=NAME."
                )
            return fitting[0]
        by_headers = _asking(roles_by_headers(records, given, shown))
        chats = any(is_conversation(Arrangement(by_headers).cells(record).get("prompt")) for record in records[:1])
        is_recorded = bool(candidates) and task.columns is not None
        guessed = _asking(given) if is_recorded and not chats else by_headers
        if ("prompt" in guessed or (shown and not is_recorded)) and not self._missing(guessed):
            return guessed
        missing = min(map(self._missing, candidates), key=len, default=self._missing(guessed))
        lack = f"no column {missing[0]!r}, which the model's prompt is made of" if missing else "no known prompt column"
        raise InputError(
            f"{self.path} has {lack}. It has {', '.join(self.columns)}. Rename a column, or give its role, "
            "as in --column prompt=NAME."
        )

    def _missing(self, roles: Roles) -> list[str]:
        optional = ("history", "tools") if self._task.tools else ("history",)
        shown = shown_columns(self._task.template)
        missing = [name for name in shown if name not in self.columns and name not in roles]
        for role, named in roles.items():
            is_unused = bool(shown) and role in ("prompt", "title", "context") and OWN_PROMPT not in shown
            absent = [column for column in named if _is_absent(column, self.columns)]
            if role not in optional and not is_unused and (role in JOINED_ROLES or absent == list(named)):
                missing += absent
        return missing


def _asking(roles: Roles) -> Roles:
    return {role: named for role, named in roles.items() if role in ASKING_ROLES and named}


def _is_absent(column: str, columns: Collection[str]) -> bool:
    return not any(name in columns for name in names_of(column))


def _digest(path: Path) -> str:
    return digest_value(digest_files(path)) if path.is_dir() else digest_file(path)
