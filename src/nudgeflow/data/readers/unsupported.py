"""Names the formats that are not read, so that none is taken for a broken CSV file."""

from pathlib import Path

from nudgeflow.data.readers.folders import suffix
from nudgeflow.system.errors import InputError

SIGNATURES = {
    b"%PDF-": "PDF",
    b"SQLite format 3": "SQLite",
    b"ARROW1": "Arrow",
    b"\xff\xff\xff\xff": "Arrow",
    b"Obj\x01": "Avro",
    b"\x89HDF": "HDF5",
    b"\x93NUMPY": "NumPy",
    b"\x80\x04\x95": "pickle",
    b"\x80\x05\x95": "pickle",
    b"\x28\xb5\x2f\xfd": "Zstandard",
    b"\xfd7zXZ": "xz",
    b"BZh91AY": "bzip2",
    b"7z\xbc\xaf": "7z",
    b"{\\rtf": "RTF",
}
ZIPPED = {".zip": "ZIP", ".ods": "OpenDocument", ".docx": "Word", ".numbers": "Numbers", ".npz": "NumPy"}
TEXT = {".xml": "XML", ".html": "HTML", ".htm": "HTML", ".yaml": "YAML", ".yml": "YAML", ".toml": "TOML", ".sql": "SQL"}


def refuse_other_bytes(path: Path, start: bytes) -> None:
    if name := next((name for signature, name in SIGNATURES.items() if start.startswith(signature)), None):
        raise _unsupported(path, name)


def refuse_other_archive(path: Path) -> None:
    """For a ZIP file that is no workbook."""
    if name := ZIPPED.get(suffix(path)):
        raise _unsupported(path, name)


def refuse_other_text(path: Path, start: str) -> None:
    """For text in which no header was found."""
    start = start.lstrip().lower()
    markup = "HTML" if start.startswith(("<!doctype html", "<html", "<table")) else "XML" if start[:1] == "<" else None
    if name := markup or TEXT.get(suffix(path)):
        raise _unsupported(path, name)


def _unsupported(path: Path, name: str) -> InputError:
    return InputError(
        f"{path} is in {name} format, which is not supported. Save its rows as JSON Lines, JSON, Parquet, CSV or xlsx."
    )
