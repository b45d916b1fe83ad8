"""The judge that needs no model: it checks each step against the row's worked solution.

The second half of this file reads the numbers and the calculations in a line of prose. Nothing is passed to `eval`.
"""

import itertools
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Self, cast

from nudgeflow.config.parts import ReferenceJudgeSettings
from nudgeflow.explore.context import PhaseContext
from nudgeflow.explore.judges import Case, Verdict
from nudgeflow.explore.steps import states_answer, working_lines
from nudgeflow.problem import Problem
from nudgeflow.rewards.arithmetic import evaluate
from nudgeflow.rewards.base import Grader

log = logging.getLogger(__name__)

_NUMBER = re.compile(r"\d{1,30}(?:\.\d{1,30})?|\.\d{1,30}")
_UNIT = r"(?:[ /][a-z]+){1,3}"
_OPERAND = r"(?= ?\.?[\d(])"
_SPELLINGS = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in [
        (r"(?<=\d),(?=\d{3}\b)|\\?\$|\\[()\[\]]|\*\*|<<[^<>]*>>|\\(?=%)", ""),
        (r"\\d?frac\{([\d.]+)\}\{([\d.]+)\}", r"(\1/\2)"),
        (r"\b(\d+) (?:and )?(\d/\d+)", r"(\1+\2)"),
        (rf"(?:(?<=[\d)%])x|\b(?:x|times|multiplied by)){_OPERAND}|[\u00d7\u00b7]|\\times|\\cdot", "*"),
        (r"\u00f7|\\div|\bdivided by\b", "/"),
        (r"[\u2212\u2013]|\bminus\b", "-"),
        (r"\bplus\b", "+"),
        # Only before a bare result: "one less than 5 is 5 - 1" is no equation.
        (r"(?<=[\d)]) (?:is equal to|equals|is|makes|gives)(?= -?[\d.]++%?+(?! ?[-+*/=(]))", " ="),
        (rf"(?<=[\d)%]){_UNIT}(?= ?(?:=|[-+*/]{_OPERAND}))", ""),  # "3 apples + 2 pears ="
    ]
]
_EXPRESSION = r"[-+*/(). \d%]+"
_PERCENTAGE = re.compile(r"([\d.]+) ?%")
_COUNTS = "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_WORDS: dict[str, list[float]] = {
    **{word: [count] for count, word in enumerate(_COUNTS.split(), 1)},
    **{word: [2, 0.5] for word in ("twice", "double", "doubled", "half", "pair", "both")},
    **{word: [3] for word in ("thrice", "triple", "tripled", "third")},
    **{word: [4, 0.25] for word in ("quarter", "fourth", "quadruple")},
    "dozen": [12],
    "twenty": [20],
    "thirty": [30],
    "percent": [100],
    **{word: [60] for word in ("minute", "minutes", "hour", "hours")},
    **{word: [7] for word in ("week", "weeks")},
    **{word: [100, 0.01] for word in ("cent", "cents", "penny", "pennies")},
}


@dataclass(frozen=True)
class Calculation:
    operands: frozenset[Fraction]
    result: Fraction
    true: bool


class ReferenceJudge:
    def __init__(self, grader: Grader) -> None:
        self.grader = grader

    @classmethod
    def build(cls, settings: ReferenceJudgeSettings, context: PhaseContext) -> Self:
        if not any(each.solution and (each.kind != "dialogue" or not context.grader) for each in context.problems):
            log.warning("No row has a worked solution, so the reference judge will never intervene. Use another judge.")
        return cls(cast(Grader, context.grader))  # in an environment it is not asked, as the transcript tells

    def review(self, cases: Sequence[Case]) -> list[Verdict]:
        ended = [case for case in cases if case.complete and case.problem.solution]
        grades = self.grader.grade([case.problem for case in ended], ["".join(case.steps) for case in ended])
        # An outage says nothing against a response, so it is left as it is.
        solved = {
            case.key for case, grade in zip(ended, grades, strict=True) if grade.verdict == "correct" or grade.excused
        }
        return [self._verdict(case, case.key in solved) for case in cases]

    def _verdict(self, case: Case, solved: bool) -> Verdict:
        if not case.problem.solution or case.problem.kind == "dialogue":
            return Verdict()
        return _review_math(case, solved) if case.problem.kind == "math" else _review_code(case, solved)


def _review_math(case: Case, solved: bool) -> Verdict:
    """Steps are compared by the quantities that they compute, so their wording and order are free."""
    bad = _first_bad_step(case, solved)
    return Verdict() if bad is None else Verdict(bad, _next_worked_line(case.problem, case.steps[:bad]))


def _first_bad_step(case: Case, solved: bool) -> int | None:
    solution, given = case.problem.solution or "", numbers(case.problem.text)
    in_solution = calculations(solution)
    goals = {each.result for each in in_solution} | (numbers(solution) - given) | numbers(case.problem.answer or "")
    useful = _useful_results(case.steps, goals)
    known = implied_numbers(case.problem.text) | given | numbers(solution) | {Fraction(0), Fraction(1)}
    for index, step in enumerate(case.steps):
        done = calculations(step)
        last = index == len(case.steps) - 1
        if not all(each.true or each in in_solution for each in done):  # the solution may round, or change units
            bad = True
        elif solved:
            bad = False
        elif case.complete and (last or states_answer(step)):
            bad = True
        else:
            results = {each.result for each in done}
            invented = not numbers(step) <= known | results | stated_results(step)
            # The last step of an unfinished response may yet turn out to be another route.
            astray = not results <= useful and not last
            bad = invented or astray or any(_misuses(each, in_solution, goals) for each in done if not case.complete)
        if bad and index >= case.first_new:
            return index
        known |= numbers(step)
    return None


