"""Grades a program against its tests. The program's sandbox never holds an assert, an expected output or a verdict."""

import ast
import builtins
import json
import math
import re
import socket
import textwrap
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from nudgeflow.config.rewards import RewardSettings
from nudgeflow.problem import CodeTests, Problem
from nudgeflow.rewards.base import Grade
from nudgeflow.rewards.guest.checker import TOLERANCE
from nudgeflow.rewards.matching import past_thinking
from nudgeflow.rewards.pool import worker_count
from nudgeflow.rewards.sandbox import Sandbox, SandboxError

FENCE = re.compile(r"```+[ \t]*([\w+#-]*)[^\n`]*\n(.*?)(?:^[ \t]*```+|```+[ \t]*$|\Z)", re.DOTALL | re.MULTILINE)
PYTHON_TAGS = ("", "python", "python3", "py", "py3")

DECIMAL = re.compile(r"[-+]?(?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?")


def parse(source: str) -> ast.Module | None:
    """The syntax tree, or None where the source is not Python. Nothing is run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def tested_name(tests: CodeTests) -> str | None:
    """The name that must come from the program, even where the starter code or Python itself defines it."""
    if "function" in tests:
        return tests["function"]
    if defined := re.findall(r"^(?:def|class) (\w+)", tests.get("starter", ""), re.MULTILINE):
        return defined[-1]
    source = "\n".join(tests.get("asserts", ()))
    called = re.findall(r"(?<![\w.])(?<!def )(?!(?:assert|not|in|is|and|or|if)\b)([A-Za-z_]\w*) ?\(", source)
    return called[0] if called and all(hasattr(builtins, name) for name in called) else None


def extract_code(response: str, tested: str | None, style: str) -> str:
    """The last code block that looks like the solution, as against an example of its use or output."""
    reply = past_thinking(response).replace("\r\n", "\n")
    blocks = [code for tag, code in FENCE.findall(reply) if tag.lower() in PYTHON_TAGS and code.strip()]
    if not blocks:
        return reply.partition("\n```")[0]
    signs = [r"\binput\b|\bstdin\b|open\(0", r"\bprint\b|\bstdout\b"] if style == "stdin" else [r"\b(?:def|class) "]
    if tested and style != "stdin":
        signs.insert(0, rf"\b(?:def|class) {re.escape(tested)}\b")
    for sign in signs:
        if matching := [code for code in blocks if re.search(sign, code)]:
            return matching[-1]
    return blocks[-1]


def library_sources(code: str, tests: CodeTests, tested: str | None) -> list[str]:
    """What to run, in order, to load a response for call or assert tests."""
    starter = tests.get("starter", "")
    context = _declarations(tests.get("setup", ""), used_by=code)
    redefines = tested is not None and re.search(rf"\b(?:def|class) {re.escape(tested)}\b", code)
    if starter and not redefines and code.lstrip("\n")[:1].isspace():
        return [context, f"{starter.rstrip()}\n{code}"]
    return [context, starter if parse(starter) else "", textwrap.dedent(code) if code[:1].isspace() else code]


def helper_source(tests: CodeTests) -> str:
    """The task's own helpers and classes, for the tests to use in place of the response's."""
    starter = parse(tests.get("starter", "")) or ast.Module([], [])
    starter.body = [node for node in starter.body if not _is_answer_class(node, tests.get("function"))]
    return f"{ast.unparse(starter)}\n{_declarations(tests.get('setup', ''))}"


def _is_answer_class(node: ast.stmt, function: str | None) -> bool:
    if not isinstance(node, ast.ClassDef):
        return False
    return node.name == "Solution" or any(getattr(member, "name", "") == function for member in node.body)


def _declarations(setup: str, used_by: str | None = None) -> str:
    """The imports and classes of the tests' setup. Its other statements may hold expected values."""
    kept: list[ast.stmt] = []
    for node in getattr(parse(setup), "body", ()):
        if isinstance(node, ast.Import | ast.ImportFrom):
            kept.append(node)
        elif isinstance(node, ast.ClassDef) and not re.search(r"\bassert", ast.unparse(node)):
            kept += [node] if used_by is None or node.name in used_by else []
    return "\n".join(map(ast.unparse, kept))


