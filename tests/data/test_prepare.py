import json

import pytest
from pydantic import ValidationError

from nudgeflow.config.data import DataSettings
from nudgeflow.data.corpus import Corpus
from nudgeflow.data.identity import problem_id
from nudgeflow.data.inference import read_rows
from nudgeflow.data.overlap import EvaluationSet, Prompts
from nudgeflow.errors import InputError
from nudgeflow.problem import Problem, read_problems

SPLITS = ("train", "validation", "holdout")
STORY = (
    "Marta bakes 12 loaves every morning before the shop opens, and sells 5 of them to the school across the road. "
    "The rest go on the shelf by the window. How many loaves are on the shelf?"
)
INSTRUCTION = (
    "Solve problem 1 step by step, show all of your working, and put the final answer alone on the last line. "
)


def sums(numbers, solved=True):
    return [{"question": f"{n}+1", "answer": f"Add.\n#### {n + 1}" if solved else str(n + 1)} for n in numbers]


def prompts(output, *names):
    return [problem.text for name in names for problem in read_problems(output / f"{name}.jsonl")]


def occurs(prompt, answer, among):
    evaluated = [Problem(problem_id(text), text, answer=gold) for text, gold in among]
    rows = [Problem(problem_id(prompt), prompt, answer=answer)]
    evaluation = EvaluationSet(evaluated, 0.75, {"": Corpus(evaluated.copy)})
    return bool(evaluation.matches(Prompts(rows, {"": Corpus(rows.copy)})))


def test_case_spacing_and_punctuation_do_not_make_another_problem():
    assert problem_id("Mrs. Hilt's well-known  café: 3 + 4?") == problem_id(
        "mrs hilt \u2019s well known cafe\u0301 3+4"
    )


def test_symbols_that_change_a_sum_do():
    different = [
        "3+4",
        "3-4",
        "3*4",
        "3/4",
        "3.4",
        "3:4",
        "34",
        "3 4",
        "-3+4",
        "3!+4",
        ".3+4",
        "x-y",
        "xy",
        "f'(x)",
        "f(x)",
    ]
    assert len(set(map(problem_id, different))) == len(different)


@pytest.mark.parametrize(
    ("prompt", "answer", "expected"),
    [
        (STORY.replace("Marta", "Jon"), "7", True),
        (INSTRUCTION * 3 + STORY, "7.0", True),
        (STORY.replace("rest", "others"), None, True),
        ([{"role": "system", "content": "Be brief."}, {"role": "user", "content": STORY}], "7", True),
        (STORY.replace("12", "13").replace("5", "6"), "7", False),
        (STORY.replace("are on the shelf", "were baked"), "12", False),
    ],
)
def test_near_duplicates(prompt, answer, expected):
    assert occurs(prompt, answer, [(STORY, "7")]) is expected


def test_a_shared_template_is_not_overlap():
    template = INSTRUCTION * 2 + "Name the capital of {}."
    among = [(template.format(country), None) for country in ("France", "Peru", "Chad", "Laos", "Fiji", "Cuba") * 2]
    assert not occurs(template.format("Kenya"), None, among)
    assert not occurs(INSTRUCTION + "3+4+2", "9", [(INSTRUCTION + "4+3+2", "9")])


def test_new_rows_and_row_order_never_move_an_old_row(prepared):
    (counts, old), (_, new) = prepared({"a": sums(range(300))}), prepared({"b": sums(reversed(range(600)))})
    assert sum(counts[split] for split in SPLITS) == 300
    for split in SPLITS:
        assert set() < set(prompts(old, split)) < set(prompts(new, split))


