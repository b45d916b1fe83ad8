"""Which row stands for a prompt that has several."""

import json

import pytest

from nudgeflow.config.data import Source
from nudgeflow.data.duplicates import CONFLICT, DUPLICATE, REPLACED
from nudgeflow.data.ingest import ingest_files, read_entries
from nudgeflow.data.readers.folders import write_order
from nudgeflow.data.validation import validate
from nudgeflow.problem import read_problems

WORKED = "Add them.\n#### 2"


@pytest.fixture
def settled(jsonl, tmp_path):
    """The entries of files that are given oldest first, and whose names sort the other way."""

    def read(*files, benchmark=False):
        paths = [jsonl(rows, str(9 - number)) for number, rows in enumerate(files)]
        ingest_files("d", paths, Source(), tmp_path / "out", benchmark)
        return list(read_entries(tmp_path / "out", "d"))

    return read


def labelled(labels):
    return [{"text": "My card is lost", "label": label} for label in labels]


def kept(entries):
    return [entry.problem for entry in entries if not entry.reason]


@pytest.mark.parametrize(
    ("files", "reasons"),
    [
        (["a", "b"], [REPLACED, None]),
        (["aaa", "b"], [REPLACED, REPLACED, REPLACED, None]),
        (["a", "a"], [None, DUPLICATE]),
        (["a", "b", "a"], [None, REPLACED, DUPLICATE]),
        (["b" + "a" * 50], [CONFLICT, None, *[DUPLICATE] * 49]),
        (["aabbc"], [CONFLICT] * 5),
        (["ab", "b"], [REPLACED, None, DUPLICATE]),
        (["a", "bc"], [REPLACED, CONFLICT, CONFLICT]),
        (["a", "abb"], [REPLACED, CONFLICT, None, DUPLICATE]),
    ],
)
def test_the_latest_file_decides_by_its_majority(settled, files, reasons):
    assert [entry.reason for entry in settled(*map(labelled, files))] == reasons


@pytest.mark.parametrize(
    ("later", "expected"), [("2", WORKED), ("3", None), ("Count on.\n#### 2", "Count on.\n#### 2")]
)
def test_a_worked_solution_stays_until_it_is_wrong_or_rewritten(settled, later, expected):
    [row] = kept(settled([{"question": "1+1", "answer": WORKED}], [{"question": "1+1", "answer": later}]))
    assert row.solution == expected


def test_a_bare_label_does_not_displace_its_reasoning(settled):
    [row] = labelled(["cards"])
    reasoned = {
        "prompt": row["text"],
        "label": "cards",
        "completion": "It is about a card, so: cards",
        "answer": "cards",
    }
    assert [each.solution for each in kept(settled([reasoned], [row]))] == [reasoned["completion"]]


def test_a_later_row_without_a_gold_replaces_none(settled):
    assert [row.answer for row in kept(settled(labelled("a"), labelled([None])))] == ["a"]


def test_later_tests_replies_and_preferences_replace_earlier_ones(settled):
    def rows(value, chosen, rejected):
        return [
            {"prompt": "Write f.", "test_list": ["assert f(0) == 0", f"assert f(1) == {value}"]},
            {"prompt": "Greet me.", "chosen": chosen, "rejected": rejected},
        ]

    entries = settled(rows(1, "Go away", "Hello"), rows(2, "Hello", "Go away"))
    assert [entry.reason for entry in entries] == [REPLACED, REPLACED, None, None]
    replies = ([{"prompt": "Greet me.", "completion": reply}] for reply in ("Go away now.", "Hello to you."))
    assert [row.solution for row in kept(settled(*replies))] == ["Hello to you."]


def test_a_benchmark_is_corrected_too(settled):
    assert [row.answer for row in kept(settled(labelled("aa"), labelled("bb"), benchmark=True))] == ["b", "b"]


def test_replaced_rows_are_no_faults(ingested, prepared, tmp_path):
    folder = tmp_path / "d"
    folder.mkdir()
    for name, label in (("old", "a"), ("new", "b")):
        rows = [{"text": f"{n} {'word ' * (30 if n == 0 else 1)}", "label": label} for n in range(200)]
        (folder / name).with_suffix(".jsonl").write_text("\n".join(map(json.dumps, rows)))
    write_order(folder, [["old.jsonl"], ["new.jsonl"]])
    own = {"type": "expect_column_values_to_be_in_set", "kwargs": {"column": "answer", "value_set": ["b"]}}
    result = validate(*ingested({"d": folder}, solutions_checked=0, expectations=[own]), tmp_path / "out", None, None)
    assert (result["failures"], result["warnings"]) == ([], [])
    counts, output = prepared({"d": folder}, max_prompt_tokens=20)
    assert counts["dropped"]["d"] == {REPLACED: 200, "prompt too long": 1}
    assert [removal["removed"] for removal in counts["removals"]] == [1]
    assert {row.answer for row in read_problems(output / "train.jsonl")} == {"b"}
