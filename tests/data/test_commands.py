import json

import pytest

from nudgeflow.cli import main

ROWS = [
    {"question": "1+1", "answer": "Add.\n#### 2"},
    {"question": "1+2", "answer": "3"},
    {"question": "1 + 2", "answer": "3"},
    {"question": "1+3", "answer": ""},
]


@pytest.fixture
def data(capsys):
    def run(*arguments, status=0):
        assert main(["data", *map(str, arguments)]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


def test_check_counts_and_locates_faults(data, jsonl, tmp_path):
    report = json.loads(data("check", jsonl(ROWS), "--json", "--rejects", tmp_path / "rejects"))
    assert (report["rows"], report["kept"], report["dropped"]) == (4, 2, {"no answer": 1, "duplicate": 1})
    assert "25% of the rows" in report["warnings"][0]
    assert len((tmp_path / "rejects").read_text().splitlines()) == 2
    assert "rows.jsonl, line 4: no answer" in data("check", jsonl(ROWS))


def test_check_overwrites_nothing(data, jsonl):
    path = jsonl(ROWS)
    assert "new file" in data("check", path, "--rejects", path, status=2)
    assert len(path.read_text().splitlines()) == 4


def test_show_prints_the_kept_rows(data, jsonl):
    rows = map(json.loads, data("show", jsonl(ROWS)).splitlines())
    assert [(row["prompt"], row["answer"], row["solution"]) for row in rows] == [
        ("1+1", "2", "Add.\n#### 2"),
        ("1+2", "3", None),
    ]


def test_unknown_columns_are_named_and_can_be_mapped(data, jsonl):
    path = jsonl([{"task": "1+1", "result": "2,5"}])
    assert "--column prompt=task" in data("check", path, status=2)
    assert "2,5 is graded as a list" in data("check", path, "--column", "prompt=task", "--column", "answer=result")
    assert "--column promt" in data("check", path, "--column", "promt=task", status=2)


def test_nothing_to_read(data, jsonl, tmp_path):
    assert "does not exist" in data("check", tmp_path / "absent", status=2)
    assert "no data files" in data("check", tmp_path, status=2)
    assert "has no rows" in data("show", jsonl([]), status=2)


def test_diff_compares_a_workspace_dataset_with_a_file(data, jsonl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "params.yaml").write_text("data: {train: old, sources: {old: {columns: {prompt: task}}}}")
    (tmp_path / "data/old").mkdir(parents=True)
    (tmp_path / "data/old/a.csv").write_text("task,answer\n1+1,2\n1+2,4\n1+4,5\n1+5,06\n")
    new = jsonl([*ROWS, {"question": "1+5", "answer": 6}, {"question": "1+6", "answer": 7}])
    changes = json.loads(data("diff", "old", new, "--json"))
    assert [changes[key] for key in ("added", "removed", "gold_changed", "solution_changed", "unchanged")] == [1] * 5
    assert "'1+2' (4 -> 3)" in data("diff", "old", new)
    assert "neither a path nor a dataset" in data("diff", "older", new, status=2)
