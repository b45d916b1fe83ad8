"""Writes answered rows in the format that a file's name asks for. No spreadsheet takes their text for a formula."""

import csv
import json
import re
import tempfile
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from nudgeflow.data.records import Record
from nudgeflow.errors import InputError
from nudgeflow.system.files import digest_file, digest_value, rename_durably

Rows = Iterable[Record]

FORMULA = re.compile(r"(?![-+]?\d[\d.,]*(?:[eE][-+]?\d+)?\Z)\s*[-+=@]|[\t\r]")  # but not a number with its sign
NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
SHEET_ROWS, CELL_CHARACTERS, EXACT_NUMBERS = 1_048_576, 32_767, 10**15  # Excel's limits


class OutputFile:
    """It replaces a file only if that is still what an earlier command wrote there. `receipts` remembers those."""

    def __init__(self, path: Path, source: Path, receipts: Path) -> None:
        self.path, self._receipts = path, receipts
        if path.suffix.lower() not in WRITERS:
            raise InputError(f"--output {path}: end its name in one of {', '.join(WRITERS)}.")
        if not path.parent.is_dir():
            raise InputError(f"--output {path}: there is no folder {path.parent}. Make it first.")
        if path.resolve().is_relative_to(source.resolve()):
            raise InputError(f"--output {path} would change the input. Choose another name.")
        self._check_is_ours()

    def write(self, columns: Sequence[str], rows: Rows) -> None:
        with tempfile.TemporaryDirectory(prefix=".nudgeflow-", dir=self.path.parent) as scratch:
            draft = Path(scratch, self.path.name)
            WRITERS[self.path.suffix.lower()](draft, columns, rows)
            self._check_is_ours()
            self._receipt(draft).touch()
            rename_durably(draft, self.path)

    def _check_is_ours(self) -> None:
        is_ours = self.path.is_file() and self._receipt(self.path).exists()
        if self.path.is_symlink() or (self.path.exists() and not is_ours):
            raise InputError(
                f"{self.path} is there already, and is not as `predict` left it. Remove it, or choose another --output."
            )

    def _receipt(self, content: Path) -> Path:
        return self._receipts / digest_value([str(self.path.resolve()), digest_file(content)])


def json_line(row: Record) -> str:
    return json.dumps(row) + "\n"


def _write_json_lines(path: Path, columns: Sequence[str], rows: Rows) -> None:
    with path.open("w") as file:
        file.writelines(map(json_line, rows))


def _write_json(path: Path, columns: Sequence[str], rows: Rows) -> None:
    path.write_text(json.dumps(list(rows), indent=2) + "\n")


def _table(columns: Sequence[str], rows: Rows) -> Iterable[Sequence[Any]]:
    return chain([columns], ([_flat(row.get(column)) for column in columns] for row in rows))


def _flat(cell: Any) -> Any:
    return json.dumps(cell, ensure_ascii=False) if isinstance(cell, dict | list) else cell


def _write_csv(path: Path, columns: Sequence[str], rows: Rows, delimiter: str) -> None:
    # Excel reads UTF-8 only after a byte-order mark. Some of its locales would split unquoted text at a semicolon.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC).writerows(
            [f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell for cell in cells]
            for cells in _table(columns, rows)
        )


def _write_xlsx(path: Path, columns: Sequence[str], rows: Rows) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet("answers")

    def as_cell(value: Any) -> Any:
        if not isinstance(value, str) and not (isinstance(value, int) and abs(value) >= EXACT_NUMBERS):
            return value
        text = NOT_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", str(value))
        if len(text) > CELL_CHARACTERS:  # openpyxl would cut it
            raise _too_large(f"The text {text[:40]!r} is too long")
        cell = WriteOnlyCell(sheet, text)
        cell.data_type = "s"
        return cell

    try:
        for number, cells in enumerate(_table(columns, rows), 1):
            if number > SHEET_ROWS:
                raise _too_large("There are too many rows")
            sheet.append(list(map(as_cell, cells)))
    finally:
        book.save(path)  # which also removes its temporary file


def _too_large(what: str) -> InputError:
    return InputError(f"{what} for xlsx. The answers are kept: give the command again with another kind of --output.")


def _write_parquet(path: Path, columns: Sequence[str], rows: Rows) -> None:
    import pyarrow
    import pyarrow.parquet

    records = list(rows)
    table = {column: _of_one_type([row.get(column) for row in records]) for column in columns}
    pyarrow.parquet.write_table(pyarrow.table(table), path)


def _of_one_type(cells: list[Any]) -> list[Any]:
    """A column of objects, lists or several types becomes text, as Parquet would fill in keys or refuse it."""
    kinds = {type(cell) for cell in cells if cell is not None}
    if kinds <= {int, float} or kinds == {bool}:
        return cells
    texts = (cell if isinstance(cell, str | None) else json.dumps(cell, ensure_ascii=False) for cell in cells)
    return [text and text.encode(errors="backslashreplace").decode() for text in texts]


WRITERS: dict[str, Callable[[Path, Sequence[str], Rows], None]] = {
    ".jsonl": _write_json_lines,
    ".json": _write_json,
    ".csv": partial(_write_csv, delimiter=","),
    ".tsv": partial(_write_csv, delimiter="\t"),
    ".xlsx": _write_xlsx,
    ".parquet": _write_parquet,
}
