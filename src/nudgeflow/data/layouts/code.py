"""Layouts whose gold is a set of tests. Prompts are completed with what a model needs to pass them."""

import re
from typing import Any

from nudgeflow.data.identity import prompt_text
from nudgeflow.data.layouts.cells import as_text, unpack
from nudgeflow.data.layouts.code_tests import decompress_tests, named_function, parse_tests, source_lines
from nudgeflow.data.layouts.conversations import prompt_and_reply
from nudgeflow.data.layouts.problems import make_problem
from nudgeflow.data.records import Record, UnusableRowError
from nudgeflow.problem import CodeTests, Problem

ANSWER_FORMAT = "Answer with Python in one ```python code block."
METHOD_OF_SOLUTION = re.compile(r"^class Solution\b.*\n(?:.*\n){0,20}?[ \t]+def (?!__)(\w+)\(", re.MULTILINE)
PLACEHOLDER = "YOUR CODE HERE"
INSTRUCTION = re.compile(
    r"^(?:Complete this function\.|Start from this code:|The program reads standard input and writes standard output\."
    r"|Write a function `.*` that returns the result\.|Your code must pass tests such as:\n.*"
    rf"|{re.escape(ANSWER_FORMAT)})$",
    re.MULTILINE,
)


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
