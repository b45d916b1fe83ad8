"""The record of served answers and their feedback: a SQLite file that only its owner can read.

Rows are only ever added, until they expire or are erased. Several processes of one machine may share it.
"""

import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from itertools import groupby
from pathlib import Path
from typing import Any

from nudgeflow.errors import InputError
from nudgeflow.feedback.records import Answer, Feedback, now
from nudgeflow.system.files import digest_value
from nudgeflow.workspace.repository import STATE, Workspace

FORMAT = 1
BUSY_SECONDS = 60
SCHEMA = f"""
CREATE TABLE IF NOT EXISTS answers (
    id TEXT PRIMARY KEY, day TEXT NOT NULL, transcript TEXT, conversation TEXT, trial TEXT, record TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS by_day ON answers (day);
CREATE INDEX IF NOT EXISTS by_transcript ON answers (transcript);
CREATE TABLE IF NOT EXISTS feedback (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL REFERENCES answers ON DELETE CASCADE,
    time TEXT NOT NULL, score REAL, correction TEXT
);
CREATE INDEX IF NOT EXISTS by_answer ON feedback (id);
CREATE TABLE IF NOT EXISTS erased (id TEXT PRIMARY KEY);
-- The files that collections have given to DVC, whose cache must forget a day when the log does.
CREATE TABLE IF NOT EXISTS copies (md5 TEXT PRIMARY KEY, day TEXT NOT NULL);
PRAGMA user_version = {FORMAT};
"""


class UnknownAnswerError(InputError):
    def __init__(self, answer_id: str) -> None:
        super().__init__(f"No recorded answer has the id {answer_id!r}. It may have expired, or have been erased.")


def log_path(workspace: Workspace, model_name: str) -> Path:
    return workspace.root / STATE / "traffic" / f"{model_name}.db"


def first_day_kept(keep_days: int) -> str:
    return (datetime.now(UTC) - timedelta(days=keep_days)).date().isoformat()


