"""CSV, TSV and xlsx as people save them. Every cell stays text, and a stray quote costs its own row at most."""

import csv
import re
import zipfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from nudgeflow.config.data import Source
from nudgeflow.data.readers.text import max_row_size, open_bytes, read_lines, refuse_other_archive, refuse_other_text
from nudgeflow.data.records import RawRow, UnusableRowError, column_name
from nudgeflow.errors import InputError

STRAY = "a stray quote was read as text. Inside a quoted cell, double each quote"
SWALLOWED = "a quoted cell runs over {} lines that look like rows. If they are, remove the stray quote that opens it"

HeaderScore = Callable[[Sequence[str]], int]  # how many of these column names a layout knows

DELIMITERS = ",;\t|"
CODE_FENCE = ["```"]  # ends a table that was copied from a chat
HEADER_WITHIN = 30  # rows
SUMMARY = re.compile(
    r"(?:(?:grand |sub-? ?)?totals?|sum|average|mean|count)(?: \w+)?:?[\s\d.,]*|[\d,]+ rows", re.IGNORECASE
)
FIGURE = re.compile(r"[-+$€£(]*\d[\d\s.,]*[%)]?|=[A-Z]+\(.*\)")
MAX_WORKBOOK_BYTES = 2**30  # unpacked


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


def read_csv(path: Path, source: Source, score: HeaderScore) -> Iterator[RawRow]:
    csv.field_size_limit(max_row_size(source))
    head = [line[:10_000] for line in islice(read_lines(path, source), HEADER_WITHIN)]
    if head and "\0" in head[0]:
        raise InputError(f"{path} is not a text file. Save it as JSON Lines, JSON, Parquet, CSV or xlsx.")
    headers = {
        delimiter: _find_header((_split(line, delimiter) for line in head), score)
        for delimiter in source.delimiter or DELIMITERS
    }
    delimiter = max(headers, key=lambda candidate: headers[candidate][1])
    skip, (known_names, _) = headers[delimiter]
    if not known_names:
        refuse_other_text(path, "".join(head))
    lines = _trim_after_quotes(islice(read_lines(path, source), skip, None))
    yield from _rows(path, "line", split_rows(lines, delimiter, skip + 1))


def read_xlsx(path: Path, source: Source, score: HeaderScore) -> Iterator[RawRow]:
    import openpyxl

    with open_bytes(path) as file:
        try:
            if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > MAX_WORKBOOK_BYTES:
                raise InputError(f"{path} unpacks to more than 1 GB. Save it as CSV or Parquet.")
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheet, header = _choose_sheet(path, book, source, score)
            numbered = (Cells(*row) for row in enumerate(_sheet_cells(sheet), 1))
            yield from _rows(path, "row", islice(numbered, header, None))
        except (zipfile.BadZipFile, KeyError, ValueError, TypeError, IndexError, SyntaxError, RuntimeError) as error:
            refuse_other_archive(path)
            raise InputError(f"{path} is not a readable xlsx workbook ({error}). Unzip or save it again.") from error


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != " "), [])


def _trim_after_quotes(lines: Iterable[str]) -> Iterator[str]:
    """Spaces after a row's closing quote, and the Ctrl-Z that ends a DOS file, are not part of any cell."""
    quotes = 0
    for line in lines:
        quotes += line.count('"')
        trimmed = line.rstrip(" \n\x1a")
        yield trimmed + "\n" if quotes % 2 == 0 and trimmed[-1:] in ('"', "") else line


def _find_header(rows: Iterable[Sequence[Any]], score: HeaderScore) -> tuple[int, tuple[int, int]]:
    """The index and rank of the row with most known names, or failing that of the first widest row."""
    best = 0, (0, 0)
    for index, cells in enumerate(rows):
        names = [column_name(cell) for cell in cells if isinstance(cell, str) and cell.strip()]
        rank = score(names), min(len(names), 2)
        if rank > best[1]:
            best = index, rank
        if rank[0] > 1:
            break
    return best


def _choose_sheet(path: Path, book: Any, source: Source, score: HeaderScore) -> tuple[Any, int]:
    sheets = [sheet for sheet in book.worksheets if source.sheet in (None, sheet.title)]
    headers = {sheet: _find_header(islice(_sheet_cells(sheet), HEADER_WITHIN), score) for sheet in sheets}
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"] or sheets
    known = [sheet for sheet in visible if headers[sheet][1][0] > 1]
    chosen = known or sorted(visible, key=lambda sheet: headers[sheet][1], reverse=True)[:1]
    if len(chosen) != 1:
        raise InputError(f"{path}: set the source's `sheet` to one of {', '.join(map(repr, book.sheetnames))}.")
    return chosen[0], headers[chosen[0]][0]


def _sheet_cells(sheet: Any) -> Iterator[list[Any]]:
    sheet.reset_dimensions()  # some programs record a wrong size
    return ([_as_shown(cell) for cell in row] for row in sheet.iter_rows())


def _as_shown(cell: Any) -> Any:
    """A number as its format shows it, where the format carries meaning: 025, 50%, 1/3."""
    value = cell.value
    if cell.data_type == "e":
        return None
    if isinstance(value, str):
        return value.replace("_x000D_", "")
    if not isinstance(value, int | float) or isinstance(value, bool):
        return value
    if re.fullmatch("0+", cell.number_format) and value == int(value):
        return f"{int(value):0{len(cell.number_format)}}"
    if cell.number_format.endswith("%"):
        return f"{value * 100:.15g}%"
    if "?/" in cell.number_format:
        return str(Fraction(value).limit_denominator(10**6))
    return float(f"{value:.15g}") if isinstance(value, float) else value


def _rows(path: Path, unit: str, table: Iterator[Cells]) -> Iterator[RawRow]:
    number, header, *_ = next(table, Cells(1, []))
    names = [column_name("" if cell is None else str(cell)) for cell in header]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path}, {unit} {number}: two columns are named {repeated[0]!r}. Rename or remove one.")
    while names and not names[-1]:
        names.pop()
    for number, cells, warning, broken in table:
        place, filled = f"{unit} {number}", [str(cell).strip() for cell in cells if _filled(cell)]
        if not filled or cells in (header, CODE_FENCE):
            continue
        if broken:
            fault = UnusableRowError("broken quoting", 'put the whole cell in "…", and double the quotes inside')
            yield RawRow(place, {"source": cells[0]}, fault, "the row is dropped for a stray quote")
        elif SUMMARY.fullmatch(filled[0]) and all(map(FIGURE.fullmatch, filled[1:])):
            fault = UnusableRowError("summary row", "remove it from the file")
            yield RawRow(place, {"source": cells}, fault, f"{filled[0]!r} looks like a summary row, and is dropped")
        elif any(map(_filled, cells[len(names) :])):
            remedy = f"the header has {len(names)} columns; quote cells that contain the delimiter, or name the column"
            yield RawRow(place, {"source": cells}, UnusableRowError("too many cells", remedy))
        else:
            padded = [*cells, *[""] * (len(names) - len(cells))]
            record = {name: cell for name, cell in zip(names, padded, strict=False) if name}
            yield RawRow(place, record, warning=warning)


def _filled(cell: Any) -> bool:
    return cell is not None and bool(str(cell).strip())
