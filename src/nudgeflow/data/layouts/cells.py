"""How a cell becomes text or a value, whatever type the file gave it."""

import ast
import datetime
import json
import math
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from nudgeflow.data.readers.json_files import parse_json
from nudgeflow.data.records import Record, UnusableRowError

MAX_PROMPT_CHARACTERS = 1_000_000


def without(record: Record, *columns: str | None) -> Record:
    return {column: cell for column, cell in record.items() if column not in columns}


def first_cell(record: Record, columns: Sequence[str]) -> Any:
    for column in columns:
        if (value := record.get(column)) is not None and value != "":
            return value
    return None


def as_text(value: Any, role: str) -> str:
    if isinstance(value, str):
        return value.replace("\r\n", "\n").strip().strip("\0")  # fixed-width exports pad with NUL
    if value is None or (isinstance(value, float) and math.isnan(value)):  # pandas writes a missing cell as NaN
        return ""
    if isinstance(value, float):
        return format(Decimal(repr(value)), "f")
    if isinstance(value, int | Decimal):
        return str(value)
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        remedy = f"a spreadsheet turned the {role} into {value}; format the column as Text and type it again"
        raise UnusableRowError("changed by a spreadsheet", remedy)
    raise UnusableRowError(f"{role} is not text", f"give the {role} as text, not as a {type(value).__name__}")


def unpack(value: Any) -> Any:
    """A list or object that was stored as text: as JSON, or as pandas prints it into a CSV cell."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{", '"')):
        return value
    try:
        return unpack(parse_json(value))
    except UnusableRowError as fault:
        if fault.reason != "invalid JSON" or len(value) > MAX_PROMPT_CHARACTERS:
            raise
        return _printed_literal(value, fault)


def _printed_literal(text: str, fault: UnusableRowError) -> Any:
    try:
        return parse_json(json.dumps(ast.literal_eval(text.strip())))  # parses literals; runs nothing
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise fault from None


def as_json(value: Any) -> Any:
    """A cell as a value that JSON can hold. Dates, decimals and the like become text."""
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or (isinstance(value, int) and abs(value) < 2**63) else str(value)
