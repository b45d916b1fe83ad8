"""Splits CSV into cells. A stray quote costs its own row at most."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

STRAY = "a stray quote was read as text. Inside a quoted cell, double each quote"
SWALLOWED = "a quoted cell runs over {} lines that look like rows. If they are, remove the stray quote that opens it"


class Cells(NamedTuple):
    number: int  # of the line or row where they begin
    cells: Sequence[Any]
    warning: str | None = None
    broken: bool = False  # then the one cell is the text that could not be split


def split_rows(lines: Iterable[str], delimiter: str, number: int) -> Iterator[Cells]:
    """`number` is that of the first line, which is the header."""
    source, again, taken, width = iter(lines), deque[str](), list[str](), 0

    def feed() -> Iterator[str]:
        while (line := again.popleft() if again else next(source, None)) is not None:
            taken.append(line)
            yield line

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=delimiter, skipinitialspace=delimiter != " ", strict=True):
                width = width or len(cells)
                yield Cells(number, cells, _swallowed(taken, delimiter, width))
                number += len(taken)
                taken.clear()
            return
        except csv.Error:
            row, used = _repaired(taken, delimiter, width, number)
        width = width or len(row.cells)
        yield row
        number += used
        again.extendleft(reversed(taken[used:]))
        taken.clear()


def _repaired(lines: list[str], delimiter: str, width: int, number: int) -> tuple[Cells, int]:
    """The row that these lines begin with, and how many of them it takes."""
    for used in dict.fromkeys((1, len(lines))):
        cells = _split_leniently("".join(lines[:used]).rstrip("\n"), delimiter)
        if len(cells) == width or not width:
            return Cells(number, cells, STRAY), used
    return Cells(number, [lines[0].rstrip("\n")], broken=True), 1


def _split_leniently(text: str, delimiter: str) -> list[str]:
    """Only a quote that stands before a delimiter closes a cell."""
    quoted = re.compile(rf' *"(.*?)" *{re.escape(delimiter)}', re.DOTALL)
    cells, at, text = [], 0, text + delimiter
    while at < len(text):
        if found := quoted.match(text, at):
            cells.append(found[1].replace('""', '"'))
            at = found.end()
        else:
            end = text.index(delimiter, at)
            cells.append(text[at:end])
            at = end + 1
    return cells


def _swallowed(lines: list[str], delimiter: str, width: int) -> str | None:
    """Two stray quotes make one valid cell of all between them. Prose has a space after its commas, and rows do not."""
    if len(lines) < 2 or width < 2:
        return None
    like_rows = all(len(re.findall(rf"{re.escape(delimiter)}(?! )", line)) == width - 1 for line in lines)
    return SWALLOWED.format(len(lines)) if like_rows else None
