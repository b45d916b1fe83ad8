"""The tools that nudgeflow ships. Their docstrings are what the model reads."""

import ast
import operator
import sqlite3
from contextlib import closing
from typing import Any

from nudgeflow.config.rewards import RewardSettings
from nudgeflow.problem import Problem
from nudgeflow.rewards.sandbox import Sandbox
from nudgeflow.rewards.sql_grader import database_of, limit_time, open_read_only

MAX_DIGITS, MAX_ROWS = 1000, 100
_OPERATIONS: dict[type, Any] = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_OPERATIONS |= {ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod}
_OPERATIONS |= {ast.Pow: operator.pow, ast.USub: operator.neg, ast.UAdd: operator.pos}
_SHOWING_ERRORS = """import traceback
try:
    exec(compile({!r}, "code.py", "exec"), {{"__name__": "__main__"}})
except Exception as error:
    print("".join(traceback.format_exception_only(error)), end="")
"""


class Calculator:
    def calculator(self, expression: str) -> str:
        """Works out an arithmetic expression.

        Args:
            expression: Numbers with + - * / // % ** and brackets.
        """
        value = _evaluate(ast.parse(expression.strip(), mode="eval").body)
        return f"{value:.15g}" if isinstance(value, float) else str(value)


class Python:
    def __init__(self, settings: RewardSettings) -> None:
        self._settings = settings

    def python(self, code: str) -> str:
        """Runs a Python program with no network, and returns what it prints. Nothing is kept between calls.

        Args:
            code: The program.
        """
        with Sandbox(self._settings).start({"role": "script", "source": _SHOWING_ERRORS.format(code)}) as job:
            outcome = job.wait()
        ending = f"\nStopped after {self._settings.seconds:g} s." if outcome.timed_out else ""
        return outcome.output.decode(errors="replace") + ending


class Sql:
    def __init__(self, settings: RewardSettings) -> None:
        self._settings = settings

    def reset(self, **row: Any) -> None:
        self._database = database_of(Problem("", row["prompt"], columns=row), self._settings.database or "")

    def sql(self, query: str) -> str:
        """Runs a SELECT on the SQLite database, and returns the first rows. sqlite_master lists the tables.

        Args:
            query: One statement.
        """
        with closing(open_read_only(self._database)) as connection:
            connection.text_factory = lambda cell: cell.decode(errors="replace")
            limit_time(connection, self._settings.seconds)
            cursor: sqlite3.Cursor = connection.execute(query)
            rows = [[column[0] for column in cursor.description or ()], *cursor.fetchmany(MAX_ROWS + 1)]
        lines = [" | ".join(map(str, row)) for row in rows[: MAX_ROWS + 1]]
        return "\n".join(lines + ["(more rows follow)"] * (len(rows) > MAX_ROWS + 1))


def _evaluate(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=int() | float() as value):
            return value
        case ast.UnaryOp(op=sign) if type(sign) in _OPERATIONS:
            return _OPERATIONS[type(sign)](_evaluate(node.operand))
        case ast.BinOp(op=sign) if type(sign) in _OPERATIONS:
            left, right = _evaluate(node.left), _evaluate(node.right)
            if isinstance(sign, ast.Pow) and abs(right) * len(str(left)) > MAX_DIGITS:
                raise ValueError("the power is too large")
            return _OPERATIONS[type(sign)](left, right)
    raise ValueError("only numbers, + - * / // % ** and brackets are allowed")
