"""JSON Lines and JSON arrays, both a row at a time."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from nudgeflow.config.data import Source
from nudgeflow.data.readers.text import max_row_size, open_text, read_lines, row_too_large, skip_filler
from nudgeflow.data.records import RawRow, UnusableRowError, to_row
from nudgeflow.errors import InputError

MAX_NESTING = 64
WRAPPER_KEYS = ("data", "rows", "records", "examples", "items", "problems", "questions")
ROW_KEYS = frozenset({"prompt", "problem", "question", "text", "messages", "answer", "tests", "chosen"})
CHUNK = 2**20
SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
DECODER = json.JSONDecoder(strict=False)  # people paste tabs into strings


def parse_json(text: str) -> Any:
    try:
        value = DECODER.decode(text)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise UnusableRowError("invalid JSON", f"correct the JSON ({str(error).split(';')[0]})") from None
    _check(value, text)
    return value


def parse_cell(cell: Any) -> Any:
    """The list or object that a table's cell holds as JSON. Any other cell stays as it is."""
    if isinstance(cell, str) and cell.startswith(("{", "[")):
        with suppress(UnusableRowError):
            return parse_json(cell)
    return cell


def read_json_lines(path: Path, source: Source) -> Iterator[RawRow]:
    for number, line in enumerate(read_lines(path, source), 1):
        if text := line[skip_filler(line) :].rstrip().rstrip(",\x1a"):
            try:
                yield from _rows(f"line {number}", parse_json(text))
            except UnusableRowError as fault:
                yield RawRow(f"line {number}", {"source": text}, fault)


def read_json(path: Path, source: Source) -> Iterator[RawRow]:
    """An array of rows, or indented objects one after another."""
    for count, (line, value, text) in enumerate(_values(path, source), 1):
        position = f"line {line}" if line > 1 else f"row {count}"  # a compact array is all on one line
        try:
            _check(value, text)
            yield from _rows(position, value)
        except UnusableRowError as fault:
            yield RawRow(position, {"source": text}, fault)


def _values(path: Path, source: Source) -> Iterator[tuple[int, Any, str]]:
    """Each row's first line, value and text.

    Not with ijson, which gives no positions, refuses the NaN that Python writes, and turns a lone surrogate into `?`.
    """
    with open_text(path, source) as file:
        buffer, line = file.read(CHUNK), 1
        at = skip_filler(buffer)
        line += buffer.count("\n", 0, at)
        in_array = buffer.startswith("[", at)
        at += in_array
        while True:
            start = skip_filler(buffer, at)
            line, at = line + buffer.count("\n", at, start), start
            if in_array and buffer.startswith("]", at):
                in_array, at = False, at + 1
                continue
            try:
                value, end = DECODER.raw_decode(buffer, at)
            except RecursionError:
                raise InputError(f"{path}, line {line}: {_too_deep().detail}.") from None
            except ValueError as error:
                more = file.read(max(CHUNK, len(buffer) - at))
                if not more and at == len(buffer) and not in_array:
                    return
                if not more or _is_broken(error, buffer):
                    line += buffer.count("\n", at, getattr(error, "pos", at))
                    cause = getattr(error, "msg", "a number has too many digits")
                    raise InputError(f"{path}, line {line}: invalid or cut-off JSON ({cause}). Correct it.") from None
                if len(buffer) - at > max_row_size(source):
                    raise row_too_large(path, f"line {line}", source) from None
                buffer, at = buffer[at:] + more, 0
                continue
            if end - at > max_row_size(source):
                raise row_too_large(path, f"line {line}", source)
            yield line, value, buffer[at:end]
            line, at = line + buffer.count("\n", at, end), end


def _is_broken(error: ValueError, buffer: str) -> bool:
    """Whether the JSON is invalid, and not merely cut off by the end of the buffer."""
    if not isinstance(error, json.JSONDecodeError):
        return True
    return error.pos < len(buffer) - 64 and not error.msg.startswith("Unterminated string")


def _rows(position: str, value: Any) -> Iterator[RawRow]:
    """The row itself, or the rows inside a wrapper such as {"version": 2, "data": [...]}."""
    if isinstance(value, dict) and value.keys().isdisjoint(ROW_KEYS):
        for key in WRAPPER_KEYS:
            inner = value.get(key)
            if isinstance(inner, list) and inner and isinstance(inner[0], dict):
                yield from (to_row(f"{position}, {key}[{index}]", row) for index, row in enumerate(inner))
                return
    yield to_row(position, value)


def _check(value: Any, text: str) -> None:
    if text.count("[") + text.count("{") > MAX_NESTING:
        level = [value]
        for _ in range(MAX_NESTING):
            children = (item.values() if isinstance(item, dict) else item for item in level if _nests(item))
            level = [child for group in children for child in group if _nests(child)]
        if level:
            raise _too_deep()
    if SURROGATE_ESCAPE.search(text):
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise UnusableRowError("invalid text", r"remove the half character (a lone \ud… escape)") from None


def _nests(value: Any) -> bool:
    return isinstance(value, dict | list)


def _too_deep() -> UnusableRowError:
    return UnusableRowError("nested too deeply", f"flatten the row to at most {MAX_NESTING} levels")
