"""CSV, TSV and xlsx as people save them. Every cell of a CSV file stays text."""

import csv
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any

from nudgeflow.config.data import Source
from nudgeflow.data.readers.delimited import QUOTING, Cells, split_leniently, split_rows
from nudgeflow.data.readers.headers import (
    HEADER_WITHIN,
    SAMPLE_ROWS,
    SURE_SCORE,
    Candidate,
    HeaderScore,
    Table,
    find_headers,
    known_names,
    usual_width,
)
from nudgeflow.data.readers.text import max_row_size, open_bytes, read_lines, refuse_other_archive, refuse_other_text
from nudgeflow.data.records import RawRow, Record, UnusableRowError, column_name
from nudgeflow.errors import InputError

DELIMITERS = ",;\t|"
CODE_FENCE = ["```"]  # ends a table that was copied from a chat
SAMPLE_CHARACTERS = 1000  # of a cell
SAMPLE_LINES = 3000
SUMMARY = re.compile(
    r"(?:(?:grand |sub-? ?)?totals?|sum|average|mean|count)(?: \w+)?:?[\s\d.,]*|[\d,]+ rows", re.IGNORECASE
)
FIGURE = re.compile(r"[-+$€£(]*\d[\d\s.,]*[%)]?|=[A-Z]+\(.*\)")
MAX_WORKBOOK_BYTES = 2**30  # unpacked


def read_csv(path: Path, source: Source, score: HeaderScore) -> Iterator[RawRow]:
    csv.field_size_limit(max_row_size(source))
    samples = {delimiter: _sample_csv(path, source, delimiter) for delimiter in source.delimiter or DELIMITERS}
    delimiter = _choose_delimiter(path, {delimiter: table for delimiter, (table, _) in samples.items()}, score)
    table, numbers = samples[delimiter]
    if not any(map(any, table)):
        return
    headers = find_headers(table, score)
    if not any(header.known for header in headers):
        refuse_other_text(path, "".join(cell for cells in table[:HEADER_WITHIN] for cell in cells))
    first = _only_header(path, "line", headers, numbers)
    lines = islice(read_lines(path, source), first - 1, None)
    yield from _rows(path, "line", split_rows(path, lines, delimiter, first, table))


def _sample_csv(path: Path, source: Source, delimiter: str) -> tuple[Table, list[int]]:
    """The first rows, and the line on which each begins."""
    reader = split_leniently(islice(read_lines(path, source), SAMPLE_LINES), delimiter)
    table, numbers = [], [1]
    with suppress(csv.Error):  # a cell too large, which the strict reading reports
        for cells in islice(reader, SAMPLE_ROWS):
            table.append(_sampled(cells))
            numbers.append(reader.line_num + 1)
    return table, numbers


def _sampled(cells: Iterable[Any]) -> list[str]:
    return ["" if cell is None else str(cell)[:SAMPLE_CHARACTERS].strip() for cell in cells]


def _choose_delimiter(path: Path, tables: dict[str, Table], score: HeaderScore) -> str:
    """The one that gives known names, or else rows of one width."""
    ranks = {}
    for delimiter, table in tables.items():
        known = max((known_names(cells, score) for cells in table[:HEADER_WITHIN]), default=0)
        width, rows = usual_width(table), [cells for cells in table if any(cells)]
        even = sum(len(cells) == width for cells in rows) / len(rows) if width > 1 else 0
        ranks[delimiter] = known >= SURE_SCORE, even
    best = [delimiter for delimiter in ranks if ranks[delimiter] == max(ranks.values())]
    if len(best) > 1 and any(ranks[best[0]]):
        raise InputError(
            f"{path}: the cells may be separated by {best[0]!r} or {best[1]!r}. Set the source's `delimiter`."
        )
    return best[0]


def _only_header(path: Path, unit: str, headers: list[Candidate], numbers: Sequence[int]) -> int:
    """The number of its line or row."""
    if not headers:
        raise InputError(
            f"{path} has no header: none of its first {HEADER_WITHIN} rows looks like names for all its columns. "
            "Add a first row that names them, such as `text,label`."
        )
    if len(headers) > 1:
        places = " or ".join(f"{unit} {numbers[header.row]}" for header in headers[:3])
        raise InputError(
            f"{path}: the header may be {places}. Remove the rows above it, or give its columns plain names, "
            "such as `text,label`."
        )
    return numbers[headers[0].row]


def read_xlsx(path: Path, source: Source, score: HeaderScore) -> Iterator[RawRow]:
    import openpyxl

    with open_bytes(path) as file:
        try:
            if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > MAX_WORKBOOK_BYTES:
                raise InputError(f"{path} unpacks to more than 1 GB. Save it as CSV or Parquet.")
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheet, header = _choose_sheet(path, book, source, score)
            numbered = (Cells(*row) for row in enumerate(_sheet_cells(sheet), 1))
            yield from _rows(path, "row", islice(numbered, header - 1, None))
        except (zipfile.BadZipFile, KeyError, ValueError, TypeError, IndexError, SyntaxError, RuntimeError) as error:
            refuse_other_archive(path)
            raise InputError(f"{path} is not a readable xlsx workbook ({error}). Unzip or save it again.") from error


def _choose_sheet(path: Path, book: Any, source: Source, score: HeaderScore) -> tuple[Any, int]:
    """The one that holds a table, and the number of its header's row."""
    sheets = [sheet for sheet in book.worksheets if source.sheet in (None, sheet.title)]
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"] or sheets
    tables = {sheet: [_sampled(cells) for cells in islice(_sheet_cells(sheet), SAMPLE_ROWS)] for sheet in visible}
    headers = {sheet: find_headers(table, score) for sheet, table in tables.items()}
    filled = [sheet for sheet in visible if any(map(any, tables[sheet]))]
    wide = [sheet for sheet in filled if usual_width(tables[sheet]) > 1]
    known = [sheet for sheet in filled if any(header.known >= SURE_SCORE for header in headers[sheet])]
    chosen = known or wide or filled or visible[:1]
    if len(chosen) != 1:
        raise InputError(f"{path}: set the source's `sheet` to one of {', '.join(map(repr, book.sheetnames))}.")
    return chosen[0], _only_header(path, "row", headers[chosen[0]], range(1, SAMPLE_ROWS + 1))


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
    for number, cells, broken in table:
        place, filled = f"{unit} {number}", [str(cell).strip() for cell in cells if _filled(cell)]
        if not filled or cells in (header, CODE_FENCE):
            continue
        if broken:
            yield RawRow(place, {"source": cells[0]}, UnusableRowError("broken quoting", QUOTING))
        elif SUMMARY.fullmatch(filled[0]) and all(map(FIGURE.fullmatch, filled[1:])):
            yield RawRow(place, {"source": cells}, UnusableRowError("summary row", "remove it from the file"))
        elif any(map(_filled, cells[len(names) :])):
            remedy = f"the header has {len(names)} columns; quote cells that contain the delimiter, or name the column"
            yield RawRow(place, {"source": cells}, UnusableRowError("too many cells", remedy))
        else:
            yield RawRow(place, _record(names, cells))


def _record(names: list[str], cells: Sequence[Any]) -> Record:
    record: Record = dict.fromkeys(filter(None, names))
    for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
        if name:
            record[name] = cell
        elif _filled(cell) and not (number == 1 and str(cell).isdigit()):  # that is the index of pandas or R
            record[f"column_{number}"] = cell
    return record


def _filled(cell: Any) -> bool:
    return cell is not None and bool(str(cell).strip())
