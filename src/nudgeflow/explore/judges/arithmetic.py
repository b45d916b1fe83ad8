"""Reads the numbers and the calculations in a line of prose. Nothing is passed to `eval`."""

import ast
import itertools
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

_NUMBER = re.compile(r"\d{1,30}(?:\.\d{1,30})?|\.\d{1,30}")
_SPELLINGS = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in [
        (r"(?<=\d),(?=\d{3}\b)|\\?\$|\\[()\[\]]|\*\*|<<[^<>]*>>", ""),
        (r"\\d?frac\{([\d.]+)\}\{([\d.]+)\}", r"(\1/\2)"),
        (r"(?<=[\d)]) ?x ?(?=[\d(.])|[\u00d7\u00b7]|\\times|\\cdot|\btimes\b|\bmultiplied by\b", "*"),
        (r"\u00f7|\\div|\bdivided by\b", "/"),
        (r"[\u2212\u2013]|\bminus\b", "-"),
        (r"\bplus\b", "+"),
        (r"\b(equals|is equal to)\b|(?<=\d) (is|makes|gives)(?= -?\d)", "="),
        (r"([\d.]+) ?%", r"(\1/100)"),
        (r"(?<=\d)(?: [a-z]+){1,3}(?= ?[-+*/=])", ""),  # units: "3 apples + 2 pears ="
    ]
]
_EXPRESSION = r"[-+*/(). \d]+"
_OPERATORS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


@dataclass(frozen=True)
class Calculation:
    operands: frozenset[Fraction]
    result: Fraction
    true: bool


def _normalise(text: str) -> str:
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return text


def numbers(text: str) -> set[Fraction]:
    return {Fraction(digits) for digits in _NUMBER.findall(_normalise(text))}


def calculations(text: str) -> list[Calculation]:
    """Each `arithmetic = arithmetic` in the text. Anything with a variable is passed over."""
    found = []
    for line in _normalise(text).splitlines():
        for before, after in itertools.pairwise(line.split("=")):
            tail, head = re.match(_EXPRESSION, before[::-1]), re.match(_EXPRESSION, after)
            if not tail or not head or re.match(r"\d[a-zA-Z^]", after[head.end() - 1 :]):
                continue
            left, right = tail[0][::-1].rpartition(". ")[2].strip(), head[0].partition(". ")[0].strip().rstrip(". (")
            if tail.end() < len(before) and left[:1] in "+-*/":
                continue  # the end of a longer expression
            if len(_NUMBER.findall(left)) < 2 <= len(_NUMBER.findall(right)):
                left, right = right, left
            value, claimed = _evaluate(left), _evaluate(right)
            if value is not None and claimed is not None and len(_NUMBER.findall(left)) > 1:
                places = len(right.partition(".")[2])
                rounding = Fraction(1, 10**places) if places and _NUMBER.fullmatch(right) else 0
                true = value == claimed or abs(value - claimed) < rounding
                found.append(Calculation(frozenset(numbers(left)), abs(claimed), true))
    return found


def _evaluate(expression: str) -> Fraction | None:
    def value(node: ast.expr) -> Fraction:
        match node:
            case ast.Constant(value=int() | float() as number):
                return Fraction(str(number))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -value(operand)
            case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATORS:
                return _OPERATORS[type(sign)](value(left), value(right))
        raise ValueError(expression)

    if len(expression) > 200 or re.search(r"[\d)] *\(", expression):  # the parser would warn of a call
        return None
    try:
        return value(ast.parse(expression, mode="eval").body)
    except (SyntaxError, ValueError, ZeroDivisionError):
        return None
