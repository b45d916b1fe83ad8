"""Whether a query returned the gold's rows: the columns in any order, and rows that tie in any order too."""

import re
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, pairwise, product
from typing import Any, NamedTuple

from nudgeflow.rewards.matching import SQL_TOKEN

Row = tuple[Any, ...]
Rows = list[Row]

MAX_ROWS = 1_000_000
MAX_COLUMN_ORDERS = 1000
DIGITS = 9  # significant ones, as a sum depends on the order of its terms
DECIMALS = 3  # kept however large the number is, so that cents differ
LIMIT = re.compile(r"(?:limit (?:(\d+) , \d+|\d+(?: offset (\d+))?))?")


class Ranking(NamedTuple):
    """Which rows may stand where. Rows of one rank may change places."""

    ranks: Sequence[int]  # of each place in the result
    rows: Counter[tuple[int, Row]]  # with their ranks. There are more than places where a LIMIT cuts through a tie


def fetch_rows(connection: sqlite3.Connection, query: str, most: int) -> Rows:
    """One more than `most`, if there are more."""
    rows = list(islice(_rounded_rows(connection, query), most + 1))
    if len(rows) > MAX_ROWS:
        raise sqlite3.DataError(f"more than {MAX_ROWS:,} rows")
    return rows


def has_rows_of(connection: sqlite3.Connection, gold: str, expected: Rows, given: Rows) -> bool:
    """`expected` are the gold's rows, and there is at least one."""
    if len(expected) != len(given) or len(expected[0]) != len(given[0]):
        return False
    ordered = _ordered_part(gold)
    ranks = range(len(expected)) if ordered else [0] * len(expected)
    if _fits(Ranking(ranks, Counter(zip(ranks, expected, strict=True))), given):
        return True
    if ordered and (limit := LIMIT.fullmatch(ordered[1])):
        with suppress(sqlite3.Error, MemoryError):  # the gold is too slow or too large without its LIMIT
            return _fits(_with_ties(connection, ordered[0], int(limit[1] or limit[2] or 0), expected), given)
    return False


def _rounded_rows(connection: sqlite3.Connection, query: str) -> Iterator[Row]:
    return (tuple(map(_rounded, row)) for row in connection.execute(query))


def _rounded(value: Any) -> Any:
    if not isinstance(value, float) or value.is_integer():
        return value
    digits = max(DIGITS, len(f"{abs(value):.0f}") + DECIMALS)
    return float(f"{value:.{digits}g}")


def _ordered_part(query: str) -> tuple[str, str] | None:
    """The query up to the end of its own ORDER BY, and the words after that. None if it has none."""
    tokens = [token for token in SQL_TOKEN.finditer(query) if not token[0].startswith(("--", "/*", ";"))]
    words, depth, is_ordered = [token[0].casefold() for token in tokens], 0, False
    for at, (word, following) in enumerate(pairwise([*words, "limit"])):
        depth += (word == "(") - (word == ")")
        is_ordered |= depth == 0 and (word, following) == ("order", "by")
        if is_ordered and depth == 0 and following == "limit":
            return query[: tokens[at].end()], " ".join(words[at + 1 :])
    return None


def _with_ties(connection: sqlite3.Connection, ordered: str, offset: int, expected: Rows) -> Ranking:
    """The keys of the order need not be among the columns. So the gold runs twice, with its ties broken both ways.

    A tie ends wherever both runs have returned the same rows so far.
    """
    columns = range(1, len(expected[0]) + 1)
    up, down = (
        _rounded_rows(connection, ordered + "".join(f", {column} {direction}" for column in columns))
        for direction in ("ASC", "DESC")
    )
    ranks, rows, rank = list[int](), Counter[tuple[int, Row]](), 0
    balance, end = Counter[Row](), offset + len(expected)
    for rising, falling in zip(up, down, strict=False):
        ranks.append(rank)
        rows[rank, rising] += 1
        for row, change in ((rising, 1), (falling, -1)):
            balance[row] += change
            if not balance[row]:
                del balance[row]
        if not balance:
            rank += 1
            if len(ranks) >= end:
                break
    return Ranking(ranks[offset:end], rows)


def _fits(ranking: Ranking, given: Rows) -> bool:
    def placed(values: Iterable[Any]) -> Counter[tuple[int, Any]]:
        return Counter(zip(ranking.ranks, values, strict=True))

    if len(ranking.ranks) != len(given):
        return False
    width = range(len(given[0]))
    columns = [placed(column) for column in zip(*given, strict=True)]
    allowed = (Counter((rank, row[index]) for rank, row in ranking.rows.elements()) for index in width)
    alike = [[index for index in width if columns[index] <= wanted] for wanted in allowed]
    orders = (order for order in product(*alike) if len(set(order)) == len(order))
    return any(
        placed(tuple(row[index] for index in order) for row in given) <= ranking.rows
        for order in islice(chain([width], orders), MAX_COLUMN_ORDERS)
    )