def _misuses(done: Calculation, in_solution: Sequence[Calculation], goals: set[Fraction]) -> bool:
    """It combines the very numbers of one of the solution's steps, in another way."""
    return done.result not in goals and any(done.operands == each.operands for each in in_solution)


def _useful_results(steps: Sequence[str], goals: set[Fraction]) -> set[Fraction]:
    """The solution's quantities, and any others that the response goes on to turn into one of them."""
    useful = set(goals)
    for each in reversed(calculations("\n".join(steps))):
        if each.true and each.result in useful:
            useful |= each.operands
    return useful


def _next_worked_line(problem: Problem, kept: Sequence[str]) -> str:
    """The first line whose work is still to do. Once there is none, the policy just tries the answer again."""
    text, given = "\n".join(kept), numbers(problem.text)
    reached = {each.result for each in calculations(text)} | (numbers(text) - given)
    seen = set(given)
    to_do: list[tuple[str, set[Fraction]]] = []
    for line in working_lines(problem.solution or ""):
        results = {each.result for each in calculations(line)} or set(numbers(line) - seen)
        seen |= numbers(line)
        if results and results <= reached:
            # Lines that only led up to this one are no longer needed.
            to_do = [(earlier, made) for earlier, made in to_do if made and not made <= numbers(line)]
        elif line.strip() not in text:
            to_do.append((line, results))
    return to_do[0][0] + "\n" if to_do else ""


def _review_code(case: Case, solved: bool) -> Verdict:
    """Only the tests can tell a valid program, so one is revised once it has failed: where it left the solution."""
    if solved or not case.complete:
        return Verdict()
    lines = [line.rstrip() for line in (case.problem.solution or "").splitlines() if line.strip()]
    last_statement = max((index for index, line in enumerate(lines) if not line.startswith("```")), default=0)
    matched = 0
    for index, step in enumerate(case.steps):
        own = [line.rstrip() for line in step.splitlines() if line.strip()]
        if own != lines[matched : matched + len(own)] and index >= case.first_new:
            return Verdict(index, lines[matched] + "\n" if matched < last_statement else "")
        matched += len(own)
    return Verdict()


@lru_cache(maxsize=4096)  # a problem and its settled steps come back with every review
def _normalise(text: str) -> str:
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return text


@lru_cache(maxsize=4096)
def numbers(text: str) -> frozenset[Fraction]:
    return frozenset(map(Fraction, _NUMBER.findall(_normalise(text))))


def implied_numbers(text: str) -> set[Fraction]:
    """Those that a text spells in words, and the factors that its percentages stand for."""
    found = {Fraction(str(value)) for word in re.findall(r"[a-z]+", text.lower()) for value in _WORDS.get(word, ())}
    for percentage in numbers(" ; ".join(_PERCENTAGE.findall(text))):
        found |= {Fraction(100), percentage / 100, 1 + percentage / 100, 1 - percentage / 100}
    return found


def stated_results(text: str) -> frozenset[Fraction]:
    """The numbers that follow an equals sign, whether or not the sum before it can be read."""
    return numbers(" ; ".join(re.findall(r"= ?-?([\d.]+)", _normalise(text))))


def calculations(text: str) -> list[Calculation]:
    """Each `arithmetic = arithmetic` in the text. Anything with a variable is passed over."""
    found = []
    for line in text.splitlines():
        sides = _normalise(line).split("=")
        for index, (before, after) in enumerate(itertools.pairwise(sides), 2):
            found.append(_calculation(before, after, ends_line=index == len(sides)))
    return [each for each in found if each]


@lru_cache(maxsize=4096)
def _calculation(before: str, after: str, ends_line: bool) -> Calculation | None:
    tail, head = re.match(_EXPRESSION, before[::-1]), re.match(_EXPRESSION, after)
    if not tail or not head or re.match(r"\d[a-zA-Z^]", after[head.end() - 1 :]):
        return None
    left, right = tail[0][::-1].rpartition(". ")[2].strip(), head[0].partition(". ")[0].strip().rstrip(". (")
    if tail.end() < len(before) and left[:1] in "+-*/%":
        return None  # the end of a longer expression
    if ends_line and len(_NUMBER.findall(left)) < 2 <= len(_NUMBER.findall(right)):
        left, right = right, left  # "6 = 2 * 3", but not the start of "2 kg = 2 * 1000 = 2000 g"
    values, claims = _readings(left), _readings(right)
    if not values or not claims or len(_NUMBER.findall(left)) < 2:
        return None
    places = len(right.rstrip(" %").partition(".")[2]) if len(_NUMBER.findall(right)) == 1 else 0
    rounding = Fraction(1, 10 ** min(places, 9)) if places else 0
    true = any(value in claims or abs(value - claims[0]) < rounding for value in values)
    return Calculation(numbers(left), abs(claims[0]), true)


def _readings(expression: str) -> list[Fraction]:
    """People write 40% for 40 as readily as for 0.4."""
    spellings = dict.fromkeys([expression.replace("%", ""), _PERCENTAGE.sub(r"(\1/100)", expression)])
    return [value for spelling in spellings if (value := _evaluate(spelling)) is not None]


def _evaluate(expression: str) -> Fraction | None:
    # The parser would warn of a call, and a plus with nothing before it belongs to a longer sum.
    unreadable = len(expression) > 200 or re.search(r"[\d)] *\(|(?:^|[-+*/(]) *\+", expression)
    return None if unreadable else evaluate(expression)
