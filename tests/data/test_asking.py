"""A row becomes the same request in training, for a champion of another form, and in the MLflow model."""

from dataclasses import replace

import pandas as pd
import pytest

from nudgeflow.config.data import DataSettings, Source
from nudgeflow.config.task_record import TaskRecord
from nudgeflow.data.asking import CannotAskError, ask_as, describe_task
from nudgeflow.data.inference import read_rows
from nudgeflow.system.files import write_json_lines
from nudgeflow.tracking.pyfunc_model import _request, _rows
from nudgeflow.tracking.version_rows import gold_hashes

TOOL = {"type": "function", "function": {"name": "find", "parameters": {"type": "object", "properties": {}}}}


def read(tmp_path, rows, template=None, **columns):
    write_json_lines(tmp_path / "rows.jsonl", rows)
    task = TaskRecord(max_new_tokens=8, prompt_template=template, roles={"mine": columns})
    found = read_rows(tmp_path / "rows.jsonl", Source(columns=columns), task.template)
    problems = [replace(row.problem, dataset="mine") for row in found]
    return describe_task(task, problems), problems


def table(**cells):
    """Three rows. `{}` in a cell is the row's number, and the second row's `subject` and `context` are empty."""
    rows = [{name: cell.format(n) if isinstance(cell, str) else cell for name, cell in cells.items()} for n in range(3)]
    rows[1] |= {name: "" for name in ("subject", "context") if name in cells}
    return rows


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (table(id="{}", subject="Hi {}", body="It broke {}", team="fix"), {}),
        (table(ID="{}", Text="It broke {}", context="Since May {}", label="fix"), {}),
        (table(instruction="Sort {}", input="b a", output="a b"), {}),
        (table(id="{}", question="What is {}+1?", answer="7", system="Be brief."), {}),
        (table(id="{}", task="Mend {}", text="unused", label="fix"), {"prompt": "task"}),
        (table(id="{}", subject="Hi {}", body="It broke {}", team="fix"), {"template": "{body} ({subject})"}),
        (table(id="{}", text="It broke {}", tier="gold", team="fix"), {"template": "{tier}: {prompt}"}),
        (table(question="Find {}", answer="found", tools=[TOOL]), {}),
    ],
)
def test_the_mlflow_model_makes_the_request_that_training_did(tmp_path, rows, options):
    task, problems = read(tmp_path, rows, **options)
    unlabelled = pd.DataFrame(rows).drop(columns=["team", "label", "answer", "output", "tools"], errors="ignore")
    requests = [_request(task.model_dump(), row) for row in _rows(unlabelled)]
    if task.template:  # in training, the chat template adds the fixed text
        problems = [replace(each, prompt=each.prompt + task.template.closing) for each in problems]
    assert requests == [(problem.messages, problem.tools) for problem in problems]


@pytest.mark.parametrize(
    ("rows", "template"),
    [
        (table(prompt="Write add{}.", test_list=["assert add(1) == 1"]), None),
        (table(question="Which is {}?", choices=["one", "two"], answer="A"), "Quiz: {question}"),
    ],
)
def test_it_refuses_rows_whose_prompt_it_cannot_make(tmp_path, rows, template):
    task, [problem, *_] = read(tmp_path, rows, template)
    with pytest.raises(ValueError, match="finished ones"):
        _request(task.model_dump(), rows[0])
    assert _request(task.model_dump(), *_rows([problem.prompt]))[0] == problem.messages


def test_a_champion_gets_the_prompt_and_the_id_of_its_own_template(tmp_path):
    rows, data = table(subject="Hi {}", body="It broke {}", team="fix"), DataSettings(train="mine")
    old, then = read(tmp_path, [rows[0], rows[2]], "{subject}")
    new, now = read(tmp_path, rows, "{subject}\n{body}")
    asked = ask_as(old, now, new, data)
    assert list(asked) == [now[0].id, now[2].id]  # the other has no subject
    assert [(row.id, row.prompt) for row in asked.values()] == [(row.id, row.prompt) for row in then]
    new, now = read(tmp_path, table(text="It broke {}", team="fix"))
    with pytest.raises(CannotAskError, match="needs the column 'subject'"):
        ask_as(old, now, new, data)


def test_a_gold_keeps_its_hash_when_more_rows_show_it_to_be_a_label(tmp_path):
    rows = [{"text": f"ticket {n}", "answer": ("pay", "ship")[n % 2]} for n in range(9)]
    (_, few), (_, many) = read(tmp_path, rows[:3]), read(tmp_path, rows)
    assert (few[0].label, many[0].label) == ("", "pay")
    assert gold_hashes(few).items() <= gold_hashes(many).items()
