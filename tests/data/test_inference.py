"""How a file is read is inferred from its cells and its headers, or the user is asked."""

import csv
import json

import pytest

from nudgeflow.config.data import Source
from nudgeflow.data.doubts import AmbiguousError
from nudgeflow.data.inference import Inference, read_rows
from nudgeflow.data.rows import Dataset
from nudgeflow.errors import InputError

TEAMS = ("billing", "shipping", "repairs", "accounts")
CELLS = {
    "id": lambda n: str(n),
    "reference": lambda n: f"T-{n}",
    "address": lambda n: f"user{n}@example.com",
    "day": lambda n: f"2026-03-0{n % 3 + 1}",
    "text": lambda n: f"My order {n} has a problem with {TEAMS[n % 4]}",
    "note": lambda n: f"Called the customer back about case {n}, who was content",
    "chinese": lambda n: f"我的订单{n}还没有送到请帮忙",
    "heading": lambda n: f"{TEAMS[n % 4]} trouble",
    "team": lambda n: TEAMS[n % 4],
    "number": lambda n: str(n % 4),
    "level": lambda n: ("low", "high", "high")[n % 3],
    "teams": lambda n: ", ".join(TEAMS[each % 4] for each in range(n, n + 1 + n % 3)),
    "path": lambda n: f"{TEAMS[n % 2]}, {('refund', 'parcel', 'invoice', 'courier')[n % 4]}",
    "word": lambda n: "x" * (n % 7 + 1) + "y" * (n // 7),
    "picture": lambda n: f"photos/{n}.jpg",
}


@pytest.fixture
def table(tmp_path):
    """`table(ticket="reference")` has a column `ticket` of such cells."""

    def write(rows=40, file="t.csv", **kinds):
        with (tmp_path / file).open("w", newline="", encoding="utf-8") as lines:
            csv.writer(lines).writerows([kinds, *([CELLS[kind](n) for kind in kinds.values()] for n in range(rows))])
        return tmp_path / file

    return write


def infer(path, **columns):
    return Inference().source([path], Source(columns=columns))


def roles(source):
    return {role: named for role, named in source.columns.items() if role != "unused"}


@pytest.mark.parametrize(
    ("kinds", "expected", "grader"),
    [
        ({"ticket": "reference", "details": "text", "team": "team"}, {"prompt": "details", "answer": "team"}, "choice"),
        ({"email": "address", "zpráva": "text", "tým": "team"}, {"prompt": "zpráva", "answer": "tým"}, "choice"),
        ({"nr": "id", "am": "day", "正文": "chinese", "类别": "team"}, {"prompt": "正文", "answer": "类别"}, "choice"),
        ({"said": "text", "stars": "number"}, {"prompt": "said", "answer": "stars"}, "choice"),
        ({"text": "text", "level": "level", "label": "team"}, {"prompt": "text", "answer": "label"}, "choice"),
        (
            {"text": "text", "label": "number", "label_text": "team"},
            {"prompt": "text", "answer": "label_text"},
            "choice",
        ),
        (
            {"subject": "heading", "text": "text", "label": "team"},
            {"prompt": "text", "title": "subject", "answer": "label"},
            "choice",
        ),
        ({"body": "text", "subject": "team"}, {"prompt": "body", "answer": "subject"}, "choice"),
        ({"text": "text", "tags": "teams"}, {"prompt": "text", "answer": "tags"}, "labels"),
        ({"text": "text", "label": "path"}, {"prompt": "text", "answer": "label"}, "choice"),
        ({"text": "text", "summary": "note"}, {"prompt": "text", "answer": "summary"}, "chrf"),
        ({"question": "text", "reply": "note"}, {"prompt": "question", "answer": "reply"}, "chrf"),
        ({"prompt": "text", "response": "note"}, {"prompt": "prompt", "solution": "response"}, "chrf"),
        ({"question": "text", "answer": "word"}, {"prompt": "question", "answer": "answer"}, "exact"),
    ],
)
def test_the_cells_decide(table, kinds, expected, grader):
    path = table(**kinds)
    if "said" in kinds:  # numbers in the questions would make these sums
        path.write_text("said,stars\n" + "".join(f"It was {'very ' * n}good I think,{n % 4}\n" for n in range(40)))
    source = infer(path)
    assert (roles(source), source.grader) == (expected, grader)
    assert all(row.problem for row in Dataset([path], source).rows())


@pytest.mark.parametrize(
    ("kinds", "flags"),
    [
        ({"description": "text", "priority": "level", "group": "team"}, ["answer=priority", "answer=group"]),
        ({"system": "level", "description": "text", "team": "team"}, ["answer=team", "answer=system"]),
        ({"summary": "note", "description": "text", "component": "team"}, ["answer=summary", "answer=component"]),
        ({"source": "text", "translation": "note"}, ["prompt=source", "prompt=translation"]),
        (
            {"text": "text", "remarks": "note", "label": "team"},
            ["context=remarks", "solution=remarks", "unused=remarks"],
        ),
        ({"prompt": "text", "category": "team"}, ["answer=category", "unused=category"]),
        ({"question": "text", "image": "picture", "answer": "team"}, ["unused=image"]),
    ],
)
def test_each_plausible_reading_has_a_flag_that_works(table, kinds, flags):
    path = table(**kinds)
    with pytest.raises(AmbiguousError) as refusal:
        infer(path)
    assert [line.split()[1] for line in str(refusal.value).splitlines()[1:]] == flags
    role, column = flags[-1].split("=")
    more = {"context": "summary"} if "summary" in kinds else {}
    assert infer(path, **{role: column}, **more).roles[role] == [column]


def test_a_sorted_file_shows_its_labels_only_as_a_whole(jsonl):
    rows = [{"what": f"ticket {n} is about this", "who": TEAMS[n // 300]} for n in range(1200)]
    source = infer(jsonl(rows))
    assert (roles(source), source.grader) == ({"prompt": "what", "answer": "who"}, "choice")


def test_one_more_label_does_not_change_the_grader(jsonl):
    for labels in (1000, 1001):
        rows = [{"text": f"ticket {n}", "kind": f"part of {n % labels:b}"} for n in range(3 * labels)]
        assert infer(jsonl(rows), prompt="text").grader == "choice"


def test_a_key_that_few_rows_have_is_found(jsonl):
    rows = [{"instruction": f"Write poem {n}.", "output": f"Roses are red and {n} are blue."} for n in range(300)]
    rows[250]["input"] = "About tulips"
    assert [row.problem.prompt for row in read_rows(jsonl(rows))][250] == "Write poem 250.\n\nAbout tulips"


def test_a_column_that_decides_a_record_joins_the_prompt_and_an_annotator_does_not(jsonl):
    rows = [
        {"text": f"It is {n} then", "asked": [field], "by": f"ann{'a' * turn}", "record": {field: str(n)}}
        for n in range(8)
        for field in ("people", "time")
        for turn in range(2)
    ]
    assert roles(infer(jsonl(rows))) == {"prompt": "text", "answer": "record", "context": "asked"}


@pytest.mark.parametrize(
    ("golds", "grader", "target"),
    [
        ([["urgent", "billing"], "billing", ["shipping"], "urgent"], "labels", '["billing", "urgent"]'),
        (["Urgent; billing", "billing", "urgent", "shipping|urgent", "shipping"], "labels", '["billing", "urgent"]'),
        ([["up", "up", "left"], ["left", "up"]], "json", '["up", "up", "left"]'),
        ([["3", "1"], ["2", "5"], ["1", "2"]], "json", '["3", "1"]'),
    ],
)
def test_several_labels_are_a_set_and_a_sequence_is_not(jsonl, golds, grader, target):
    rows = [{"text": f"ticket {n}", "output": golds[n % len(golds)]} for n in range(40)]
    problem = next(read_rows(jsonl(rows))).problem
    assert (problem.grader, problem.solution) == (grader, target)


def test_options_that_may_count_from_0_or_1_are_asked_about(jsonl):
    path = jsonl(
        [{"question": f"Which of {n}?", "choices": ["a cat", "a dog", "an ox"], "answer": 1} for n in range(9)]
    )
    with pytest.raises(AmbiguousError, match="--option-naming from-1"):
        infer(path)
    assert next(read_rows(path, Source(option_naming="from-1"))).problem.answer == "A"


def test_only_what_is_written_is_read(table):
    source = infer(table(text="text", label="team"))
    path = table(text="text", label="team", answer="level", system="note", context="note")
    problem = next(Dataset([path], source).rows()).problem
    assert (problem.prompt, problem.answer) == (CELLS["text"](0), "billing")
    assert list(problem.columns) == ["context", "answer", "system"]
    with pytest.raises(InputError, match="no column 'label' for the answer"):
        list(Dataset([table(text="text", answer="team")], source).rows())


@pytest.mark.parametrize(
    ("name", "expected", "grader"),
    [
        ("banking77/train.csv", {"prompt": "text", "answer": "category"}, "choice"),
        ("restaurants8k/train.jsonl", {"prompt": "text", "answer": "record", "context": "asked_for"}, "json"),
        (
            "instruction/alpaca_en_demo.json",
            {"prompt": "instruction", "solution": "output", "context": "input"},
            "chrf",
        ),
        ("mmlu_stem/test.jsonl", {"prompt": "question", "choices": "choices", "answer": "answer"}, None),
    ],
)
def test_published_files_need_no_flag(published, name, expected, grader):
    source = infer(published / name)
    assert (roles(source), source.grader) == (expected, grader)
    assert Source(**json.loads(source.model_dump_json())).is_complete
