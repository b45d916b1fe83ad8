import base64
import json
import os
import pickle
import zlib

import pytest

from nudgeflow.config.data import Source
from nudgeflow.data.inference import read_rows
from nudgeflow.data.ingest import ingest_files
from nudgeflow.errors import InputError

USER = {"role": "user", "content": "Q?"}
STARTER = "class Solution:\n    def add(self, a, b):\n        "


def reply(text):
    return {"role": "assistant", "content": text}


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


@pytest.fixture
def read(jsonl):
    return lambda record, **options: next(read_rows(jsonl([record]), Source(**options)))


@pytest.mark.parametrize(
    ("record", "layout", "answer", "solution"),
    [
        (
            {"question": "Q?", "answer": "2*500=<<2*500=1000>>1000\n#### 1,000"},
            "gsm8k",
            "1000",
            "2*500=1000\n#### 1,000",
        ),
        ({"question": "Q?", "ground_truth": "Add.\nA: 18"}, "gsm8k", "18", "Add.\n#### 18"),
        ({"question": "Q?", "answer": "#### 3"}, "gsm8k", "3", None),
        ({"problem": "Q?", "solution": r"\boxed{1} or \boxed{\{a^{2}\}}"}, "math", r"\{a^{2}\}", ...),
        ({"problem": "Q?", "solution": r"So $\boxed 2$."}, "math", "2", r"So $\boxed 2$."),
        (
            {"problem": "Q?", "solution": "\\fbox{2}\n[asy]"},
            "math",
            "2",
            "\\fbox{2}\n[asy]\nThe final answer is $\\boxed{2}$.",
        ),
        ({"problem": "Q?", "answer": "025"}, "problem-answer", "025", None),
        ({"prompt": [USER], "solution": r"\frac{1}{2}"}, "math", r"\frac{1}{2}", None),
        ({"prompt": str([USER]), "answer": 4}, "problem-answer", "4", None),
        ({"messages": [USER, reply("So\n#### 4")]}, "math", "4", "So\n#### 4"),
        ({"prompt": [USER], "reward_model": {"ground_truth": "-3"}, "extra_info": {"answer": "x"}}, "verl", "-3", None),
        ({"messages": [USER, reply("Hello")]}, "chat", None, "Hello"),
        ({"prompt": "Q?", "completion": "Go away", "label": False}, "chat", None, None),
        ({"prompt": "Q?"}, "chat", None, None),
        ({"problem": "Q?", "solution": "Turn it off and on again."}, "alpaca", None, ...),
    ],
)
def test_golds_and_solutions(read, record, layout, answer, solution):
    row = read(record)
    assert (row.layout, row.problem.prompt, row.problem.answer) == (layout, "Q?", answer)
    assert row.problem.solution == (record["solution"] if solution is ... else solution)


@pytest.mark.parametrize(
    "record",
    [
        {"chosen": "\n\nHuman: Q?\n\nAssistant: Yes", "rejected": "\n\nHuman: Q?\n\nAssistant: No"},
        {"prompt": "Q?", "chosen": "Yes", "rejected": "No"},
        {"prompt": [USER], "chosen": [reply("Yes")], "rejected": [reply("No")]},
        {"chosen": [USER, reply("Yes")], "rejected": [USER, reply("No")]},
    ],
)
def test_preference_pairs(read, record):
    problem = read(record).problem
    assert (problem.kind, problem.prompt, problem.solution, problem.rejected) == ("dialogue", "Q?", "Yes", "No")


CASE = {"input": "[1]\n2", "output": "3", "testtype": "functional"}


@pytest.mark.parametrize(
    "record",
    [
        {"problem": "Q?", "tests": json.dumps([CASE]), "starter_code": STARTER},
        {"problem": "Q?", "tests": [CASE], "metadata": {"func_name": "add"}},
        {"problem": "Q?", "tests": [{"type": "function_call", "fn_name": "add", "input": [[1], 2], "output": [3]}]},
        {"question": "Q?", "input_output": json.dumps({"fn_name": "add", "inputs": [[[1], 2]], "outputs": [[3]]})},
        {"question": "Q?", "input_output": {"fn_name": "add", "inputs": [[[1], 2]], "outputs": [3]}},
        {
            "question_content": "Q?",
            "public_test_cases": "[]",
            "private_test_cases": packed(json.dumps([CASE])),
            "metadata": '{"func_name": "add"}',
        },
        {
            "prompt": [{"role": "user", "content": f"Q?\n{STARTER}"}],
            "reward_model": {"ground_truth": json.dumps({"tests": json.dumps([CASE])})},
        },
    ],
)
def test_every_shape_of_call_test_comes_out_the_same(read, record):
    problem = read(record).problem
    problem.tests.pop("starter", None)
    assert problem.tests == {"style": "call", "function": "add", "inputs": ["[[1], 2]"], "outputs": ["3"]}
    assert "add" in problem.text


