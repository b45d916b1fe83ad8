"""Turns a response and its task into source code: what the program runs, and what the tests may trust."""

import ast
import builtins
import re
import textwrap
import warnings

from nudgeflow.problem import CodeTests

FENCE = re.compile(r"```+[ \t]*([\w+#-]*)[^\n`]*\n(.*?)(?:^[ \t]*```+|```+[ \t]*$|\Z)", re.DOTALL | re.MULTILINE)
PYTHON_TAGS = ("", "python", "python3", "py", "py3")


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
    reply = response.rpartition("</think>")[2].replace("\r\n", "\n")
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
