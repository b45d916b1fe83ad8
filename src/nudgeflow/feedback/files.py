"""Reads files of feedback on recorded answers, and files of rated answers from other servers."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from nudgeflow.config.data import Source
from nudgeflow.data.headers import RATED_COLUMNS, THUMBS
from nudgeflow.data.layouts.cells import as_text
from nudgeflow.data.layouts.messages import as_messages, as_turn, history_of, tools_of
from nudgeflow.data.readers import read_file
from nudgeflow.data.records import Record, UnusableRowError, column_name
from nudgeflow.data.rows import data_files
from nudgeflow.errors import InputError
from nudgeflow.feedback.log import TrafficLog
from nudgeflow.feedback.records import Answer, Feedback, now
from nudgeflow.problem import Message
from nudgeflow.system.files import digest_value

NO_CORRECTION = {"na", "n/a", "#n/a", "<na>", "null", "none", "nan", "\\n", "-", "--", "\u2013", "\u2014"}


@dataclass
class RatedFiles:
    """A row that names a recorded answer is feedback on it. Any other must have its own prompt and answer."""

    log: TrafficLog
    source: Source  # its encoding, delimiter and sheet
    named: Mapping[str, str]  # by role, the columns that the user has chosen
    answers: list[Answer] = field(default_factory=list)
    feedback: list[Feedback] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)  # by reason
    _repeats: Counter[str] = field(default_factory=Counter)
    _is_answer: dict[str, bool] = field(default_factory=dict)

    def read(self, paths: Sequence[Path]) -> None:
        """Raises `InputError` at the first faulty row."""
        if unknown := set(self.named) - set(RATED_COLUMNS):
            raise InputError(f"--column {unknown.pop()}: the roles are {', '.join(RATED_COLUMNS)}.")
        known = {*(name for names in RATED_COLUMNS.values() for name in names), *map(column_name, self.named.values())}
        erased = self.log.erased()
        for file in data_files(paths):
            rows = list(read_file(file.path, self.source, lambda names: len(known.intersection(names))))
            roles = self._roles(file.path, {column: None for row in rows if not row.fault for column in row.record})
            for row in rows:
                try:
                    if row.fault:
                        raise row.fault
                    self._add(row.record, {role: row.record.get(column) for role, column in roles.items()}, erased)
                except UnusableRowError as fault:
                    told = f"{file.path}, {row.position}: {fault.reason}; {fault.detail}. Nothing was added."
                    raise InputError(told) from None

    def _roles(self, path: Path, columns: Mapping[str, None]) -> dict[str, str]:
        roles, has = {role: column_name(name) for role, name in self.named.items()}, ", ".join(columns) or "no rows"
        if missing := [name for name in roles.values() if name not in columns]:
            raise InputError(f"{path} has no column {missing[0]!r}. It has {has}.")
        for role in [role for role in RATED_COLUMNS if role not in roles]:
            found = [name for name in RATED_COLUMNS[role] if name in columns and name not in roles.values()]
            if len(found) > 1:
                flags = " or ".join(f"--column {role}={name}" for name in found)
                raise InputError(f"{path} has several columns that could be the {role}. Give {flags}.")
            roles |= {role: found[0]} if found else {}
        if "prompt" not in roles and "context" in roles:
            roles["prompt"] = roles.pop("context")
        for either in (("score", "correction"), ("id", "prompt")):
            if roles.keys().isdisjoint(either):
                flags = " or ".join(f"--column {role}=COLUMN" for role in either)
                raise InputError(f"{path} has no {' or '.join(either)}. It has {has}. Give {flags}.")
        return roles

    def _add(self, record: Record, cells: Record, erased: set[str]) -> None:
        given = as_text(cells.get("id"), "id")
        score, correction = _score(cells.get("score")), self._correction(cells.get("correction"))
        is_recorded = given in erased or self.log.has(given)
        answer = None if is_recorded or "prompt" not in cells else self._answer(record, cells, given)
        answer_id = answer.id if answer else given
        if score is None and not correction:
            self.left_out["have no score or correction"] += 1
        elif answer_id in erased:
            self.left_out["name an answer that was erased"] += 1
        elif not answer and not is_recorded:
            self.left_out["name no recorded answer"] += 1
        else:
            self.answers += [answer] if answer else []
            self.feedback.append(_feedback(answer_id, score, correction))

    def _correction(self, cell: Any) -> str:
        """A mark for an empty cell is none, unless it is one of the model's own answers, such as the label `NA`."""
        if (text := as_text(cell, "correction")).casefold() not in NO_CORRECTION:
            return text
        if text not in self._is_answer:
            self._is_answer[text] = self.log.has_answered(text)
        return text if self._is_answer[text] else ""

    def _answer(self, record: Record, cells: Record, given_id: str) -> Answer:
        messages = list(_messages(record, cells))
        if "answer" in cells:
            turn = as_turn(cells["answer"]) or {"role": "assistant", "content": ""}
        elif messages and messages[-1]["role"] == "assistant":
            turn = messages.pop()
        else:
            raise UnusableRowError("no answer", "name its column, as in --column answer=COLUMN")
        if not messages or messages[-1]["role"] == "assistant" or turn["role"] != "assistant":
            raise UnusableRowError("no prompt", "give the request, and then one answer")
        # Not the file's own id alone, which may start again from 1 next week. Equal rows are several people's ratings.
        user = as_text(cells.get("user"), "user")
        content = digest_value([given_id, user, messages, turn])
        self._repeats[content] += not given_id
        own_id = f"file-{digest_value([content, self._repeats[content]])[:32]}"
        return Answer(
            id=own_id,
            time=now(),
            user=user,
            conversation=own_id,
            messages=messages,
            tools=tools_of(record),
            answer=turn,
        )


def _messages(record: Record, cells: Record) -> Iterator[Message]:
    turns, context = as_messages(cells["prompt"]), as_text(cells.get("context"), "context")
    if (system := as_text(record.get("system"), "system")) and not (turns and turns[0]["role"] == "system"):
        yield {"role": "system", "content": system}
    yield from history_of(record)
    if turns is not None:
        yield from turns
    elif text := "\n\n".join(filter(None, [as_text(cells["prompt"], "prompt"), context])):
        yield {"role": "user", "content": text}


def _score(cell: Any) -> float | None:
    if not (text := column_name(as_text(cell, "score"))):
        return None
    try:
        score = THUMBS[text] if text in THUMBS else float(as_text(cell, "score").replace(",", "."))
    except ValueError:
        score = -1
    if not 0 <= score <= 1:
        raise UnusableRowError(f"the score is {cell!r}", "give a number from 0 to 1, true or false, or up or down")
    return score


def _feedback(answer_id: str, score: float | None, correction: str) -> Feedback:
    try:
        return Feedback(id=answer_id, score=score, correction=correction)
    except ValidationError as error:
        raise UnusableRowError("invalid correction", error.errors()[0]["msg"]) from None
