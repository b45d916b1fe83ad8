"""Compares plain numbers and sums exactly, so that most answers need neither sympy nor a worker."""

import ast
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

DECIMALS = 6  # math-verify's rounding
RELATIVE_TOLERANCE = 1e-4  # rounding alone would make all tiny values equal

SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
OPERATORS: dict[type, Callable[..., Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
DECORATION = re.compile(r"(?<!\\)\\(?:(?:left|right|displaystyle)(?![a-z])|[()\[\]!$])|[$€£¥₹]")
STYLED = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:bf|rm|it)|mbox|boxed)\s*\{([^{}]*)\}")
DEGREES = re.compile(r"(?:\^\s?\\circ|\^\{\\circ\}|\\degree|°) ?[CF]?")
UNIT = re.compile(
    r"(?<=[\d}])(?: ?(?:[ckm]m|[km]g|m[lL]|ft|lbs?|mph|km/h|m/s|st|nd|rd|th)| [mgsLh]|(?: [A-Za-z]{2,}){1,4})"
    r"(?:\^\{?[23]\}?|[²³])?$"
)
NOT_A_UNIT = re.compile(
    r"\b(?:pi|or|and|not|more|less|fewer|least|most|squared|cubed|factorial|hundred|dozen|thousand|\w+illion)\b"
)
NEEDS_ALGEBRA = re.compile(r"\\[A-Za-z]|[\^!|√π²³{]|\*\*|sqrt|pi|log|ln|sin|cos|tan|[\d)] ?\(")


class Number(NamedTuple):
    value: Fraction  # as written: 25 for `25%`
    rounded: bool  # written with a decimal point
    percent: bool


def undecorate(text: str) -> str:
    """Drop what does not bear on a value: math delimiters, currency signs, spacing, a full stop."""
    text = re.sub(r",\\! ?|\{,\}", ",", text.replace("\N{MINUS SIGN}", "-"))
    text = re.sub(r"(?<!\\)\\[,;: ]|~", " ", text)
    text = DECORATION.sub("", text)
    return " ".join(text.split()).removesuffix(".").strip()


def unstyle(text: str) -> str:
    return " ".join(STYLED.sub(r" \1", text).split())


def read_number(text: str) -> Number | None:
    """The value of `1,200`, `25%`, `\\frac{1}{3}`, `18 dollars`, `x = 2 + 3` and the like; else None."""
    text = DEGREES.sub("", unstyle(text)).strip()
    text = re.sub(r"(?<![\d.,])[1-9]\d{0,2}(?:[, ]\d{3})+(?![\d,/])", lambda n: re.sub("[, ]", "", n[0]), text)
    if re.search(r"[,;<>]|!=|\b(?:or|and)\b|\\(?:ne|le|ge|pm|lor|quad)", text):
        return None
    text = text.rpartition("=")[2].strip()
    text, percent = re.subn(r" ?(?:\\?%|percent)$", "", text)
    text = re.sub("|".join(SCALES), lambda word: f"*{SCALES[word[0]]}", text)
    if (unit := UNIT.search(text)) and not NOT_A_UNIT.search(unit[0]):
        text = text[: unit.start()]
    text = re.sub(r"\\[dt]?frac ?(?:\{(-?\d+)\}|(\d)) ?(?:\{(\d+)\}|(\d))", r" (\1\2/\3\4)", text)
    text = re.sub(r"(?<![\d.])(\d+) +(?:\((\d+/\d+)\)|(\d+/\d+))", r"(\1+\2\3)", text)  # a mixed number
    text = re.sub(r"\\times|\\cdot|\N{MULTIPLICATION SIGN}", "*", text)
    text = re.sub(r"(?<![\d.])0+(?=\d)", "", text).strip()
    if not re.fullmatch(r"(?:[-+*/(). 0-9]|(?<=\d)[eE](?=[-+]?\d{1,3}(?!\d)))+", text):
        return None
    value = evaluate(text)
    return None if value is None else Number(value, "." in text, bool(percent))


def evaluate(expression: str) -> Fraction | None:
    """The exact value of one line of numbers, brackets and + - * /. Nothing is passed to `eval`."""
    try:
        return _evaluate(ast.parse(expression, mode="eval").body, expression)
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError, MemoryError):
        return None


def _evaluate(node: ast.expr, source: str) -> Fraction:
    if isinstance(node, ast.Constant):
        return Fraction(source[node.col_offset : node.end_col_offset])
    if isinstance(node, ast.UnaryOp) and type(node.op) in OPERATORS:
        return OPERATORS[type(node.op)](_evaluate(node.operand, source))
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
        return OPERATORS[type(node.op)](_evaluate(node.left, source), _evaluate(node.right, source))
    raise ValueError("not arithmetic")


def compare_plainly(gold: str, answer: str) -> bool | None:
    """Whether two undecorated answers are equal, or None where that takes algebra."""
    if gold == answer:
        return True
    if "=" not in gold and (expected := read_number(gold)):
        # Alternatives are right only if each is: `1/2, 0.5`.
        offers = [read_number(offer) for offer in answer.split(", ")]
        if all(offers) or not NEEDS_ALGEBRA.search(answer):
            return all(given and _same_number(expected, given) for given in offers)
    words = [unstyle(text).strip("() ").casefold() for text in (gold, answer)]
    if words[0] == words[1] and re.fullmatch(r"[^\W\d_]{2,}[\w '-]*|[a-e]", words[0]):  # a name, a word, a choice
        return True
    if all(re.fullmatch(r"[^\W\d_]{4,}", word) for word in words):  # as products, `east` and `seat` would be equal
        return False
    return None


def _same_number(expected: Number, given: Number) -> bool:
    pairs = [(expected.value, given.value)]
    if expected.percent != given.percent:  # `25%` is both 25 and 0.25
        pairs.append((expected.value / 100**expected.percent, given.value / 100**given.percent))
    rounded = expected.rounded or given.rounded
    return any(a == b or (rounded and round(a, DECIMALS) == round(b, DECIMALS) and close(a, b)) for a, b in pairs)


def close(a: Any, b: Any, tolerance: float = RELATIVE_TOLERANCE) -> bool:
    return bool(abs(a - b) * round(1 / tolerance) <= max(abs(a), abs(b)))
