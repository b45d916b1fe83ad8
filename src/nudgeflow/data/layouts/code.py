"""Layouts whose gold is a set of tests, in the many shapes that they are published in. Nothing here runs them."""

import base64
import io
import json
import pickletools
import re
import zlib
from typing import Any

from nudgeflow.data.identity import prompt_text
from nudgeflow.data.layouts.cells import as_text, unpack
from nudgeflow.data.layouts.problems import make_problem, prompt_and_reply
from nudgeflow.data.readers.json_files import parse_json
from nudgeflow.data.records import Record, UnusableRowError
from nudgeflow.problem import CodeTests, Problem

MAX_UNPACKED_BYTES = 2**28
PICKLE_FRAMING = {"PROTO", "FRAME", "MEMOIZE", "BINPUT", "PUT", "STOP"}
CHECKED_METHOD = re.compile(r"^check\((?:Solution\(\)\.)?(\w+)\)", re.MULTILINE)

ANSWER_FORMAT = "Answer with Python in one ```python code block."
METHOD_OF_SOLUTION = re.compile(r"^class Solution\b.*\n(?:.*\n){0,20}?[ \t]+def (?!__)(\w+)\(", re.MULTILINE)
PLACEHOLDER = "YOUR CODE HERE"
INSTRUCTION = re.compile(
    r"^(?:Complete this function\.|Start from this code:|The program reads standard input and writes standard output\."
    r"|Write a function `.*` that returns the result\.|Your code must pass tests such as:\n.*"
    rf"|{re.escape(ANSWER_FORMAT)})$",
    re.MULTILINE,
)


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


def parse_mbpp(record: Record) -> Problem:
    tests = parse_tests(source_lines(record.get("test_list")), function="")
    setup = [*source_lines(record.get("test_imports")), *source_lines(record.get("test_setup_code"))]
    if setup:
        tests["setup"] = "\n".join(setup)
    return _code_problem(record, tests, record.get("code"))


def parse_humaneval(record: Record) -> Problem:
    starter, function = _source(record.get("prompt")), as_text(record.get("entry_point"), "entry point")
    check = as_text(record.get("test"), "tests")
    if not check or not function.isidentifier():
        raise UnusableRowError("no tests", "fill in `test` and `entry_point`")
    if not starter.strip():
        raise UnusableRowError("no prompt", "fill in the prompt, or remove the row")
    starter = starter.rstrip() + "\n"
    body = _source(record.get("canonical_solution"))
    tests: CodeTests = {
        "style": "assert",
        "asserts": [f"{check}\n\ncheck({function})"],
        "function": function,
        "starter": starter,
    }
    prompt = f"Complete this function.\n\n{_fenced(starter)}\n\n{ANSWER_FORMAT}"
    return make_problem(record, prompt, "code", tests=tests, solution=_fenced(starter + body) if body.strip() else None)


def parse_livecodebench(record: Record) -> Problem:
    cases = []
    for column in ("public_test_cases", "private_test_cases"):
        part = unpack(decompress_tests(record.get(column))) or []
        cases += part if isinstance(part, list) else [part]
    renamed = {column: value for column, value in record.items() if not column.endswith("_test_cases")}
    renamed["prompt"] = renamed.pop("question_content", None)
    return parse_deepcoder(renamed | {"tests": cases})


def parse_apps(record: Record) -> Problem:
    return parse_deepcoder(record | {"tests": record.get("input_output")})


def parse_deepcoder(record: Record) -> Problem:
    tests = parse_tests(record.get("tests"), _function_name(record))
    solutions = record.get("solutions") or record.get("code")
    if isinstance(solutions, str) and solutions.startswith(('["', "['", "[]")):
        solutions = unpack(solutions)
    return _code_problem(record, tests, solutions[0] if isinstance(solutions, list) and solutions else solutions)


def _function_name(record: Record) -> str:
    metadata = unpack(record.get("metadata"))
    if name := named_function(record) or named_function(metadata):
        return name
    starter = _source(record.get("starter_code"))
    if method := METHOD_OF_SOLUTION.search(starter or prompt_text(prompt_and_reply(record)[0])):
        return method[1]
    function = re.search(r"^def (\w+)\(", starter, re.MULTILINE)
    return function[1] if function else ""


def _code_problem(record: Record, tests: CodeTests, program: Any) -> Problem:
    prompt, reply = prompt_and_reply(record)
    starter = _source(record.get("starter_code")).rstrip()
    if starter and PLACEHOLDER not in starter:
        tests["starter"] = starter + "\n"
    if isinstance(prompt, str) and prompt:  # a conversation was worded for a model already
        prompt = "\n\n".join([prompt, *_instructions(prompt, tests)])
    solution = _source(program or reply).strip("\n")
    if solution and not re.search(r"^```", solution, re.MULTILINE):
        solution = _fenced(solution)
    return make_problem(record, prompt, "code", tests=tests, solution=solution or None)


def _instructions(prompt: str, tests: CodeTests) -> list[str]:
    if "```python" in prompt and "code block" in prompt:
        return []
    if "starter" in tests:
        need = f"Start from this code:\n{_fenced(tests['starter'])}"
    elif tests["style"] == "stdin":
        need = "The program reads standard input and writes standard output."
    elif "function" in tests:
        need = f"Write a function `{tests['function']}` that returns the result."
    else:  # the only place where MBPP names its function
        example = next((line for line in tests["asserts"][0].splitlines() if "assert" in line), tests["asserts"][0])
        need = f"Your code must pass tests such as:\n{example.strip()}"
    return [need, ANSWER_FORMAT]


def without_instructions(prompt: str) -> str:
    """Without what these layouts add, which differs between them for one and the same problem."""
    return INSTRUCTION.sub("", prompt)


def _source(cell: Any) -> str:
    """Code with its indentation."""
    return cell.replace("\r\n", "\n") if isinstance(cell, str) else as_text(cell, "code")


def _fenced(code: str) -> str:
    return "```python\n" + code.strip("\n").rstrip() + "\n```"