class CodeGrader:
    """The `code` grader: a response is correct when its program passes all of the problem's tests."""

    def __init__(self, settings: RewardSettings) -> None:
        self._sandbox = Sandbox(settings)
        self._threads = ThreadPoolExecutor(worker_count(settings))

    def grade(self, problems: Sequence[Problem], responses: Sequence[str]) -> list[Grade]:
        return list(self._threads.map(self._grade, problems, responses))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _grade(self, problem: Problem, response: str) -> Grade:
        tests = problem.tests or CodeTests(style="stdin")
        if fault := fault_in(tests):
            return Grade.excuse("unusable", fault)
        tested = tested_name(tests)
        code = extract_code(response, tested, tests["style"])
        if not code.strip():
            return Grade.of("wrong", "no code found")
        try:
            if tests["style"] == "stdin":
                return self._run_script(textwrap.dedent(code) if code[0].isspace() else code, tests)
            return self._run_library(code, tests, tested)
        except (SandboxError, OSError) as error:
            return Grade.excuse("error", f"the sandbox failed: {error}")

    def _run_script(self, code: str, tests: CodeTests) -> Grade:
        for number, (stdin, expected) in enumerate(zip(tests["inputs"], tests["outputs"], strict=True), 1):
            with self._sandbox.start({"role": "script", "source": code}, stdin.replace("\r\n", "\n")) as job:
                outcome = job.wait()
            if outcome.timed_out:
                return Grade.of("timeout", f"test {number}")
            if outcome.crashed:
                return Grade.of("wrong", f"crashed on test {number}")
            if not same_output(expected, outcome.output.decode(errors="replace")):
                return Grade.of("wrong", f"test {number}")
        return Grade.of("correct")

    def _run_library(self, code: str, tests: CodeTests, tested: str | None) -> Grade:
        library = {"role": "library", "sources": library_sources(code, tests, tested)}
        checker = {"role": "checker", "tests": dict(tests), "tested": tested, "helpers": helper_source(tests)}
        with ExitStack() as stack:
            left, right = socket.socketpair()
            with left, right:  # closed here, so that either job sees the other end
                program = stack.enter_context(self._sandbox.start(library | {"link": left.fileno()}))
                judge = stack.enter_context(self._sandbox.start(checker | {"link": right.fileno()}))
            judged, ran = judge.wait(), program.wait()
        if ran.timed_out or judged.timed_out:
            return Grade.of("timeout")
        if judged.crashed:  # what the program returned was too large or too deep to compare
            return Grade.of("wrong", "the tests ran out of memory")
        try:
            return Grade.of(*json.loads(judged.output))
        except ValueError:
            return Grade.of("error", "the tests ended without a verdict")


def fault_in(tests: CodeTests) -> str | None:
    """Why no program could be judged by these tests, if that is so."""
    if tests["style"] == "assert":
        sources = tests.get("asserts", [])
        if not any(source.strip() for source in sources):
            return "no tests"
        return None if all(map(parse, [tests.get("setup", ""), *sources])) else "the tests are not valid Python"
    if not tests.get("inputs") or len(tests["inputs"]) != len(tests.get("outputs", [])):
        return "no tests, or not as many outputs as inputs"
    return "no function to call" if tests["style"] == "call" and not tests.get("function") else None


def same_output(expected: str, printed: str) -> bool:
    """Line by line and word by word. Only where a decimal is expected may a number be slightly off."""
    wanted, got = ([line.split() for line in text.splitlines() if line.strip()] for text in (expected, printed))
    if list(map(len, wanted)) != list(map(len, got)):
        return False
    return all(a == b or all(map(_same_word, a, b)) for a, b in zip(wanted, got, strict=True))


def _same_word(expected: str, printed: str) -> bool:
    if not DECIMAL.fullmatch(expected):
        return printed == expected or re.fullmatch(re.escape(expected) + r"\.0+", printed) is not None
    try:
        return math.isclose(float(expected), float(printed), rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    except ValueError:
        return False
