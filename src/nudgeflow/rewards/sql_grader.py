"""The `sql` grader: a query is correct when it returns the rows that the gold does."""

import glob
import hashlib
import re
import sqlite3
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from nudgeflow.config.model import PLACEHOLDER, cell_text
from nudgeflow.config.rewards import RewardSettings
from nudgeflow.errors import InputError
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade
from nudgeflow.rewards.matching import find_query, gold_queries, query_key
from nudgeflow.rewards.pool import Pool
from nudgeflow.rewards.sql_rows import MAX_ROWS, Rows, fetch_rows, has_rows_of

READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}


def database_of(problem: Problem, setting: str) -> Path:
    def cell(found: re.Match[str]) -> str:
        name = cell_text(problem.columns.get(re.sub(r"[\s-]+", "_", found[2] or "").casefold()))
        if not re.fullmatch(r"\w[\w .-]*", name):
            raise InputError(
                f"rewards.database has {found[0]}, but the row {problem.text[:60]!r} has {name!r} there. Give each row "
                f"a plain name in that column, or use one of: {', '.join(problem.columns) or '(none)'}."
            )
        return name

    if not (path := Path(PLACEHOLDER.sub(cell, setting))).is_file():
        raise InputError(f"There is no database {path}. Put it there, or correct rewards.database.")
    return path.resolve()


def digest_databases(setting: str) -> str:
    """Of every file that it may name, so that changed data is graded anew."""
    digest = hashlib.sha256()
    names = sorted(glob.glob(PLACEHOLDER.sub("*", glob.escape(setting))))  # noqa: PTH207, as it may be absolute
    if not (files := [Path(name) for name in names if Path(name).is_file()]):
        raise InputError(f"There is no database {setting}. Put it there, or correct rewards.database.")
    for path in files:
        for part in filter(Path.is_file, (path, path.with_name(f"{path.name}-wal"))):
            with part.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").digest()
                digest.update(part.name.encode() + content if file.tell() else b"")  # reading may leave an empty log
    return digest.hexdigest()


class SqlGrader(Pool):
    def __init__(self, settings: RewardSettings) -> None:
        self._database, self._seconds = settings.database or "", settings.seconds
        # Gold and response each have `seconds`. The pool's limit is for one long call, which SQLite cannot interrupt.
        longer = settings.model_copy(update={"seconds": 3 * settings.seconds})
        super().__init__(f"{__name__}:grade_query", longer, calls_services=False)

    def grade(self, problems: Sequence[Problem], responses: Sequence[str]) -> list[Grade]:
        requests = [
            (cell_text(problem.reference), response, database_of(problem, self._database), self._seconds)
            for problem, response in zip(problems, responses, strict=True)
        ]
        return self.map(requests)


def open_read_only(database: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(f"{database.as_uri()}?mode=ro", uri=True)
    connection.execute("PRAGMA temp_store = MEMORY")  # where the limit on memory holds
    # A read-only connection could still attach or write another file.
    connection.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in READING else sqlite3.SQLITE_DENY)
    return connection


def grade_query(gold: str, response: str, database: Path, seconds: float) -> Grade:
    with closing(open_read_only(database)) as connection:
        connection.text_factory = bytes
        expected, fault = {}, "no gold answer"
        limit_time(connection, seconds)
        for each in gold_queries(gold) if gold else ():
            try:
                expected[each] = fetch_rows(connection, each, MAX_ROWS)
            except (sqlite3.Error, MemoryError) as error:
                fault = f"the gold fails on {database.name}: {error!r}"
        if not expected:
            return Grade.excuse("unusable", fault)
        query = find_query(response)
        limit_time(connection, seconds)
        try:
            given = fetch_rows(connection, query, max(map(len, expected.values())))
        except (sqlite3.Error, MemoryError, ValueError) as error:
            return (
                Grade.of("timeout") if str(error) == "interrupted" else Grade.of("wrong", str(error) or "out of memory")
            )
        if query_key(query) in map(query_key, expected):
            return Grade.of("correct")
        if not (telling := {each: rows for each, rows in expected.items() if not _is_blank(rows)}):
            return Grade.of("wrong", "the gold finds nothing, so only its own wording passes")
        if "from" not in query_key(query) and all("from" in query_key(each) for each in telling):
            return Grade.of("wrong", "it reads no table")
        limit_time(connection, seconds)
        if any(has_rows_of(connection, each, rows, given) for each, rows in telling.items()):
            return Grade.of("correct")
        return Grade.of("wrong", "its rows differ")


def _is_blank(rows: Rows) -> bool:
    """No rows, or the 0 or NULL of an aggregate over none. Most wrong queries return the same."""
    return not rows or (len(rows) == 1 and not any(rows[0]))


def limit_time(connection: sqlite3.Connection, seconds: float) -> None:
    deadline = time.process_time() + seconds
    connection.set_progress_handler(lambda: time.process_time() > deadline, 10_000)
