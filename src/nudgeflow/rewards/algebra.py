"""Compares answers symbolically: math-verify, with a second look at what it accepts too readily.

Only pool workers import this module. It takes seconds to load, and sympy may never finish.
"""

import logging
import re
from dataclasses import replace
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

from nudgeflow.rewards.arithmetic import FUNCTIONS, NOT_A_UNIT, RELATIVE_TOLERANCE, close
from nudgeflow.rewards.base import Grade

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its alarm is off; the pool keeps the time

LATEX = LatexExtractionConfig()
# Its list of units holds single letters, and would read `2ab` or `3 m` as a number.
LATEX_WITHOUT_UNITS = replace(LATEX, normalization_config=replace(LATEX.normalization_config, units=False))
TEXT_UNIT = re.compile(r"(?<=[\w})]) ?\\(?:text|mbox|mathrm)\{ ?[A-Za-z][A-Za-z /]*\}(?:\^\{?\d\}?)?$")
PERCENTAGE = re.compile(r"([\d.]+|\d*\\d?frac\{\d+\}\{\d+\}) ?\\?%")
BASE = re.compile(r"(?<![A-Za-z\\])\d+_\{?(\d+)")
ROOT = re.compile(r"(?:\\?sqrt|√) ?\(((?:[^()]|\((?:[^()]|\([^()]*\))*\))*)\)|(?:(?<!\\)sqrt ?|√)(\w+)")
SYMBOLS = str.maketrans({"π": r"\pi ", "∞": r"\infty ", "±": r"\pm ", "≤": r"\le ", "≥": r"\ge ", "²": "^2", "³": "^3"})


def grade_algebra(gold: str, answer: str) -> Grade:
    bases = BASE.findall(gold), BASE.findall(answer)
    if all(bases) and bases[0] != bases[1]:  # the parser drops the base of `52_8`
        return Grade.of("wrong", answer)
    # `25%` is both 25 and 0.25. It is rewritten here, as the parser fails on it with the ANTLR version that DVC pins.
    for reading in (r"\1", r"\\frac{\1}{100}") if "%" in gold + answer else (r"\1",):
        expected, given = (_parse(PERCENTAGE.sub(reading, text)) for text in (gold, answer))
        if expected is not None and given is not None and _equal(expected, given):
            return Grade.of("correct", answer)
    return Grade.of("wrong", answer)


def _parse(text: str) -> Any:
    if (unit := TEXT_UNIT.search(text)) and not NOT_A_UNIT.search(unit[0]):
        text = text[: unit.start()]
    text = text.translate(SYMBOLS).replace("**", "^").replace(r"\varnothing", r"\emptyset")
    text = re.sub(r"^(-?[\d.]+)[eE]\+?(-?\d+)$", r"\1 \\times 10^{\2}", re.sub(r"\b(?:np|math)\.", "", text))
    while ROOT.search(text):
        text = ROOT.sub(r"\\sqrt{\1\2}", text)
    text = re.sub(r"(?<![A-Za-z\\])log(2|10)\(", r"log_{\1}(", text)
    text = re.sub(rf"(?<![A-Za-z\\])(pi|{FUNCTIONS})(?![A-Za-z])", r"\\\1", text)
    # Only the whole text counts: left to search, math-verify settles for any part that parses.
    found = parse(f"${text}$", [LATEX_WITHOUT_UNITS], "no_fallback", "first_match", parsing_timeout=0)
    return found[0] if found else None


def _equal(gold: Any, answer: Any) -> bool:
    if isinstance(gold, sympy.FiniteSet) and isinstance(answer, sympy.FiniteSet):
        return _same_members(gold.args, answer.args)
    if isinstance(gold, sympy.Eq) and gold.lhs.is_Add and not isinstance(answer, sympy.Eq):
        return False  # `x + y = 5` is not answered by its right side
    if not verify(gold, answer, timeout_seconds=0, allow_set_relation_comp=True):
        return False
    try:
        return gold == answer or _confirmed(gold, answer)
    except (TypeError, ValueError, AttributeError, NotImplementedError):  # not a thing with a numeric value
        return True


def _same_members(golds: tuple[Any, ...], answers: tuple[Any, ...]) -> bool:
    return all(any(_equal(gold, answer) for answer in answers) for gold in golds) and all(
        any(_equal(gold, answer) for gold in golds) for answer in answers
    )


def _confirmed(gold: Any, answer: Any) -> bool:
    """Recheck a match part by part, by relative size: math-verify takes all tiny differences for zero."""
    if isinstance(gold, sympy.Eq) and isinstance(answer, sympy.Eq):
        return _same_equation(gold, answer)
    if isinstance(gold, sympy.Rel) and type(answer) is type(gold) and gold.lhs == answer.lhs:
        return _confirmed(gold.rhs, answer.rhs)
    gold, answer = (side.rhs if isinstance(side, sympy.Eq) else side for side in (gold, answer))
    golds, answers = _parts(gold), _parts(answer)
    if golds and answers:
        return all(_confirmed(*pair) for pair in zip(golds, answers, strict=True))
    if gold.free_symbols != answer.free_symbols or gold.is_infinite:
        return True
    point = _point(gold.free_symbols)
    a, b = (side.doit().evalf(50, subs=point) for side in (gold, answer))
    if a == 0 or b == 0:
        return sympy.simplify(gold - answer) == 0 or a == b
    return close(a, b, RELATIVE_TOLERANCE if gold.has(sympy.Float) or answer.has(sympy.Float) else 1e-40)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, sympy.Interval):
        return [value.start, value.end]
    return list(value) if isinstance(value, sympy.Tuple | sympy.MatrixBase) else []


def _same_equation(gold: Any, answer: Any) -> bool:
    """math-verify solves both, and finds any two equal whose solutions it cannot list."""
    if gold.lhs == answer.lhs:
        return _equal(gold.rhs, answer.rhs)
    ratio = sympy.simplify((gold.lhs - gold.rhs) / (answer.lhs - answer.rhs))
    if not ratio.free_symbols:
        return bool(ratio.is_finite and ratio != 0)
    unknowns = sorted(gold.free_symbols, key=str)
    solutions = sympy.solve(gold, unknowns, dict=True)
    return bool(solutions) and solutions == sympy.solve(answer, unknowns, dict=True)


def _point(symbols: set[Any]) -> dict[Any, Any]:
    return {symbol: sympy.Rational(17 + 6 * index, 13) for index, symbol in enumerate(sorted(symbols, key=str))}


grade_algebra(r"\frac{x}{2} + \sqrt{3}", "2x")  # the parser and `simplify` load lazily: keep that out of the time limit
