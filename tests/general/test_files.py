"""Files as teams bring them, read with no flags."""

import json
from pathlib import Path

import pytest

from nudgeflow.cli import main

CALL = {"id": "c1", "type": "function", "function": {"name": "lamp", "arguments": '{"on": true}'}}
TOOL = {"type": "function", "function": {"name": "lamp", "parameters": {"type": "object", "properties": {}}}}


@pytest.fixture
def read(tmp_path, capsys):
    def read(content, *options, command="show", name="rows.jsonl", status=0):
        text = content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content)
        (tmp_path / name).write_text(text)
        assert main(["data", command, str(tmp_path / name), *options]) == status
        printed = capsys.readouterr()
        if command == "show" and not status:
            return [json.loads(line) for line in printed.out.splitlines()]
        return printed.out + printed.err

    return read


@pytest.mark.parametrize(
    ("gold", "target", "grader"),
    [
        ({"b": 1, "a": "é"}, '{"b": 1, "a": "é"}', "json"),
        ({}, "{}", "json"),
        (["1", "2"], '["1", "2"]', "json"),
        ('{"a":1}', '{"a":1}', "json"),
        ("SELECT name FROM staff LIMIT 5", "SELECT name FROM staff LIMIT 5", "sql"),
        ("2024-03-05", "2024-03-05", "exact"),
        ("Paris", "Paris", "exact"),
    ],
)
def test_the_target_is_the_gold_as_it_was_written(read, gold, target, grader):
    [row] = read([{"question": "What?", "answer": gold}])
    assert (row["kind"], row["solution"], row["grader"], row["prompt"]) == ("general", target, grader, "What?")
    assert row["answer"] == gold


def test_maths_is_inferred_only_from_maths_golds(read):
    assert read([{"question": "Half?", "answer": r"\frac{1}{2}"}])[0]["kind"] == "math"
    rows = read("text,label\nfine,1\nawful,0\n", name="a.csv")
    assert [(row["kind"], row["grader"], row["choices"]) for row in rows] == [("general", "choice", ["0", "1"])] * 2


def test_the_guides_tickets_have_their_subject_and_their_team(read):
    row = read((Path(__file__).parents[2] / "examples/tickets.csv").read_text(), name="a.csv")[0]
    assert row["choices"] == ["accounts", "billing", "repairs", "shipping"]
    assert row["prompt"].startswith(row["columns"]["subject"] + "\n\n")


@pytest.mark.parametrize("answer", ["B", "b", "zinc", 2])
def test_options_join_the_prompt(read, answer):
    [row] = read([{"question": "A metal?", "choices": ["neon", "zinc"], "answer": answer}])
    assert (row["prompt"], row["answer"]) == ("A metal?\n\nA. neon\nB. zinc", "B")


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Translate.", "input": "NEEDED", "output": "It is a long way to the shore from here."},
        {"question": "How many?", "context": "NEEDED", "answer": "SELECT count(*) FROM t"},
    ],
)
def test_context_joins_the_prompt(read, row):
    assert "NEEDED" in read([row])[0]["prompt"]


def test_a_template_adds_a_column_to_the_prompt(read):
    rows = [{"question": "Who?", "transcript_of_call": "and then she said " * 9, "answer": "Ada"}]
    assert "she said" in read(rows, "--template", "{prompt} {transcript_of_call}")[0]["prompt"]
    assert "would show the model its answer" in read(rows, "--template", "{transcript_of_call} {answer}", status=2)
    assert "has no such column" in read(rows, "--template", "{nope}", status=2)


def test_openai_rows_keep_tools_calls_parts_and_weights(read):
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "It is dark."}]},
        {"role": "assistant", "content": None, "tool_calls": [CALL], "weight": 0},
        {"role": "tool", "tool_call_id": "c1", "content": "ok"},
        {"role": "assistant", "content": "The lamp is on.", "reasoning_content": "It worked."},
    ]
    [row] = read([{"messages": messages, "tools": [TOOL]}])
    assert [each["role"] for each in row["prompt"]] == ["system", "user", "assistant", "tool"]
    assert (row["prompt"][1]["content"], row["prompt"][2]["weight"], row["tools"]) == ("It is dark.", 0, [TOOL])
    assert row["prompt"][2]["tool_calls"][0]["function"] == {"name": "lamp", "arguments": {"on": True}}
    assert row["reply"]["reasoning_content"] == "It worked."


def test_sharegpt_rows_keep_pairs_and_calls(read):
    asked = [{"from": "human", "value": "It is dark."}]
    replies = {"chosen": {"from": "gpt", "value": "Lamp on."}, "rejected": {"from": "gpt", "value": "So?"}}
    [pair] = read([{"conversations": asked, **replies}])
    assert (pair["solution"], pair["rejected"]) == ("Lamp on.", "So?")
    call = {"from": "function_call", "value": '{"name": "lamp", "arguments": {"on": true}}'}
    [row] = read([{"conversations": [*asked, call], "tools": json.dumps([TOOL["function"]])}])
    assert (row["reply"]["tool_calls"][0]["function"]["name"], row["tools"]) == ("lamp", [TOOL])


@pytest.mark.parametrize(("name", "text", "kind"), [("a.xml", "<a><b/></a>", "XML"), ("a.csv", "%PDF-1.7\n", "PDF")])
def test_an_unsupported_format_is_named(read, name, text, kind):
    assert f"is in {kind} format" in read(text, name=name, status=2)


def test_a_summary_row_and_undoubled_quotes_are_reported_with_their_lines(read):
    text = 'question,answer\nOne plus one?,2\n"A 5" nail and a 2" nail?",7\nTotal,9\n'
    printed = read(text, name="a.csv", command="check")
    assert "line 3" in printed and "broken quoting" in printed
    assert "line 4" in printed


def test_a_quote_that_never_closes_swallows_no_row(read):
    text = 'question,answer\nA,1\n"B,2\nC,3\n'
    assert "line 3 to line 4" in read(text, name="a.csv", status=2)


def test_a_label_is_one_class_however_it_is_typed(read):
    rows = read("text,label\na,refund\nb,refund\nc,Refund.\nd, REFUND\ne,card\n", name="a.csv")
    assert [(row["answer"], row["choices"]) for row in rows[:4]] == [("refund", ["card", "refund"])] * 4
