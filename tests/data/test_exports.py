"""Files as annotation tools, API logs and other trainers write them."""

import json

import pandas as pd
import pytest

from nudgeflow.config.data import Source
from nudgeflow.data.duplicates import NOT_FAULTS
from nudgeflow.data.layouts.messages import as_messages
from nudgeflow.data.layouts.pairs import parse_preference
from nudgeflow.data.readers import read_file
from nudgeflow.errors import InputError

ASKED, SAID = {"role": "user", "content": "Tents?"}, {"role": "assistant", "content": "Three."}
STOCK = {"name": "stock", "arguments": {"item": "tent"}}
CALL = {"type": "function", "function": STOCK}
COMPLETION = {"choices": [{"message": SAID, "finish_reason": "stop"}]}


def read(path, **options):
    """Each row's filled columns that may play a role, or "left out" for one that is dropped without fault."""
    rows = list(read_file(path, Source(**options), lambda names: 0))
    assert all(row.fault.reason in NOT_FAULTS for row in rows if row.fault)
    return [
        "left out"
        if row.fault
        else {key: cell for key, cell in row.record.items() if key[0] != "_" and cell is not None}
        for row in rows
    ]


def result(name, kind, **value):
    return {"from_name": name, "to_name": "body", "type": kind, "value": value}


def team(*names, **more):
    return {"result": [result("team", "choices", choices=list(names))]} | more


def task(*annotations, **data):
    return {"id": 1, "project": 3, "data": {"Body": "Late"} | data, "annotations": annotations, "predictions": []}


def test_label_studio_gives_what_its_annotators_chose(jsonl):
    noted = {"result": [*team("a")["result"], result("note", "textarea", text=["Rude"])]}
    tasks = [
        task(team("a"), label="old"),
        task(team("a", "b")),
        task(team("a", was_cancelled=True)),
        task(),
        task(team("a"), team("b", ground_truth=True)),
        task(noted, team("b")),
    ]
    a, b, both = ({"body": "Late", "label": label} for label in ("a", "b", ["a", "b"]))
    assert read(jsonl(tasks)) == [a, both, "left out", "left out", b, a | {"note": "Rude"}, b]


@pytest.mark.parametrize(
    ("results", "cells"),
    [
        ([result("reply", "textarea", text=["Sorry"])], {"answer": "Sorry"}),
        ([result("topic", "taxonomy", taxonomy=[["post", "late"]])], {"label": "post > late"}),
        (
            [result("ner", "labels", start=0, end=4, text="Late", labels=["X"])],
            {"answer": [{"text": "Late", "label": "X"}]},
        ),
        ([result("team", "choices", choices=["a"]), result("stars", "rating", rating=2)], {"team": "a", "stars": 2}),
    ],
)
def test_label_studios_other_controls(jsonl, results, cells):
    assert read(jsonl([task({"result": results})])) == [{"body": "Late"} | cells]


def test_label_studios_flat_exports_lose_their_wrappers(jsonl, tmp_path):
    cells = [(1, "a"), (2, {"choices": ["a", "b"]}), ("", None)]
    rows = [
        {"annotation_id": n, "annotator": 1, "id": 7, "lead_time": 2.5, "team": each, "text": "Late"}
        for n, each in cells
    ]
    expected = [{"team": "a", "text": "Late"}, {"team": ["a", "b"], "text": "Late"}, "left out"]
    assert read(jsonl(rows)) == expected
    rows[1]["team"] = json.dumps(rows[1]["team"])
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv", index=False)
    assert read(tmp_path / "a.csv") == expected


@pytest.mark.parametrize(
    ("given", "cells"),
    [
        ({"accept": ["a"], "options": [{"id": "a", "text": "Team A"}]}, {"label": "a"}),
        ({"accept": [1, 2], "options": [{"id": 1, "text": "a"}, {"id": 2, "text": "b"}]}, {"label": ["a", "b"]}),
        ({"label": "a", "score": 0.4}, {"label": "a"}),
        ({"user_input": "Sorry"}, {"answer": "Sorry"}),
        ({"tokens": [], "spans": [{"start": 0, "end": 3, "label": "X"}]}, {"answer": [{"text": "Ann", "label": "X"}]}),
    ],
)
def test_prodigys_verdict_is_no_gold(jsonl, given, cells):
    tasks = [{"text": "Ann left", "_task_hash": 1, "answer": each} | given for each in ("accept", "reject", "ignore")]
    assert read(jsonl(tasks)) == [{"text": "Ann left"} | cells, "left out", "left out"]


