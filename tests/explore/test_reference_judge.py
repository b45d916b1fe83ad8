import dataclasses
import itertools
import json
import re
from types import SimpleNamespace

import pytest

from nudgeflow.data.inference import read_rows
from nudgeflow.explore.judges import Case, Verdict
from nudgeflow.explore.judges.reference import ReferenceJudge, calculations
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade

FIRST, SECOND = "She has 16 - 3 - 4 = 9 eggs left.\n", "She makes 9 * 2 = $18.\n"
EGGS = Problem(
    "eggs",
    "Of 16 eggs she eats three and bakes four. She sells the rest at $2. What does she make?",
    answer="18",
    solution=f"{FIRST}{SECOND}#### 18",
)


def case(problem, response, complete=True, first_new=0):
    return Case(problem, tuple(response.splitlines(keepends=True)), first_new, complete)


@pytest.fixture
def judge(grader):
    return ReferenceJudge(grader)


@pytest.mark.parametrize(
    "response",
    [
        "16 minus 3 minus 4 is 9.\n9 eggs times $2 = 18 dollars\n#### 18",
        "She uses 3 + 4 = 7.\nThat leaves 16 - 7 = 9.\n$9 \\times 2 = 18$\nThe answer is 18.",
        "16 x 2 = 32\n(3 + 4) * 2 = 14\n32 - 14 = 18\n#### 18",
        "Let me think.\n9 eggs * $2/egg = $18\n#### 18",
    ],
)
def test_other_wordings_and_routes_are_kept(judge, response):
    working = response.rpartition("\n")[0] + "\n"
    assert judge.review([case(EGGS, response), case(EGGS, working, complete=False)]) == [Verdict()] * 2


@pytest.mark.parametrize(
    ("response", "complete", "verdict"),
    [
        ("16 - 3 - 4 = 8\n8 * 2 = 17\n#### 17", True, Verdict(0, FIRST)),
        ("16 - 3 - 4 = 9\n9 * 2 = 19\n", False, Verdict(1, SECOND)),
        ("16 - 3 - 4 = 9\n9 + 2 = 11\n#### 11", True, Verdict(1, SECOND)),
        ("16 + 3 = 19\n19 * 2 = 38\n", False, Verdict(0, FIRST)),
        ("She has 50 hens.\n", False, Verdict(0, FIRST)),
        ("3 + 4 = 8\n#### 18", True, Verdict(0, FIRST)),
        ("16 - 3 - 4 = 9\n9 * 2 = 18\n#### 81", True, Verdict(2, "")),
        ("3 + 4 = 7\n", False, Verdict()),
        ("16 - 3 - 4 = 9\n9 + 2 = 11\n", False, Verdict(1, SECOND)),
    ],
    ids=[
        *("slip", "late slip", "operation", "dead end", "invention", "lucky", "answer only", "too early to tell"),
        "operation, unfinished",
    ],
)
def test_the_cut_is_at_the_first_bad_step(judge, response, complete, verdict):
    assert judge.review([case(EGGS, response, complete)]) == [verdict]


def test_settled_steps_and_rows_without_a_solution_are_left_alone(judge):
    unworked = dataclasses.replace(EGGS, solution=None)
    assert judge.review([case(EGGS, "1 + 1 = 3\nSo.\n", False, 1), case(unworked, "1 + 1 = 3")]) == [Verdict()] * 2


@pytest.mark.parametrize(
    ("text", "truths"),
    [
        ("One less than 5 is 5-1=4.", [True]),
        ("100 - 5 = 95% come, and 220 * 40% = 88", [True, True]),
        ("2 kg = 2 * 1000 = 2,000 g", [True]),
        ("He rode 4*5 = 20 times.", [True]),
        ("1 1/2 + 1 = 2.5", [True]),
        ("10 / 3 = 3.33 and 2000 / 75 = 26.666666666666668", [True, True]),
        ("10 / 3 = 3.5", [False]),
        ("7 = 2 * 3", [False]),
        ("2x + 3 = 7, 1 / 0 = 4, 2(3) + 1 = 7", []),
        ("(" * 500 + "1+1" + ")" * 500 + "=2", []),
    ],
)
def test_reading_arithmetic(text, truths):
    assert [each.true for each in calculations(text)] == truths


def test_a_program_is_revised_once_it_has_failed_and_never_given_its_last_line():
    class Failing:
        def grade(self, problems, responses):
            return [Grade.of("correct" if "abs" in response else "wrong") for response in responses]

    problem = Problem("f", "Write f.", kind="code", solution="def f(x):\n    y = -x\n    return max(x, y)")
    responses = ["def f(x):\n    return x", "def f(x):\n    y = -x\n    return y", "def f(x):\n    return abs(x)"]
    cases = [*(case(problem, each) for each in responses), case(problem, "def g():\n", complete=False)]
    assert ReferenceJudge(Failing()).review(cases) == [Verdict(1, "    y = -x\n"), Verdict(2), Verdict(), Verdict()]


@pytest.mark.parametrize(
    ("grade", "revised"), [(Grade.of("timeout"), True), (Grade.of("error"), True), (Grade.excuse("error", ""), False)]
)
def test_a_response_that_broke_its_grader_is_revised_unless_that_was_an_outage(grade, revised):
    grader = SimpleNamespace(grade=lambda problems, responses: [grade])
    problem = Problem("f", "Write f.", kind="code", solution="def f(x):\n    return x")
    [verdict] = ReferenceJudge(grader).review([case(problem, "def f(x):\n    while x: pass")])
    assert verdict.bad_step == (1 if revised else None)


@pytest.mark.parametrize(("name", "rows"), [("mawps/train.jsonl", 1296), ("gsm8k/train.jsonl", 400)])
def test_a_rows_own_solution_is_kept_at_every_length_and_its_answer_is_never_supplied(published, judge, name, rows):
    for row in itertools.islice(read_rows(published / name), rows):
        whole = case(row.problem, row.problem.solution)
        starts = ["".join(whole.steps[:length]) for length in range(len(whole.steps))]
        own = [whole, *(case(row.problem, start, complete=False) for start in starts[1:])]
        assert set(judge.review(own)) == {Verdict()}, row.problem.solution
        for verdict in judge.review([case(row.problem, start + "#### 987654321") for start in starts]):
            assert verdict.bad_step is not None
            assert verdict.correction in ("", *whole.steps[:-1]) and "####" not in verdict.correction


def test_published_model_solutions_are_told_apart_before_their_final_line(judge, published):
    cuts = {True: [], False: []}
    with (published / "gsm8k/example_model_solutions.jsonl").open(encoding="utf-8") as lines:
        for row in map(json.loads, itertools.islice(lines, 1000, 1200)):
            solution = re.sub("<<.*?>>", "", row["ground_truth"])
            problem = Problem("id", row["question"], answer=solution.rpartition("A: ")[2], solution=solution)
            for sample in (each for each in row.values() if isinstance(each, dict)):
                [verdict] = judge.review([case(problem, sample["solution"].rpartition("A: ")[0], complete=False)])
                cuts[sample["is_correct"]].append(verdict.bad_step is not None)
    print({correct: (sum(each), len(each)) for correct, each in cuts.items()})
    assert sum(cuts[True]) < 0.06 * len(cuts[True])
    assert sum(cuts[False]) > 0.6 * len(cuts[False])
