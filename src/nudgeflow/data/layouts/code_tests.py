"""Brings the many shapes of published tests to `CodeTests`. Nothing here runs what it reads."""

import base64
import io
import json
import pickletools
import re
import zlib
from typing import Any

from nudgeflow.data.layouts.cells import as_text, unpack
from nudgeflow.data.readers.json_files import parse_json
from nudgeflow.data.records import UnusableRowError
from nudgeflow.problem import CodeTests

MAX_UNPACKED_BYTES = 2**28
PICKLE_FRAMING = {"PROTO", "FRAME", "MEMOIZE", "BINPUT", "PUT", "STOP"}
CHECKED_METHOD = re.compile(r"^check\((?:Solution\(\)\.)?(\w+)\)", re.MULTILINE)


def parse_tests(cell: Any, function: str) -> CodeTests:
    tests = unpack(cell)
    if isinstance(tests, dict) and "tests" in tests:
        metadata = unpack(tests.get("metadata"))
        function = named_function(metadata) or named_function(tests) or function
        tests = unpack(tests["tests"])
    if isinstance(tests, dict) and tests.get("functional"):
        tests = tests["functional"]
    if isinstance(tests, str):
        tests = source_lines(tests)
    if not tests:
        raise UnusableRowError("no tests", "add at least one test, or remove the row")
    if isinstance(tests, dict):
        return _from_columns(tests)
    if isinstance(tests, list) and all(isinstance(test, str) for test in tests):
        return _from_asserts(source_lines(tests))
    if isinstance(tests, list) and all(isinstance(test, dict) and {"input", "output"} <= test.keys() for test in tests):
        return _from_cases(tests, function)
    raise _invalid("give tests as a list of {input, output}, as {inputs, outputs}, or as a list of asserts")


def source_lines(cell: Any) -> list[str]:
    """The non-empty pieces of Python source in a cell that holds one or a list."""
    pieces = unpack(cell) if isinstance(cell, str) and cell.startswith("[") else cell
    texts = [as_text(piece, "test") for piece in (pieces if isinstance(pieces, list) else [pieces])]
    return [text for text in texts if text]


def decompress_tests(cell: Any) -> Any:
    """LiveCodeBench's base64 of zlib of a pickled string. The pickle is scanned for that string, never loaded."""
    if not isinstance(cell, str) or not cell.strip() or cell.lstrip().startswith(("[", "{")):
        return cell
    try:
        inflater = zlib.decompressobj()
        pickled = inflater.decompress(base64.b64decode(cell), MAX_UNPACKED_BYTES)
        if not inflater.eof:
            raise _invalid("the private tests are cut off, or unpack to more than 256 MB; keep fewer")
        steps = (step for step in pickletools.genops(io.BytesIO(pickled)) if step[0].name not in PICKLE_FRAMING)
        opcode, text, _ = next(steps)
        if "UNICODE" in opcode.name and next(steps, None) is None:
            return str(text).encode().decode()
    except (ValueError, zlib.error, StopIteration):
        pass
    raise _invalid("the private tests are not a compressed JSON string; store them as JSON")


def named_function(place: Any) -> str:
    return as_text(place.get("fn_name") or place.get("func_name"), "function name") if isinstance(place, dict) else ""


def _from_asserts(asserts: list[str]) -> CodeTests:
    if not any(re.search(r"assert|raise", source) for source in asserts):
        raise _invalid("these tests check nothing; add an assert")
    tests: CodeTests = {"style": "assert", "asserts": asserts}
    if checked := CHECKED_METHOD.search(asserts[-1]):
        tests["function"] = checked[1]
    elif any("def check(" in source for source in asserts) and not re.search(r"^check\(", asserts[-1], re.MULTILINE):
        raise _invalid("the tests define `check` and never call it; end them with `check(your_function)`")
    return tests


def _from_columns(tests: dict[str, Any]) -> CodeTests:
    """APPS and TACO: {inputs, outputs, fn_name}."""
    inputs, outputs = tests.get("inputs"), tests.get("outputs")
    if not isinstance(inputs, list) or not isinstance(outputs, list) or len(inputs) != len(outputs):
        raise _invalid("give `inputs` and `outputs` as lists of the same length")
    if not inputs:
        raise UnusableRowError("no tests", "add at least one test, or remove the row")
    function = named_function(tests)
    return _calls(function, inputs, outputs) if function else _streams(inputs, outputs)


def _from_cases(cases: list[dict[str, Any]], function: str) -> CodeTests:
    """LiveCodeBench and PrimeIntellect: a list of {input, output, testtype or type, fn_name}."""
    inputs, outputs = [case["input"] for case in cases], [case["output"] for case in cases]
    style = cases[0].get("testtype") or cases[0].get("type")
    function = named_function(cases[0]) or function
    looks_like_calls = named_function(cases[0]) or (function and isinstance(inputs[0], list))
    if style in ("functional", "function_call") or (style is None and looks_like_calls):
        return _calls(function, inputs, outputs)
    return _streams(inputs, outputs)


def _calls(function: str, inputs: list[Any], outputs: list[Any]) -> CodeTests:
    if not function.isidentifier():
        raise _invalid("name the function under test in `fn_name` or `metadata.func_name`")
    if all(isinstance(text, str) for text in (*inputs, *outputs)):  # one JSON argument a line
        inputs = [[parse_json(line) for line in text.split("\n") if line.strip()] for text in inputs]
        outputs = [parse_json(text) for text in outputs]
    elif all(isinstance(output, list) and len(output) == 1 for output in outputs):  # APPS wraps return values
        outputs = [output[0] for output in outputs]
    try:
        return {
            "style": "call",
            "function": function,
            "inputs": [json.dumps(given if isinstance(given, list) else [given]) for given in inputs],
            "outputs": [json.dumps(output) for output in outputs],
        }
    except TypeError:
        raise _invalid("use only JSON values as arguments and results") from None


def _streams(inputs: list[Any], outputs: list[Any]) -> CodeTests:
    if any(output is None for output in outputs):
        raise _invalid("fill in every test's output")
    return {"style": "stdin", "inputs": list(map(_stream, inputs)), "outputs": list(map(_stream, outputs))}


def _stream(value: Any) -> str:
    lines = value if isinstance(value, list) else [value]
    return "\n".join(line.replace("\r\n", "\n") if isinstance(line, str) else as_text(line, "test") for line in lines)


def _invalid(remedy: str) -> UnusableRowError:
    return UnusableRowError("invalid tests", remedy)