@pytest.mark.parametrize(
    "row",
    [
        {"input": [ASKED], "output": SAID},
        {"input": json.dumps({"messages": [ASKED]}), "output": json.dumps(COMPLETION)},
        {"request": {"model": "m", "messages": [ASKED]}, "response": COMPLETION},
        {"custom_id": "1", "body": {"messages": [ASKED]}, "response": {"status_code": 200, "body": COMPLETION}},
        {"request": {"model": "m", "input": "Tents?"}, "response": {"output": [{"type": "reasoning"}, SAID]}},
    ],
)
def test_a_log_gives_a_conversation(jsonl, row):
    assert read(jsonl([row])) == [{"messages": [ASKED, SAID]}]


def test_a_failed_or_cut_off_reply_is_not_taught(jsonl):
    responses = [None, {"error": {"code": 429}}, {"choices": [{"message": SAID, "finish_reason": "length"}]}]
    assert read(jsonl([{"request": {"messages": [ASKED]}, "response": each} for each in responses])) == ["left out"] * 3
    with pytest.raises(InputError, match="no prompts"):
        read(jsonl([{"id": "1", "custom_id": "1", "response": {"body": COMPLETION}, "error": None}]))


@pytest.mark.parametrize(
    "row",
    [
        {"input": [ASKED], "output": {"role": "manager", "name": "Ann"}},
        {"input": '{"a": 1}', "output": "b"},
        {"question": "Take the offer?", "answer": "reject"},
    ],
)
def test_a_row_of_no_tool_is_left_alone(jsonl, row):
    assert read(jsonl([row])) == [row]


def test_spider_and_bird(jsonl):
    asked = {"db_id": "shop", "question": "Late?"}
    spider = asked | {"query": "SELECT 1", "sql": {"select": []}, "query_toks": ["SELECT", "1"]}
    assert read(jsonl([spider])) == [asked | {"answer": "SELECT 1"}]
    assert read(jsonl([spider]), columns={"answer": "query"}) == [spider]
    bird = asked | {"SQL": "SELECT 1", "evidence": "late is 7"}
    assert read(jsonl([bird])) == [asked | {"answer": "SELECT 1", "context": "late is 7"}]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASKED, SAID], "rejected_response": "No."},
        {"messages": [ASKED, SAID], "rejected_messages": [ASKED, SAID | {"content": "No."}]},
        {
            "input": {"messages": [ASKED]},
            "preferred_output": [SAID],
            "non_preferred_output": [SAID | {"content": "No."}],
        },
    ],
)
def test_other_trainers_pairs(jsonl, row):
    [record] = read(jsonl([row]))
    pair = parse_preference(record | {"prompt": record["messages"]})
    assert (pair.prompt, pair.solution, pair.rejected) == ("Tents?", "Three.", "No.")


def test_swifts_calls_are_one_turn():
    call = {"role": "tool_call", "content": json.dumps(STOCK)}
    parts = {"role": "assistant", "content": [{"type": "text", "value": "Wait."}], "loss": False}
    assert as_messages([parts, call, call, {"role": "tool_response", "content": "3"}]) == [
        {"role": "assistant", "content": "Wait.", "weight": 0, "tool_calls": [CALL, CALL]},
        {"role": "tool", "content": "3"},
    ]


def test_a_pair_keeps_its_history():
    row = {
        "prompt": "Tents?",
        "system": "Be brief.",
        "history": [["Hi", "Hello"]],
        "chosen": "Three.",
        "rejected": "No.",
    }
    assert [(turn["role"], turn["content"]) for turn in parse_preference(row).prompt] == [
        ("system", "Be brief."),
        ("user", "Hi"),
        ("assistant", "Hello"),
        ("user", "Tents?"),
    ]
