"""Answers the rows of a file. The answers so far are kept in the workspace, so that a stopped command resumes."""

import asyncio
import json
import os
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from nudgeflow.config.data import Source
from nudgeflow.config.settings import Settings
from nudgeflow.config.task_record import TaskRecord
from nudgeflow.data.layouts.cells import as_json
from nudgeflow.data.records import RawRow, Record, UnusableRowError
from nudgeflow.errors import InputError
from nudgeflow.serving.file_rows import FileRows
from nudgeflow.serving.model import OptionError, Question, ServedModel, chat_weights, open_model
from nudgeflow.system.files import digest_value, write_text
from nudgeflow.tracking.registry import Registry, Version

ROWS_AHEAD, ROWS_AHEAD_ON_GPU = 256, 2048  # enough to keep the engine full behind a long answer
REPORT_SECONDS = 5
OUR_COLUMNS = ("answer", "tool_calls", "confidence", "abstained", "truncated", "error")


@dataclass(frozen=True)
class Prediction:
    number: int
    weights: Path
    file: FileRows
    kept: Path  # a line that says what is being answered, and then one for each row

    def answer(self, settings: Settings, report: Callable[[str], None]) -> None:
        done = sum(1 for _ in self._answers())
        roles = "; ".join(f"{role}: {', '.join(named)}" for role, named in self.file.roles.items())
        report(f"Version {self.number} answers {self.file.count:,} rows" + (f" ({roles})." if roles else "."))
        if done:
            report(f"Resuming after row {done:,}.")
        if done < self.file.count:
            with open_model(self.weights, self.number, settings) as model:
                asyncio.run(self._answer_from(done, model, report))
        self.file.check_unchanged()

    def summary(self) -> dict[str, int]:
        counts = Counter(name for answer in self._answers() for name, value in answer.items() if value)
        found = {"abstained": counts["abstained"], "truncated": counts["truncated"], "errors": counts["error"]}
        return {"version": self.number, "rows": self.file.count, **found}

    def columns(self) -> list[str]:
        used = {name for answer in self._answers() for name in answer}
        return [*self._names().values(), *(name for name in OUR_COLUMNS if name in used)]

    def rows(self) -> Iterator[Record]:
        names = self._names()
        for row, answer in zip(self.file, self._answers(), strict=True):
            yield {names[column]: as_json(cell) for column, cell in row.record.items()} | answer

    def _names(self) -> dict[str, str]:
        """What each of the file's columns is called in the output."""
        names = {}
        for column in self.file.columns:
            name = column
            while name in OUR_COLUMNS or (name != column and name in self.file.columns):
                name = f"input_{name}"
            names[column] = name
        return names

    def _answers(self) -> Iterator[Record]:
        with self.kept.open("rb") as lines:
            yield from map(json.loads, islice(lines, 1, None))

    async def _answer_from(self, done: int, model: ServedModel, report: Callable[[str], None]) -> None:
        rows, reported = islice(self.file, done, None), time.monotonic()
        tasks = (asyncio.create_task(self._answer_row(model, row)) for row in rows)
        ahead = deque(islice(tasks, ROWS_AHEAD_ON_GPU if torch.cuda.is_available() else ROWS_AHEAD))
        with self.kept.open("a") as kept:
            while ahead:
                print(json.dumps(await ahead.popleft()), file=kept, flush=True)
                ahead.extend(islice(tasks, 1))
                done += 1
                if time.monotonic() > reported + REPORT_SECONDS:
                    report(f"{done:,} of {self.file.count:,} rows")
                    reported = time.monotonic()

    async def _answer_row(self, model: ServedModel, row: RawRow) -> Record:
        try:
            problem = self.file.problem(row)
            choice = await model.answer(Question(problem.messages, problem.tools))
        except UnusableRowError as fault:
            return {"answer": None, "error": f"{row.position}: {fault.reason}; {fault.detail}."}
        except OptionError as error:
            return {"answer": None, "error": f"{row.position}: {error.reason}"}
        answer: dict[str, Any] = {"answer": choice.content}
        if choice.calls:
            answer["tool_calls"] = choice.calls
        if model.task.form and model.task.form.classifies:
            answer["confidence"] = choice.confidence and round(choice.confidence, 6)
        if model.task.form and model.task.form.classifies and model.task.abstain_below:
            answer["abstained"] = choice.abstained
        if choice.finish_reason == "length":
            answer["truncated"] = True
        return answer


@contextmanager
def open_prediction(registry: Registry, version: Version, path: Path, source: Source) -> Iterator[Prediction]:
    """The kept answers are removed once the caller is done, and stay if it fails."""
    kept = registry.workspace.state("predictions") / f"{digest_value(str(path.resolve()))}.jsonl"
    try:
        lock = FileLock(kept.with_suffix(".lock")).acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another command is answering {path}. Wait for it to finish.") from None
    with lock, chat_weights(registry, version.number) as weights:
        task = TaskRecord.read(weights)
        assert task
        file = FileRows(path, source, task)
        work = [version.number, version.facts["model_digest"], file.digest, source.model_dump(mode="json")]
        _resume_or_begin(kept, digest_value(work))
        yield Prediction(version.number, weights, file, kept)
        kept.unlink()


def _resume_or_begin(kept: Path, work: str) -> None:
    """Keeps the whole lines of the very same work."""
    heading, whole = f"{json.dumps(work)}\n", 0
    if kept.exists():
        with kept.open("rb") as lines:
            if next(lines, b"") == heading.encode():
                whole = len(heading)
                for line in lines:
                    if not line.endswith(b"\n") or b"\0" in line:  # a power cut may leave zeros
                        break
                    whole += len(line)
    if whole:
        os.truncate(kept, whole)
    else:
        write_text(kept, heading)