def test_a_benchmark_stays_whole_and_out_of_every_split(prepared):
    test = sums([*range(100), 0])
    counts, output = prepared(
        {"a": sums(range(400)), "b": sums(range(50, 450)), "test": test}, sft="b", benchmarks=["test"]
    )
    assert prompts(output, "benchmarks/test") == [row["question"] for row in test]
    assert not set(prompts(output, *SPLITS, "sft")) & set(prompts(output, "benchmarks/test"))
    assert not set(prompts(output, "sft")) & set(prompts(output, "validation", "holdout"))
    assert counts["overlap"]["test"] == 150


def test_every_dropped_row_is_counted_and_written_with_its_line(prepared):
    faulty = [
        {"question": "0 + 1.", "answer": "01"},
        {"question": "1+1", "answer": "3"},
        {"question": "word " * 50, "answer": "1"},
        {"question": "2+2"},
    ]
    counts, output = prepared({"a": sums(range(200)) + faulty}, max_prompt_tokens=20)
    rejects = map(json.loads, (output / "rejects.jsonl").read_text().splitlines())
    assert {int(reject["place"].split()[-1]): reject["reason"] for reject in rejects} == {
        2: "conflicting answers",
        201: "duplicate",
        202: "conflicting answers",
        203: "prompt too long",
        204: "no answer",
    }
    assert sum(counts["dropped"]["a"].values()) == 5
    assert len(prompts(output, *SPLITS)) == 199


def test_too_many_long_prompts_stop_the_run(prepared):
    rows = sums(range(100)) + [{"question": "word " * (50 + n), "answer": "1"} for n in range(20)]
    with pytest.raises(InputError, match=r"20 of 120.*line 1\d\d.*max_prompt_tokens"):
        prepared({"a": rows}, max_prompt_tokens=20)


def test_a_mix_keeps_each_prompt_once_and_sft_only_solved_rows(prepared):
    _, output = prepared({"a": sums(range(200)), "b": sums(range(100, 300), solved=False)}, train=["a", "b"])
    assert len(prompts(output, *SPLITS)) == 300
    assert {problem.dataset for problem in read_problems(output / "train.jsonl")} == {"a", "b"}
    assert {problem.dataset for problem in read_problems(output / "sft.jsonl")} == {"a"}


def test_a_prompt_keeps_all_its_preference_pairs_in_one_split(prepared):
    rows = [{"prompt": f"Topic {n}", "chosen": chosen, "rejected": "No"} for n in range(100) for chosen in "ABA"]
    _, output = prepared({"a": rows})
    assert len(prompts(output, *SPLITS)) == 200
    assert sum(len(set(prompts(output, split))) for split in SPLITS) == 100


def test_too_few_rows_for_a_split(prepared):
    with pytest.raises(InputError, match="No row is left for"):
        prepared({"a": sums(range(2))})


def test_the_published_mawps_overlap_is_removed(prepared, published):
    counts, output = prepared(
        {"a": published / "mawps/train.jsonl", "b": published / "mawps/test.jsonl"}, benchmarks=["b"]
    )
    train = {row.problem.id for row in read_rows(published / "mawps/train.jsonl")}
    leaked = [problem.id for problem in read_problems(output / "benchmarks/b.jsonl") if problem.id in train]
    assert (len(leaked), counts["benchmarks"]["b"]) == (53, 319)
    assert not set(leaked) & set(map(problem_id, prompts(output, *SPLITS)))
    assert len(prompts(output, *SPLITS)) > 1100


def test_weights_default_to_one_once_any_is_given():
    assert DataSettings(train=["a", "b"]).weights is None
    assert DataSettings(train=["a", {"name": "b", "weight": 3}]).weights == {"a": 1, "b": 3}


@pytest.mark.parametrize(
    "options",
    [
        {"train": []},
        {"train": "../a"},
        {"train": "a", "benchmarks": ["a"]},
        {"holdout_share": 0.96},
        {"sources": {"a": {"hub": "openai/gsm8k"}}},
        {"sources": {"a": {"encoding": "klingon"}}},
    ],
)
def test_unsound_settings_are_refused(options):
    with pytest.raises(ValidationError):
        DataSettings(**options)
