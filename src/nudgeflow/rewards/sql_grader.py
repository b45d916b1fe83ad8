"""The `sql` grader: a query is correct when it returns the rows that the gold does."""

import glob
import hashlib
import re
import sqlite3
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from itertools import chain, islice, product
from pathlib import Path
from typing import Any

from nudgeflow.config.model import PLACEHOLDER, cell_text
from nudgeflow.config.rewards import RewardSettings
from nudgeflow.errors import InputError
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade
from nudgeflow.rewards.matching import after_thinking, gold_queries, last_fenced, orders_its_rows, query_key
from nudgeflow.rewards.pool import Pool

Rows = list[tuple[Any, ...]]

READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}
QUERY_START = re.compile(r"(?im)^\s*\(?(?:select|with)\b|\b(?-i:SELECT|WITH)\b")
MAX_ROWS = 1_000_000
MAX_COLUMN_ORDERS = 1000
DIGITS = 9  # significant ones, as a sum depends on the order of its terms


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
                expected[each] = _rows(connection, each, MAX_ROWS)
            except (sqlite3.Error, MemoryError) as error:
                fault = f"the gold fails on {database.name}: {error!r}"
        if not expected:
            return Grade.excuse("unusable", fault)
        query = find_query(response)
        limit_time(connection, seconds)
        try:
            given = _rows(connection, query, max(map(len, expected.values())))
        except (sqlite3.Error, MemoryError, ValueError) as error:
            return (
                Grade.of("timeout") if str(error) == "interrupted" else Grade.of("wrong", str(error) or "out of memory")
            )
    for each, rows in expected.items():
        # No rows are what most wrong queries return too, so there only the gold's own wording passes.
        if query_key(query) == query_key(each) or (rows and _same_rows(rows, given, orders_its_rows(each))):
            return Grade.of("correct")
    return Grade.of("wrong", "its rows differ" if any(expected.values()) else "the gold has no rows, and other wording")


def find_query(response: str) -> str:
    reply = after_thinking(response)
    if fenced := last_fenced(reply, "sql"):
        return fenced
    if re.match(
        r"(?i)\s*(?:\(?select|with|insert|update|delete|drop|create|alter|attach|pragma|replace|--|/\*)", reply
    ):
        return re.split(r"(?<=;)\s*\n\s*\n", reply)[0]  # an explanation may follow
    inline = re.findall(r"(?i)`((?:select|with)\b[^`]+)`", reply)
    start = QUERY_START.search(reply)
    return inline[-1] if inline else reply[start.start() :].split("\n\n")[0].removesuffix(".") if start else reply


def limit_time(connection: sqlite3.Connection, seconds: float) -> None:
    deadline = time.process_time() + seconds
    connection.set_progress_handler(lambda: time.process_time() > deadline, 10_000)


def _rows(connection: sqlite3.Connection, query: str, most: int) -> Rows:
    """One more than `most`, if there are more."""
    rows = connection.execute(query).fetchmany(most + 1)
    if len(rows) > MAX_ROWS:
        raise sqlite3.DataError(f"more than {MAX_ROWS:,} rows")
    return [tuple(map(_rounded, row)) for row in rows]


def _rounded(value: Any) -> Any:
    return float(f"{value:.{DIGITS}g}") if isinstance(value, float) and not value.is_integer() else value


def _same_rows(expected: Rows, given: Rows, ordered: bool) -> bool:
    """The columns may come in any order."""
    if len(expected) != len(given) or len(expected[0]) != len(given[0]):
        return False
    arranged = list if ordered else Counter
    columns = [arranged(column) for column in zip(*given, strict=True)]
    alike = [
        [index for index, column in enumerate(columns) if column == wanted]
        for wanted in map(arranged, zip(*expected, strict=True))
    ]
    orders = (order for order in product(*alike) if len(set(order)) == len(order))
    return any(
        arranged(tuple(row[index] for index in order) for row in given) == arranged(expected)
        for order in islice(chain([range(len(columns))], orders), MAX_COLUMN_ORDERS)
    )
