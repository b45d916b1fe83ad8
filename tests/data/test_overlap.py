"""Copies of evaluation rows are removed under any template, and rows that are merely alike are not."""

import csv
import json
import random
from collections import Counter

import pytest

from nudgeflow.data.corpus import Corpus
from nudgeflow.data.overlap import EvaluationSet, Prompts
from nudgeflow.data.removals import describe_removals
from nudgeflow.problem import Problem, read_problems
from nudgeflow.tracking.record import numbers_in

SPLITS = ("train", "validation", "holdout")
INSTRUCTION = (
    "You are sitting an exam with 3 parts. Read the task below with care and work through it in at most 10 steps. "
    "Do not guess, and do not use any tool. Put the final answer alone on the last line"
)
SHOTS = "Q: Ann has 4 pens and buys 9 more. How many has she now?\nA: 13\n\nQ: What is 6 times 7?\nA: 42\n\n"


def words(seed, count):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdefghiklmnoprstu", k=6)) for _ in range(count))


def hanzi(seed, count):
    return "".join(map(chr, random.Random(seed).choices(range(0x4E00, 0x5E00), k=count)))


QUESTIONS = {
    "story": lambda n: (f"{words(n, 8)} {n} apples. {words(-n, 6)} {n + 3}. How many are left?", str(2 * n + 3)),
    "sum": lambda n: (f"{n % 20}+{n // 20}+7", str(n % 20 + n // 20 + 7)),
    "short": lambda n: (f"Who founded {words(n, 1)}?", words(-n, 1)),
    "labelled": lambda n: (f"My {words(n, 2)} broke.", ("billing", "repair", "other")[n % 3]),
    "no gold": lambda n: (f"Tell me about {words(n, 2)}.", None),
    "chinese": lambda n: (f"{hanzi(n, 12)}{n}\u4e2a\uff0c{hanzi(-n, 9)}\uff1f", str(n + 1)),
}
WRAPPERS = {
    "bare": lambda text, n: text,
    "instruction": lambda text, n: f"{INSTRUCTION}: {text}",
    "few-shot": lambda text, n: f"{SHOTS}Q: {text}\nA:",
    "inline": lambda text, n: f"Kindly respond to {text} in under 50 words",
    "one of many": lambda text, n: f"{words(n % 8 + 0.5, 30)}.\nProblem {n}. {text}",
    "its own": lambda text, n: f"{words(n + 0.25, 30)}. {text}\n{words(n + 0.75, 5)}",
    "chat": lambda text, n: [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What is 6 times 7?"},
        {"role": "assistant", "content": "42"},
        {"role": "user", "content": f"<task>{text}</task>"},
    ],
    "system": lambda text, n: [{"role": "system", "content": text}, {"role": "user", "content": "Answer it."}],
}


def rows(question, wrapper, numbers):
    made = ((n, *QUESTIONS[question](n)) for n in numbers)
    return [
        {"prompt": WRAPPERS[wrapper](text, n), "n": n} | ({"answer": gold} if gold else {}) for n, text, gold in made
    ]


def kept(output, splits=SPLITS):
    return [problem for split in splits for problem in read_problems(output / f"{split}.jsonl")]


def numbers(output):
    return {int(problem.meta["n"]) for problem in kept(output)}


@pytest.mark.parametrize("question", QUESTIONS)
@pytest.mark.parametrize(
    ("train", "benchmark"),
    [
        ("bare", "few-shot"),
        ("few-shot", "bare"),
        ("instruction", "few-shot"),
        ("instruction", "instruction"),
        ("inline", "chat"),
        ("one of many", "instruction"),
        ("its own", "few-shot"),
        ("instruction", "its own"),
        ("chat", "system"),
    ],
)
def test_exactly_the_copies_go(prepared, question, train, benchmark):
    datasets = {"a": rows(question, train, range(1, 121)), "b": rows(question, benchmark, range(101, 141))}
    assert numbers(prepared(datasets, benchmarks=["b"])[1]) == set(range(1, 101))


@pytest.mark.parametrize("question", QUESTIONS)
def test_a_few_copies_under_an_instruction_go_from_a_plain_dataset(prepared, question):
    train = rows(question, "bare", range(1, 201)) + rows(question, "instruction", [201, 202])
    _, output = prepared({"a": train, "b": rows(question, "few-shot", range(201, 231))}, benchmarks=["b"])
    assert numbers(output) == set(range(1, 201))


@pytest.mark.parametrize("question", QUESTIONS)
def test_an_instruction_does_not_carry_a_holdout_row_into_train(prepared, question):
    _, output = prepared({"a": rows(question, "bare", range(1, 121)) + rows(question, "instruction", range(1, 121))})
    holdout, train = ({problem.meta["n"] for problem in kept(output, [split])} for split in ("holdout", "train"))
    assert holdout
    assert not holdout & train


@pytest.mark.parametrize(("question", "old", "new"), [("story", "apples", "pears"), ("chinese", "\u4e2a", "\u53ea")])
def test_a_changed_word_hides_no_copy_in_two_templates(prepared, question, old, new):
    train = [row | {"prompt": row["prompt"].replace(old, new)} for row in rows(question, "instruction", range(1, 121))]
    _, output = prepared({"a": train, "b": rows(question, "few-shot", range(101, 141))}, benchmarks=["b"])
    assert numbers(output) == set(range(1, 101))


def test_a_benchmark_row_that_is_only_the_instruction_removes_nothing(prepared):
    benchmark = [{"prompt": INSTRUCTION}, {"prompt": "Hello"}]
    _, output = prepared({"a": rows("no gold", "instruction", range(1, 121)), "b": benchmark}, benchmarks=["b"])
    assert len(kept(output)) == 120


def test_a_program_is_found_in_another_layout(prepared):
    def task(n):
        return {"prompt": f"Write a function to {words(n, 2)}.", "n": n}

    train = [task(n) | {"tests": {"fn_name": f"f{n}", "inputs": [[n]], "outputs": [n]}} for n in range(120)]
    benchmark = [task(n) | {"test_list": [f"assert solve({n}, 2) == 5"]} for n in range(100, 140)]
    assert numbers(prepared({"a": train, "b": benchmark}, benchmarks=["b"])[1]) == set(range(100))


def test_a_reworded_program_is_found_by_its_tests(prepared):
    def tasks(seed, numbers):
        common = ["assert callable(solve_the_task)", "assert solve_the_task.__doc__"]
        own = {n: [f"assert solve_the_task({n}, {k}) == {n * k}" for k in (2, 3)] for n in numbers}
        return [{"prompt": words(seed + n, 9), "test_list": own[n] if n % 2 else common, "n": n} for n in numbers]

    _, output = prepared({"a": tasks(0, range(120)), "b": tasks(0.5, range(100, 140))}, benchmarks=["b"])
    assert set(range(120)) - numbers(output) == set(range(101, 120, 2))


@pytest.mark.parametrize("spell", ["{}.0".format, "${}".format, "{} apples".format, lambda gold: "ABCD"[int(gold) % 4]])
def test_a_copy_is_found_whose_gold_is_written_another_way(prepared, spell):
    benchmark = [row | {"answer": spell(row["answer"])} for row in rows("story", "few-shot", range(101, 141))]
    _, output = prepared({"a": rows("story", "bare", range(1, 121)), "b": benchmark}, benchmarks=["b"])
    assert numbers(output) == set(range(1, 101))


def test_similar_text_with_another_gold_stays(prepared):
    def reviews(verdict, gold):
        return [{"prompt": f"{words(n, 30)} so it was {verdict}", "answer": gold, "n": n} for n in range(100)]

    _, output = prepared({"a": reviews("good", "praise"), "b": reviews("bad", "complaint")}, benchmarks=["b"])
    assert len(kept(output)) == 100


def tickets(seed, count, names, gold):
    """Over a quarter are refunds, from three templates. The others are free text."""
    rng = random.Random(seed)
    bodies = (
        "I was charged 2 times within 24 hours for my {}, and I would like you to refund the second payment.",
        "The {} that I ordered came broken and I have sent it back, so please return my money as soon as you can.",
        "Please cancel my order of the {} and pay the whole amount back to the card that I used.",
    )
    found = {}
    while len(found) < count:
        if rng.random() < 0.27:
            body, label = rng.choice(bodies).format(words(rng.randrange(12), 1)), 0
        else:
            body, label = words(rng.random(), 14) + ".", rng.randrange(1, 4)
        name, closing = words(rng.randrange(names) + 0.5, 1), rng.choice(["", " Thanks.", " Best regards."])
        text = f"Hello, this is {name}. {body}{closing}"
        found[text] = {"prompt": text, "desk": f"q{label}"} | gold(label)
    return list(found.values())


@pytest.mark.parametrize("names", [40, 400])
@pytest.mark.parametrize(
    "gold", [lambda label: {"answer": f"label-{label}"}, lambda label: {"answer": label}, lambda label: {}]
)
def test_a_templated_class_keeps_its_share(prepared, names, gold):
    train = tickets(0, 1000, names, gold)
    _, output = prepared({"a": train, "b": tickets(1, 100, names, gold)}, benchmarks=["b"])
    before, after = Counter(row["desk"] for row in train), Counter(problem.meta["desk"] for problem in kept(output))
    assert after["q0"] / after.total() > before["q0"] / before.total() - 0.015


def test_removals_are_reported_by_label_and_slice(prepared):
    labels, regions = ("refund (EU) 100%", "other"), ("north", "south", "east")
    train = [{"prompt": words(n, 5), "answer": labels[n % 2], "region": regions[n % 3], "n": n} for n in range(300)]
    counts, output = prepared({"a": train, "b": train[:120:2]}, benchmarks=["b"])
    table = json.loads((output / "removals.json").read_text())
    assert counts["removals"] == table
    assert [(row["column"], row["value"], row["removed"], row["rows"], row["uneven"]) for row in table] == [
        ("answer", labels[0], 60, 150, True),
        *(("region", region, 20, 100, False) for region in sorted(regions)),
    ]
    assert "far more rows than others: 60 of 150 with answer 'refund (EU) 100%' in a." in describe_removals(table)
    assert not any("refund" in metric for metric in numbers_in(counts))


def test_published_tickets_are_found_under_a_template_and_no_label_is_thinned(prepared, published):
    def read(name):
        with (published / "banking77" / name).open(newline="") as file:
            return [{"prompt": row["text"], "answer": row["category"]} for row in csv.DictReader(file)]

    train, test = read("train.csv")[:2500], read("test.csv")[:800]
    copies = [row | {"prompt": f"{INSTRUCTION}: {row['prompt']}", "copy": 1} for row in test[::20]]
    benchmark = [row | {"prompt": f"Ticket: {row['prompt']}\nIntent:"} for row in test]
    counts, output = prepared({"a": train + copies, "b": benchmark}, benchmarks=["b"])
    assert not [problem.text for problem in kept(output) if "copy" in problem.meta]
    assert [row["column"] for row in counts["removals"] if row["uneven"]] == ["copy"]


@pytest.mark.parametrize("gold", ["x=3", "3 m", "3cm", "\\text{3}", "three", "The answer is 3"])
def test_a_copy_is_found_though_other_rows_have_the_benchmarks_spelling_of_its_gold(gold):
    question = "A rope of 12 metres is cut into 4 equal pieces. How long is each of those pieces?"

    def dataset(name, first, answer):
        rows = [(first, answer), *((words(f"{name}{n}", 14), str(n)) for n in range(50))]
        return [Problem(f"{name}{n}", prompt, answer=answer, dataset=name) for n, (prompt, answer) in enumerate(rows)]

    benchmark, train = dataset("benchmark", question, "3"), dataset("train", f"Solve step by step. {question}", gold)
    corpora = {"benchmark": Corpus(benchmark.copy), "train": Corpus(train.copy)}
    assert list(EvaluationSet(benchmark, 0.75, corpora).matches(Prompts(train, corpora))) == [0]