class TrafficLog:
    """For one thread at a time."""

    def __init__(self, workspace: Workspace, model_name: str) -> None:
        self.path = log_path(workspace, model_name)
        workspace.state("traffic").chmod(0o700)
        self.path.touch(0o600)  # SQLite gives its other files the same mode
        self._db = sqlite3.connect(self.path, timeout=BUSY_SECONDS, check_same_thread=False)
        try:
            [[stored_format]] = self._db.execute("PRAGMA user_version")
        except sqlite3.DatabaseError as error:
            raise InputError(f"{self.path} is damaged ({error}). Move it away: what was collected stays.") from error
        if stored_format > FORMAT:
            raise InputError(f"{self.path} was written by a newer nudgeflow. Upgrade.")
        with workspace.lock("traffic-setup"):
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON;")
            if not stored_format:
                self._db.executescript(SCHEMA)

    def close(self) -> None:
        self._db.close()

    def add(self, answers: Sequence[Answer], feedback: Sequence[Feedback] = ()) -> None:
        """All or nothing. Answers survive a kill, and feedback a power cut too. Repeats change nothing."""
        with self._writing(is_durable=bool(feedback)):
            self._db.executemany(
                "INSERT OR IGNORE INTO answers SELECT ?1, ?2, ?3, ?4, ?5, ?6 WHERE ?1 NOT IN (SELECT id FROM erased)",
                map(_row, answers),
            )
            for each in feedback:
                self._add_feedback(each)

    def has(self, answer_id: str) -> bool:
        return bool(self._column("SELECT 1 FROM answers WHERE id = ?", answer_id))

    def has_answered(self, text: str) -> bool:
        query = "SELECT 1 FROM answers WHERE json_extract(record, '$.answer.content') = ? LIMIT 1"
        return bool(self._column(query, text))

    def conversation_of(self, user: str, messages: Sequence[Any]) -> str | None:
        """The recorded conversation that these messages continue."""
        if (last := max((n for n, turn in enumerate(messages) if turn["role"] == "assistant"), default=None)) is None:
            return None
        query = "SELECT conversation FROM answers WHERE transcript = ? ORDER BY rowid DESC LIMIT 1"
        return next(iter(self._column(query, _transcript(user, messages[: last + 1]))), None)

    def days(self) -> list[str]:
        return self._column("SELECT DISTINCT day FROM answers ORDER BY day")

    def answers_on(self, day: str) -> Iterator[Answer]:
        return self._answers("answers LEFT JOIN feedback USING (id) WHERE day = ?", day)

    def rated_in(self, trial: str) -> Iterator[Answer]:
        return self._answers("feedback JOIN answers USING (id) WHERE trial = ?", trial)

    def feedback_count(self) -> int:
        """Of all that it has ever had."""
        return sum(self._column("SELECT seq FROM sqlite_sequence WHERE name = 'feedback'"))

    def erased(self) -> set[str]:
        return set(self._column("SELECT id FROM erased"))

    def erase(self, ids: Collection[str]) -> None:
        with self._deleting():
            for statement in ("INSERT OR IGNORE INTO erased VALUES (?)", "DELETE FROM answers WHERE id = ?"):
                self._db.executemany(statement, zip(ids, strict=True))

    def expire(self, keep_days: int) -> None:
        for day in [day for day in self.days() if day < first_day_kept(keep_days)]:
            with self._deleting():  # a day at a time, as servers wait meanwhile
                self._db.execute("DELETE FROM answers WHERE day = ?", [day])

    def copies(self) -> dict[str, str]:
        return dict(self._db.execute("SELECT md5, day FROM copies"))

    def add_copy(self, md5: str, day: str) -> None:
        with self._writing():
            self._db.execute("INSERT OR IGNORE INTO copies VALUES (?, ?)", [md5, day])

    def forget_copies(self, md5s: Iterable[str]) -> None:
        with self._writing():
            self._db.executemany("DELETE FROM copies WHERE md5 = ?", zip(md5s, strict=True))

    def _add_feedback(self, feedback: Feedback) -> None:
        if not self.has(feedback.id):
            raise UnknownAnswerError(feedback.id)
        last = "SELECT score, correction FROM feedback WHERE id = ? ORDER BY number DESC"
        if self._db.execute(last, [feedback.id]).fetchone() != (feedback.score, feedback.correction):
            row = [feedback.id, now(), feedback.score, feedback.correction]
            self._db.execute("INSERT INTO feedback VALUES (NULL, ?, ?, ?, ?)", row)

    def _answers(self, source: str, value: str) -> Iterator[Answer]:
        query = f"SELECT record, time, score, correction FROM {source} ORDER BY answers.rowid, number"
        for record, rows in groupby(self._db.execute(query, [value]), key=lambda row: row[0]):
            yield Answer.model_validate_json(record).after(row[1:] for row in rows if row[1])

    def _column(self, query: str, *values: str) -> list[Any]:
        return [value for [value] in self._db.execute(query, values)]

    @contextmanager
    def _writing(self, is_durable: bool = True) -> Iterator[None]:
        self._db.execute(f"PRAGMA synchronous = {'FULL' if is_durable else 'NORMAL'}")
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _deleting(self) -> Iterator[None]:
        with self._writing():
            yield
        self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # or the text would stay in the write-ahead file


def _row(answer: Answer) -> tuple[str | None, ...]:
    transcript = _transcript(answer.user, [*answer.messages, answer.answer]) if answer.answer else None
    trial = answer.canary.trial if answer.canary else None
    return answer.id, answer.day, transcript, answer.conversation, trial, answer.model_dump_json(exclude_defaults=True)


def _transcript(user: str, messages: Sequence[Any]) -> str:
    """Without the system messages, which an application may write anew at each turn."""
    return digest_value([user, *(turn["content"].strip() for turn in messages if turn["role"] != "system")])[:32]
