"""The judge that needs no model: it checks steps against the row's worked solution."""

from collections.abc import Sequence
from fractions import Fraction

from nudgeflow.explore.judges.arithmetic import Calculation, calculations, implied_numbers, numbers, stated_results
from nudgeflow.explore.judges.base import Case, Verdict
from nudgeflow.explore.steps import states_answer, working_lines
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grader


class ReferenceJudge:
    def __init__(self, grader: Grader) -> None:
        self.grader = grader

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
