"""`nudgeflow predict`, and how it reads rows that have no golds."""

import csv
import json

import openpyxl
import pyarrow.parquet
import pytest
import served
from served import FREE, LABELS, PROMPTS

from nudgeflow.config.data import Source
from nudgeflow.config.task_record import TaskRecord, asking_roles
from nudgeflow.data.asking import describe_task
from nudgeflow.data.inference import Inference
from nudgeflow.data.rows import Dataset
from nudgeflow.errors import InputError
from nudgeflow.serving.file_formats import OutputFile
from nudgeflow.serving.file_rows import FileRows
from nudgeflow.serving.model import ServedModel


@pytest.fixture
def file(tmp_path):
    with (path := tmp_path / "new.csv").open("w", newline="") as file:
        rows = [[f"T{place}", "", prompt, "mine"] for place, prompt in enumerate([*PROMPTS, "", "x" * 9000])]
        csv.writer(file).writerows([["id", "subject", "body", "answer"], *rows, ["too", "many", "cells", "in", "it"]])
    return path


def predicted(shell, file, *options):
    return [json.loads(line) for line in shell("nudgeflow", "predict", file, *options).stdout.splitlines()]


def test_every_row_comes_back_with_its_scored_answer_or_an_error(shell, file, three_versions):
    *rows, empty, long, broken = predicted(shell, file, "--version", LABELS)
    scored = three_versions.scored[LABELS]
    assert [(row["body"], row["input_answer"]) for row in rows] == [(prompt, "mine") for prompt in PROMPTS]
    assert [row["answer"] for row in rows] == list(map(served.content_of, scored))
    assert [row["confidence"] for row in rows] == pytest.approx([row["confidence"] for row in scored], abs=1e-4)
    for row, fault in ((empty, "no prompt"), (long, "tokens"), (broken, "too many cells")):
        assert row["answer"] is None and fault in row["error"]


@pytest.mark.parametrize("change", ["nothing", "version", "file"])
def test_it_resumes_only_the_very_same_work(shell, file, three_versions, monkeypatch, change):
    asked, answer, stop_at = [], ServedModel.answer, PROMPTS[4]

    async def counted(model, question):
        if (prompt := question.messages[0]["content"]) == stop_at:
            raise InputError("Stopped.")
        asked.append(prompt)
        return await answer(model, question)

    monkeypatch.setattr(ServedModel, "answer", counted)
    output = file.with_name("answers.jsonl")
    shell("nudgeflow", "predict", file, "--version", FREE, "--output", output, status=2)
    [kept] = shell.root.glob(".nudgeflow/predictions/*.jsonl")
    kept.write_text(kept.read_text() + '{"answer": "torn')
    assert not output.exists()
    asked, stop_at, version = [], None, LABELS if change == "version" else FREE
    file.write_bytes(file.read_bytes().replace(b"T0", b"U0" if change == "file" else b"T0"))
    summary = shell.json("predict", file, "--version", version, "--output", output)
    assert (summary["version"], summary["rows"], summary["errors"]) == (version, len(PROMPTS) + 3, 3)
    assert [prompt for prompt in asked if prompt in PROMPTS] == PROMPTS[4 if change == "nothing" else 0 :]
    answers = [json.loads(line)["answer"] for line in output.read_text().splitlines()]
    assert answers[:-3] == list(map(served.content_of, three_versions.scored[version]))
    assert not kept.exists()


def test_text_stays_text_in_every_table(tmp_path):
    texts = ["=1+1", "+SUM(A1)", "@x", "-2+3", "-2.5", "#N/A", "007", "a;=1"]
    rows = [{"=name": text, "mixed": [{"a": 1}, 2, None][place % 3]} for place, text in enumerate(texts)]
    for kind in ("csv", "xlsx", "parquet"):
        OutputFile(tmp_path / f"out.{kind}", tmp_path / "in", tmp_path).write(["=name", "mixed"], rows)
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [cells[0] for cells in csv.reader(file)] == [f"'{text}" for text in ["=name", *texts[:4]]] + texts[4:]
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A"]
    assert [(cell.value, cell.data_type) for cell in cells] == [(text, "s") for text in ["=name", *texts]]
    table = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pydict()
    assert (table["=name"], table["mixed"][:3]) == (texts, ['{"a": 1}', "2", None])
    with pytest.raises(InputError, match="too long for xlsx"):
        OutputFile(tmp_path / "long.xlsx", tmp_path / "in", tmp_path).write(["a"], [{"a": "x" * 40_000}])
    assert not (tmp_path / "long.xlsx").exists()


def test_only_its_own_untouched_output_is_replaced(tmp_path):
    path, source = tmp_path / "out.jsonl", tmp_path / "in.jsonl"
    for answer in ("first", "second"):
        OutputFile(path, source, tmp_path).write(["answer"], [{"answer": answer}])
    begun = OutputFile(path, source, tmp_path)
    path.write_text("corrected")
    for attempt in (lambda: OutputFile(path, source, tmp_path), lambda: begun.write(["answer"], [])):
        with pytest.raises(InputError, match="is there already"):
            attempt()
    with pytest.raises(InputError, match="would change the input"):
        OutputFile(source, source, tmp_path)
    assert path.read_text() == "corrected"


QUESTION = {"role": "user", "content": "Who wrote it?"}


@pytest.mark.parametrize(
    ("asked", "gold", "template"),
    [
        ({"subject": "Parcel", "body": "It is late."}, {"team": "ship"}, None),
        ({"subject": "Parcel", "body": "It is late."}, {"team": "ship"}, "T: {subject}/{body} ="),
        ({"question": "Which is it?", "choices": ["this", "that"]}, {"answer": "B"}, None),
        ({"question": "What is 2+2?"}, {"answer": "2+2=4\n#### 4"}, None),
        ({"instruction": "Go on.", "input": "From here.", "history": [["Hi", "Hello"]]}, {"output": "I do so."}, None),
        ({"messages": [QUESTION], "tools": served.TOOLS}, {"completion": "It was Ann who did."}, None),
        ({"prompt": "Add one.", "test_list": ["assert f(1) == 2"]}, {"code": "f = lambda x: x + 1"}, None),
    ],
)
def test_a_row_without_its_gold_is_asked_as_it_was_in_training(tmp_path, asked, gold, template):
    task, training, new = (
        TaskRecord(max_new_tokens=1, prompt_template=template),
        tmp_path / "a.json",
        tmp_path / "b.json",
    )
    training.write_text(json.dumps([asked | gold]))
    new.write_text(json.dumps([{"id": 7} | asked]))
    source = Inference(task.template).source([training], Source())
    [trained] = [row.problem for row in Dataset([training], source, task.template).rows()]
    task = describe_task(task.model_copy(update={"roles": {"": asking_roles(source.columns)}}), [trained])
    rows = FileRows(new, Source(), task)
    [problem] = map(rows.problem, rows)
    assert (problem.messages, problem.tools) == (trained.messages, trained.tools)


def test_no_column_is_guessed(tmp_path):
    task = TaskRecord(max_new_tokens=1, roles={"mine": {"title": "subject", "prompt": "body"}}, columns=[])
    (path := tmp_path / "new.jsonl").write_text('{"subject": "Parcel", "text": "It is late."}\n')
    with pytest.raises(InputError, match="no column 'body'"):
        FileRows(path, Source(), task)
    rows = FileRows(path, Source(columns={"prompt": "text"}), task)
    assert [rows.problem(row).prompt for row in rows] == ["Parcel\n\nIt is late."]
