"""Finds a table's header by its shape: a row as wide as the table, whose cells are unlike those below them."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple

from nudgeflow.data.records import column_name

HeaderScore = Callable[[Sequence[str]], int]  # how many of these column names are known, or were named by the user
Table = Sequence[Sequence[str]]  # its first rows, with each cell stripped

HEADER_WITHIN = 30  # rows
SAMPLE_ROWS = 300
NAME_WORDS = 3
DOUBTFUL_ROWS = 3  # so many under a likely header are its data
SURE_SCORE = 2  # one known name may be a title, or a row's label
NUMBER = re.compile(r"[-+$€£(#]*\d[\d\s.,:/TZ+-]*[%)]?")  # or a date


class Candidate(NamedTuple):
    row: int  # its index
    known: int  # names
    votes: int  # for being the header, less those against


def known_names(cells: Sequence[str], score: HeaderScore) -> int:
    return score([column_name(cell) for cell in cells if cell])


def usual_width(table: Table) -> int:
    widths = Counter(len(cells) for cells in table if any(cells))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def find_headers(table: Table, score: HeaderScore) -> list[Candidate]:
    """One row if the header is clear, none if there is no header, and otherwise the rows that might be it."""
    candidates = _candidates(table, score)
    best = max(candidates, key=lambda each: (each.votes, not _is_set_apart(table, each.row)), default=None)
    if best is None or best.votes <= 0:
        return []
    rivals = [each for each in candidates if _is_rival(each, best, table)]
    return sorted([best, *rivals])


def _is_rival(other: Candidate, best: Candidate, table: Table) -> bool:
    if other.row >= best.row:
        return other.row > best.row and other.votes == best.votes
    if _is_set_apart(table, other.row) and not _is_set_apart(table, best.row):
        return False
    return other.votes == best.votes or best.known < SURE_SCORE  # it would be left out, and may be a row


def _is_set_apart(table: Table, index: int) -> bool:
    """An empty row follows it, as it does the details of an export."""
    return index + 1 < len(table) and not any(table[index + 1])


def _candidates(table: Table, score: HeaderScore) -> list[Candidate]:
    """The rows of full width above the first that is plainly data."""
    width, start, found = usual_width(table), _after_preamble(table, score), []
    for index, cells in enumerate(table[:HEADER_WITHIN]):
        if index < start or not any(cells) or cells in table[:index]:
            continue
        may_repeat = sum(map(bool, cells)) > 1  # as a header does where files were joined
        below = [row for row in table[index + 1 :] if any(row) and not (may_repeat and row == cells)]
        columns = [[row[at] for row in below if at < len(row) and row[at]] for at in range(max(width, len(cells)))]
        named = {at for at, cell in enumerate(cells) if cell}
        used = {at for at in range(1, width) if len(columns[at]) > len(below) / 5}  # pandas leaves its index unnamed
        known = known_names(cells, score)
        if known < SURE_SCORE and not used <= named:
            continue
        votes = [_vote(cells[at], columns[at]) for at in named]
        if known < SURE_SCORE and min(votes) < 0 and max(votes) <= 0:
            break
        found.append(Candidate(index, known, known + sum(votes)))
        if found[0].votes > 0 and sum(each.votes <= 0 for each in found) == DOUBTFUL_ROWS:
            break
    return found


def _after_preamble(table: Table, score: HeaderScore) -> int:
    """Whatever an empty row parts from a header of known names is no part of the table."""
    rows = enumerate(table[:HEADER_WITHIN])
    header = next((index for index, cells in rows if known_names(cells, score) >= SURE_SCORE), 0)
    return max((index for index in range(header) if not any(table[index])), default=0)


def _vote(name: str, column: list[str]) -> int:
    """Above 0 if the cell looks like the name of the column below it, and below 0 if like one of its cells."""
    if not column:
        return 0
    counts = Counter(column)
    if name in counts:
        return -2
    if sum(bool(NUMBER.fullmatch(cell)) for cell in column) > len(column) / 2:
        return -2 if NUMBER.fullmatch(name) else 1
    if sum(count == 1 for count in counts.values()) < len(column) / 20:  # classes, of which a new one is unlikely
        return 1
    if len(name.split()) > NAME_WORDS:
        return -1
    is_short = median(map(len, column)) >= 2 * len(name)
    return int(is_short and not NUMBER.fullmatch(name))
