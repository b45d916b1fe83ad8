"""Splits CSV into rows. A stray quote costs its own row, or else the file is refused: it never hides other rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nudgeflow.data.readers.headers import Table
from nudgeflow.errors import InputError

QUOTING = 'put the whole cell in "…", and double the quotes inside'
OWN_COMMAS = re.compile(r"\([^()]*\)|\[[^][]*\]|\{[^{}]*\}|\$[^$]*\$|(?<=\d),\d{3}(?!\d|$)")  # f(a,b), 1,000 kg


class Cells(NamedTuple):
    number: int  # of the line or row where they begin
    cells: Sequence[Any]
    broken: bool = False  # then the one cell is the text that could not be split


def split_leniently(lines: Iterable[str], delimiter: str) -> Any:
    """A `csv.reader`, for a look at a table's shape."""
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ")


def split_rows(path: Path, lines: Iterable[str], delimiter: str, number: int, sample: Table) -> Iterator[Cells]:
    """`number` is that of the first line, which is the header. `sample` is the table's first rows."""
    counts = Counter(cell for cells in sample for cell in cells if any(map(str.isalpha, cell)))
    classes = {cell for cell, count in counts.items() if count > 1}
    has_paragraphs = any(_is_paragraphs(cell, delimiter) for cells in sample for cell in cells)
    taken, header, width = list[str](), "", 0

    def feed() -> Iterator[str]:
        for line in _trim_after_quotes(lines):
            taken.append(line)
            yield line

    reader = csv.reader(feed(), delimiter=delimiter, skipinitialspace=delimiter != " ", strict=True)
    while True:
        try:
            row = Cells(number, next(reader))
        except StopIteration:
            return
        except csv.Error as error:
            if not _is_whole_row(taken, delimiter, width):
                cause = f"the quotes do not pair up ({error})"
                raise InputError(f"{_place(path, number, taken)}: {cause}. Remove a stray one, or {QUOTING}.") from None
            row = Cells(number, [taken[0].rstrip("\n")], broken=True)
        if not header:
            header, width = taken[0], len(row.cells)
        elif len(taken) > 1 and (rows := _as_rows(taken, delimiter, header, width)):
            # In a table with real cells of several lines, some fit by chance. Its classes tell those from rows.
            if not has_paragraphs or sum(not classes.isdisjoint(cells) for cells in rows) > len(rows) / 2:
                raise _swallowed(_place(path, number, taken))
        elif len(taken) > 1:
            has_paragraphs = has_paragraphs or any(_is_paragraphs(cell, delimiter) for cell in row.cells)
        yield row
        number += len(taken)
        taken.clear()


def _place(path: Path, first: int, lines: list[str]) -> str:
    return f"{path}, line {first}" + (f" to line {first + len(lines) - 1}" if len(lines) > 1 else "")


def _swallowed(place: str) -> InputError:
    return InputError(
        f"{place}: stray quotes make one cell of lines that look like rows. Remove the quotes on the first and the "
        f"last of them, or {QUOTING}. If it is one cell, save the file as xlsx or JSON Lines."
    )


def _is_paragraphs(cell: str, delimiter: str) -> bool:
    """Whether it has several lines, most of which cannot be rows."""
    lines = [line for line in cell.split("\n") if line.strip()]
    return len(lines) > 1 and sum(delimiter not in line for line in lines) > len(lines) / 2


def _is_whole_row(lines: list[str], delimiter: str, width: int) -> bool:
    """Whether the next line is sure to begin another row."""
    return len(lines) == 1 and lines[0].count('"') % 2 == 0 and len(next(split_leniently(lines, delimiter))) == width


def _as_rows(lines: list[str], delimiter: str, header: str, width: int) -> list[list[str]]:
    """The lines' cells, if they look like rows. Two stray quotes make one valid cell of all between them."""
    # Prose has a space after its commas. Rows do not, unless the whole file is written so.
    is_spaced = f"{delimiter} " in header or f"{delimiter} " in lines[-1].rpartition('"')[2][:2]
    separator = re.compile(re.escape(delimiter) + ("" if is_spaced else "(?! )"))
    plain = [OWN_COMMAS.sub("x", line) for line in lines if line.strip(f"{delimiter} \n")]
    rows = [[cell.strip('" \n') for cell in separator.split(line)] for line in plain]
    fits = [len(cells) == width and sum(map(bool, cells)) > 1 for cells in rows]
    most_fit = sum(fits) > max(2, len(fits) * 2 / 3) and (fits[0] or fits[-1])
    return rows if all(fits) or most_fit else []


def _trim_after_quotes(lines: Iterable[str]) -> Iterator[str]:
    """Spaces after a row's closing quote, and the Ctrl-Z that ends a DOS file, are not part of any cell."""
    quotes = 0
    for line in lines:
        quotes += line.count('"')
        trimmed = line.rstrip(" \n\x1a")
        yield trimmed + "\n" if quotes % 2 == 0 and trimmed[-1:] in ('"', "") else line
