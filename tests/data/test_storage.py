"""Stored rows hold their labels once, and large sets are compressed."""

import json
from dataclasses import asdict

import pytest

from nudgeflow.data.ingest import ProblemWriter, read_entries
from nudgeflow.pipeline.store import Manifest
from nudgeflow.problem import Problem, as_rows, from_rows, read_problems
from nudgeflow.system import lines
from nudgeflow.system.files import digest_files, write_json_lines

LABELS = [f"class_{number:03}" for number in range(200)]
TICKETS = [{"text": f"thing {row} broke", "label": LABELS[row % 200]} for row in range(1000)]
SPLITS = ("train", "sft", "validation", "holdout")


@pytest.fixture
def compressing(monkeypatch):
    monkeypatch.setattr(lines, "MAX_PLAIN_BYTES", 10_000)


def test_each_set_lists_the_labels_once_and_every_row_has_them(prepared):
    counts, output = prepared({"a": TICKETS})
    for split in SPLITS:
        assert (output / f"{split}.jsonl").read_text().count(json.dumps(LABELS[:2], separators=",:")[:-1]) == 1
        first, *others = read_problems(output / f"{split}.jsonl")
        assert first.choices == LABELS and len(others) == counts[split] - 1
        assert all(row.choices is first.choices for row in others)


def test_a_row_has_its_labels_though_the_first_is_not_wanted(ingested):
    _, folder = ingested({"a": TICKETS})
    *_, last = read_entries(folder, "a")
    [entry] = read_entries(folder, "a", last.problem.id.__eq__)
    assert (entry.problem.choices, entry.place) == (LABELS, "a.jsonl, line 1000")


def test_rows_of_several_datasets_and_kinds_keep_their_own_choices():
    own = [("a", ["x", "y"]), ("b", ["p"]), ("a", []), ("a", ["x", "y"]), ("b", ["q"]), ("b", ["q"]), ("b", ["p"])]
    problems = [Problem("1", "?", dataset=dataset, choices=choices) for dataset, choices in own]
    problems.insert(1, Problem("2", "?", dataset="a", choices=["x", "y"], lettered=True))
    rows = json.loads(json.dumps(list(as_rows(problems))))
    assert [number for number, row in enumerate(rows) if row["choices"] is None] == [4, 6]
    assert list(from_rows(rows)) == problems


def test_sets_with_labels_on_every_row_are_still_read(tmp_path):
    problems = [Problem(str(row), "?", choices=LABELS) for row in range(2)]
    write_json_lines(tmp_path / "train.jsonl", map(asdict, problems))
    first, second = read_problems(tmp_path / "train.jsonl")
    assert [first, second] == problems and first.choices is second.choices


def test_compression_changes_no_row_and_repeats_its_bytes(prepared, request):
    _, plain = prepared({"a": TICKETS})
    request.getfixturevalue("compressing")
    (_, packed), (_, again) = prepared({"a": TICKETS}), prepared({"a": TICKETS})
    for split in SPLITS:
        for name in (f"{split}.jsonl", f"{split}.jsonl.zst"):
            assert list(map(asdict, read_problems(packed / name))) == list(
                map(asdict, read_problems(plain / f"{split}.jsonl"))
            )
    assert digest_files(packed) == digest_files(again)
    assert (packed / "train.jsonl.zst").stat().st_size < (plain / "train.jsonl").stat().st_size / 5
    assert (packed / "sft.jsonl.zst").samefile(packed / "train.jsonl.zst")


def test_sft_keeps_its_own_rows_where_they_are_not_those_of_train(prepared, compressing):
    others = [{"text": f"item {row} is late", "label": "late" if row % 2 else "lost"} for row in range(200)]
    _, output = prepared({"a": TICKETS, "b": others}, train=["a", "b"], sft="a")
    assert {row.dataset for row in read_problems(output / "sft.jsonl")} == {"a"}
    assert {row.dataset for row in read_problems(output / "train.jsonl")} == {"a", "b"}


def test_a_key_covers_a_set_that_is_compressed(tmp_path, compressing):
    def digest(answer):
        with ProblemWriter(tmp_path / "train.jsonl") as file:
            for row in range(100):
                file.add(Problem(str(row), "?", answer=answer))
        files = digest_files(tmp_path)
        assert list(files) == ["train.jsonl.zst"]
        return Manifest.model_construct(files=files).digest("train.jsonl")

    assert digest("1") == digest("1") != digest("2")
