"""Which form the training rows give, and what an inferred or a given schema lets through."""

import json
from dataclasses import replace

import jsonschema
import pytest

from nudgeflow.config.forms import Form
from nudgeflow.config.loading import parse_settings
from nudgeflow.errors import InputError
from nudgeflow.problem import Problem
from nudgeflow.sampling.forms import held_datasets, pipeline_form
from nudgeflow.sampling.grammars import check_schema

TEAMS = ["fix", "pay", "ship"]
ROW = Problem("1", "?", "general", answer="pay", solution="pay", dataset="mine", grader="choice", choices=TEAMS)
LETTERED = replace(ROW, answer="B", solution="B", lettered=True)
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
CHATTER = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "?"},
]


def form_of(rows, **params):
    return pipeline_form(parse_settings({"data": {"train": "mine"}, "rl": "off"} | params), lambda _: rows)


def json_rows(values, **options):
    texts = [json.dumps(value, **options) for value in values]
    return [replace(ROW, answer=text, solution=text, grader="json", choices=[]) for text in texts]


def allows(form, value):
    try:
        check_schema(form.json_schema, [value if isinstance(value, str) else json.dumps(value)])
    except InputError:
        return False
    return True


def test_bare_labels_and_letters_have_a_form():
    assert form_of([ROW, replace(ROW, solution="Pay")]) == Form(choices=TEAMS)
    assert form_of([LETTERED]) == Form(lettered=True)
    other = replace(ROW, dataset="other", answer="law", solution="law", choices=["law", "pay"])
    assert form_of([ROW, other]).choices == ["fix", "law", "pay", "ship"]


@pytest.mark.parametrize(
    "odd",
    [
        replace(ROW, solution="It is about money, so pay"),
        replace(ROW, solution="<think>Money.</think>pay"),
        replace(ROW, reply={"role": "assistant", "content": "pay", "reasoning_content": "Money."}),
        replace(ROW, reply=CALL),
        replace(ROW, tools=[{"function": {"name": "f"}}]),
        replace(ROW, prompt=CHATTER),
        replace(LETTERED, dataset="other"),
        Problem("2", "1+1", answer="2", solution="#### 2", dataset="other"),
        *json_rows([{"a": 1}]),
    ],
)
def test_one_row_that_teaches_anything_else_leaves_answers_free(odd):
    assert form_of([ROW, ROW, odd]) is None


@pytest.mark.parametrize(
    "params",
    [
        {"evaluation": {"constrain": False}},
        {"evaluation": {"graders": {"mine": "own:grade"}}},
        {"rewards": {"graders": {"mine": ["choice", "own:grade"]}}},
        {"rewards": {"graders": {"mine": "own:grade"}}, "evaluation": {"graders": {"mine": "choice"}}, "rl": {}},
        {"rl": {"start": "base"}},
        {"sft": None, "rl": {}},
        {"environment": {"kind": "tools", "tools": ["calculator"]}},
    ],
)
def test_settings_that_may_want_more_than_the_label_leave_answers_free(params):
    assert form_of([ROW], rl={})
    assert form_of([ROW], **params) is None


def test_a_benchmark_of_another_task_is_not_held():
    new_label = replace(ROW, dataset="june", answer="law")
    sums, news = Problem("2", "1+1", answer="2", dataset="sums"), replace(ROW, dataset="news", answer="sport")
    rows = [new_label, replace(ROW, dataset="june"), sums, news, replace(LETTERED, dataset="quiz")]
    assert held_datasets(Form(choices=TEAMS), rows) == {"june"}
    assert held_datasets(Form(lettered=True), rows) == {"quiz"}


def test_a_list_of_labels_has_only_labels():
    row = replace(ROW, grader="labels", answer=["pay", "é"], solution='["pay", "é"]', choices=[*TEAMS, "é"])
    form = form_of([row])
    assert not row.label
    assert [allows(form, each) for each in ([], ["ship", "fix"], '["é"]', ["law"], '"pay"')] == [1, 1, 1, 0, 0]


def test_fixed_fields_keep_their_keys_and_types_but_not_their_values():
    form = form_of(json_rows([{"name": "Al", "age": n, "note": None if n % 2 else "x"} for n in range(60)], indent=2))
    assert allows(form, {"name": "Bo", "age": 1.5, "note": "y"})
    assert allows(form, {"name": None, "age": None, "note": None})
    assert not allows(form, {"name": "Bo", "age": "old", "note": None})
    assert not allows(form, {"name": "Bo", "age": 1})
    assert not allows(form, {"name": "Bo", "age": 1, "note": None, "other": 1})


def test_optional_keys_may_come_in_any_order_and_together():
    form = form_of(json_rows([{"a.b": 1}, {"c d": "x", "é": []}, {}] * 20, ensure_ascii=False))
    assert allows(form, '{"é": [1], "a.b": 2, "c d": "y"}')
    assert not allows(form, {"aXb": 1})


def test_a_map_keeps_its_keys_open():
    values = [{"order": {f"item {n}": n, "bag": 1}} for n in range(30)]
    form = form_of(json_rows(values))
    assert allows(form, {"order": {"unseen": 2}})
    assert not allows(form, {"order": {"unseen": "two"}})
    for value in values:
        jsonschema.validate(value, form.json_schema)


def test_few_rows_are_held_only_to_json_and_may_have_escapes():
    form = form_of(json_rows([{"city": "Besançon"}] * 5))
    assert [allows(form, each) for each in ({"town": "Århus"}, [1], "city: Paris")] == [True, True, False]


def test_a_given_schema_allows_the_orders_that_are_taught():
    person = {"type": "object", "properties": {"age": {"type": "integer"}, "name": {}}, "required": ["age", "name"]}
    schema = {"type": "array", "items": {"$ref": "#/$defs/person"}, "uniqueItems": True, "$defs": {"person": person}}
    one, other = [{"name": "Al", "age": 3}], [{"age": 3, "name": "Al"}]
    for taught in ([one], [one, other]):
        form = form_of(json_rows(taught), rewards={"json_schema": schema})
        assert all(allows(form, each) for each in taught)
        assert not allows(form, [{"name": "Al", "age": 3.5}])
        assert not allows(form, [{"name": "Al"}])


def test_a_given_schema_that_forbids_a_taught_answer_is_not_imposed(caplog):
    form = form_of(json_rows([{"age": "three"}]), rewards={"json_schema": {"additionalProperties": {"type": "number"}}})
    assert allows(form, {"age": "three"})
    assert "would forbid the answer" in caplog.text