def test_stdin_tests_may_be_lists_of_lines(read):
    problem = read({"question": "Q?", "input_output": {"inputs": [["1", "2"]], "outputs": ["3\r\n"]}}).problem
    assert problem.tests == {"style": "stdin", "inputs": ["1\n2"], "outputs": ["3\n"]}
    assert "standard input" in problem.prompt


def test_mbpp_names_its_function_and_keeps_other_tests_hidden(read):
    asserts = ["assert f(1) == 1", "assert f(7) == 7"]
    problem = read(
        {"text": "Q?", "code": "def f(x):\r\n\treturn x", "test_list": asserts, "test_imports": ["import os"]}
    ).problem
    assert problem.tests == {"style": "assert", "asserts": asserts, "setup": "import os"}
    assert asserts[0] in problem.prompt
    assert asserts[1] not in problem.prompt
    assert problem.solution == "```python\ndef f(x):\n\treturn x\n```"


def test_a_humaneval_body_is_joined_to_its_prompt(read):
    check = "def check(candidate):\n    assert candidate() == 1"
    problem = read(
        {"prompt": "def f():\n", "entry_point": "f", "canonical_solution": "    return 1\n", "test": check}
    ).problem
    assert problem.solution == "```python\ndef f():\n    return 1\n```"
    assert problem.tests["asserts"] == [f"{check}\n\ncheck(f)"]


def test_a_pickle_is_never_loaded(read, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    row = read({"question_content": "Q?", "public_test_cases": "[]", "private_test_cases": packed(MakesFolder())})
    assert row.fault.reason == "invalid tests"
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"question": " ", "answer": "1"}, "no prompt"),
        ({"question": "Q?", "answer": None}, "no answer"),
        ({"problem": "Q?", "solution": r"So it is \boxed{}."}, "no answer"),
        ({"question": "Q?", "input_output": ""}, "no tests"),
        ({"question": "Q?", "tests": {"inputs": ["1"], "outputs": []}}, "invalid tests"),
        ({"question": "Q?", "tests": "def check(f):\n    assert f()"}, "invalid tests"),
        ({"prompt": "Q?", "chosen": "Yes", "rejected": "Yes"}, "equal replies"),
    ],
)
def test_unusable_rows(read, record, reason):
    assert read(record).fault.reason == reason


def test_a_row_that_lacks_its_gold_is_not_taken_for_dialogue(jsonl):
    worked = {"prompt": "Q?", "answer": "So\n#### 1"}
    rows = read_rows(jsonl([worked, worked, {"prompt": "Q?", "response": ""}, worked | {"answer": "I lost count."}]))
    assert [(row.fault.reason, row.record.get("response")) for row in rows if row.fault] == [
        ("no answer", None),
        ("no answer", None),
    ]


def test_a_worked_solution_without_an_answer_is_reported_among_those_that_have_one(jsonl):
    solutions = (r"So it is \boxed{1}.", r"So it is \boxed{2}.", "This is left to the reader.")
    rows = read_rows(jsonl([{"problem": "Q?", "solution": solution} for solution in solutions]))
    assert [row.fault and row.fault.reason for row in rows] == [None, None, "no answer"]


def test_a_column_mapping_wins_over_detection(read):
    record = {"Task Text": "Q?", "question": "17", "result": {"value": 4}, "level": 2}
    problem = read(record, columns={"prompt": "task text", "answer": "result.value"}).problem
    assert (problem.prompt, problem.answer, problem.meta) == ("Q?", "4", {"question": "17", "level": "2"})
    with pytest.raises(InputError, match=r"'gold'.*task_text"):
        read(record, columns={"answer": "gold"})


@pytest.mark.parametrize(
    ("name", "layout", "rows", "kept"),
    [
        ("gsm8k/train.jsonl", "gsm8k", 7473, 7473),
        ("gsm8k/example_model_solutions.jsonl", "gsm8k", 1319, 1319),
        ("mawps/train.jsonl", "gsm8k", 1296, 1206),
        ("svamp", "problem-answer", 1000, 1000),
        ("math500", "problem-answer", 500, 500),
        ("aime24", "problem-answer", 30, 30),
        ("aime25", "problem-answer", 30, 30),
        ("amc23", "problem-answer", 40, 40),
        ("verl_math/math500.parquet", "verl", 500, 500),
        ("mbpp/mbpp.jsonl", "mbpp", 974, 973),
        ("mbpp/sanitized-mbpp.json", "mbpp", 427, 427),
        ("humaneval", "humaneval", 164, 164),
        ("deepcoder/codeforces.json", "deepcoder", 408, 408),
        ("deepcoder/leetcode.json", "deepcoder", 200, 185),
        ("deepcoder/livecodebench.json", "deepcoder", 279, 279),
        ("verl_code", "verl", 879, 879),
        ("apps", "apps", 5, 5),
        ("hh_rlhf", "hh-rlhf", 2312, 2303),
    ],
)
def test_published_datasets_read_unaided(published, tmp_path, name, layout, rows, kept):
    counts = ingest_files("any", [published / name], Source(), tmp_path)
    assert (counts["layout"], counts["rows"], counts["kept"]) == (layout, rows, kept)
