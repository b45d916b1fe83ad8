import json
from pathlib import Path

import pytest

from nudgeflow.cli import main

CASES = Path(__file__).with_name("cases")  # model-labelled


def graded(capsys, *arguments):
    assert main(["grade", *map(str, arguments)]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def write(path, *rows):
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("file", sorted(CASES.iterdir()), ids=lambda file: file.stem)
def test_the_labelled_cases(capsys, file):
    results = graded(capsys, file, "--set", "rewards.seconds=1", "--set", "rewards.workers=1")
    for line, result in zip(file.read_text().splitlines(), results, strict=True):
        expect = json.loads(line)["expect"]
        assert result["verdict"] in (("wrong", "timeout") if expect == "not correct" else (expect,)), line


def test_every_row_gets_its_line(capsys, tmp_path):
    row = {"question": "Same?", "answer": "2"}
    rows = [row | {"response": 2}, "{broken", row | {"response": None}, row | {"response": "#### 2"}]
    results = graded(capsys, write(tmp_path / "rows.jsonl", *rows))
    assert [result["verdict"] for result in results] == ["correct", "unusable", "wrong", "correct"]
    assert "line 2" in results[1]["detail"]


def test_a_reply_is_compared_with_the_row_s_own(capsys, tmp_path):
    row = {"instruction": "Greet me.", "output": "Good morning to you."}
    rows = [row | {"response": text} for text in (row["output"], "Good morning.")]
    same, near = graded(capsys, write(tmp_path / "rows.jsonl", *rows))
    assert same["reward"] == 1 > near["reward"] > 0.5


def test_dialogue_without_a_reward_model_is_unusable(capsys, tmp_path):
    [result] = graded(capsys, write(tmp_path / "rows.jsonl", {"prompt": "Hello", "response": "Hi"}))
    assert result["verdict"] == "unusable"
    assert "reward_model" in result["detail"]


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"question": "?", "answer": "2"}, [], "no `response`"),
        ({"question": "?", "answer": "2", "response": ["2", "3"]}, [], "must be text"),
        ({"colour": "red", "response": "2"}, [], "--column prompt=colour"),
        ({}, ["--set", "rewards.secs=1"], "seconds"),
        ({}, ["--set", "seed=1"], "rewards.KEY"),
        ({}, ["--grader", "maths"], "is no grader"),
    ],
)
def test_bad_input_is_explained(capsys, tmp_path, row, options, message):
    assert main(["grade", str(write(tmp_path / "rows.jsonl", row)), *options]) == 2
    assert message in capsys.readouterr().err


def test_the_example_grader(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    invoice = {"question": "Read the invoice.", "answer": '{"total": 12, "currency": "EUR"}'}
    responses = ['Here: {"currency": "EUR", "total": 12}', '{"total": 12}', "No idea"]
    rows = [*(invoice | {"response": text} for text in responses), invoice | {"answer": "12", "response": "12"}]
    results = graded(capsys, write(tmp_path / "rows.jsonl", *rows), "--grader", "examples.json_grader:grade")
    assert [result["reward"] for result in results] == [1, 0.5, 0, None]
