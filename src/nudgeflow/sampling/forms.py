"""Tells from the training rows what form answers have, if SFT teaches nothing but that form."""

import json
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from string import ascii_uppercase
from typing import Any

import jsonschema
from referencing import Registry

from nudgeflow.config.forms import Form
from nudgeflow.config.rewards import RewardSettings
from nudgeflow.config.settings import Settings
from nudgeflow.errors import InputError
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import graders_of
from nudgeflow.rewards.labels import label_key
from nudgeflow.sampling.grammars import check_schema
from nudgeflow.sampling.schemas import in_taught_order, infer_schema

log = logging.getLogger(__name__)

CHECKED_ANSWERS = 2000
# The graders that want no more than the bare answer, by the kind of answer.
BARE_GRADERS = {
    "label": {"choice", "exact"},
    "letter": {"choice", "exact"},
    "labels": {"labels", "json", "exact"},
    "json": {"json", "exact"},
}
# The masks leave out what they cannot express, such as `uniqueItems`. The grader still checks it.
LENIENT = {"lenient": True, "coerce_one_of": True}


def pipeline_form(settings: Settings, problems: Callable[[str], Sequence[Problem]]) -> Form | None:
    """The form of the model that the whole pipeline trains. `problems` gives the rows of a split."""
    if not settings.teaches_a_form:
        return None
    return taught_form(settings, problems("sft"), problems("train") if settings.rl.phases else [])


def taught_form(settings: Settings, taught: Sequence[Problem], practised: Sequence[Problem] = ()) -> Form | None:
    """Of a model that SFT trains on the `taught` rows, and RL on the `practised` ones. It has no grammars yet."""
    if settings.environment or not settings.evaluation.constrain:
        return None
    rows, rewards = [*taught, *practised], settings.evaluation_rewards
    samples = list({(row.dataset, row.task, row.lettered, bool(row.choices)): row for row in rows}.values())
    kinds = {_kind(row, rewards) for row in samples}
    if len(kinds) != 1 or (kind := kinds.pop()) is None or any(row.tools or row.reply for row in rows):
        return None
    graders = [entry for row in samples for entry in graders_of(rewards, row)]
    graders += [entry for row in samples if practised for entry in graders_of(settings.rewards, row)]
    texts = [text for row in taught for text in _taught_texts(row)]
    if not texts or not {entry.grader for entry in graders} <= BARE_GRADERS[kind]:
        return None
    if kind == "letter":
        return Form(lettered=True) if set(texts) <= set(ascii_uppercase) else None
    if kind == "label":
        return _label_form(rows, set(texts))
    if kind == "labels":
        return _json_form(texts, {"type": "array", "items": {"enum": _labels(rows)}})
    schemas = [rewards.of(entry).json_schema for entry in graders]
    return _json_form(texts, schemas[0] if all(each == schemas[0] for each in schemas) else None)


def held_datasets(form: Form, problems: Sequence[Problem]) -> set[str]:
    """The datasets that pose the form's task. A benchmark of another task could only be failed in this form."""
    keys = set(map(label_key, form.choices))
    schema = form.json_schema or {}
    validator = jsonschema.validators.validator_for(schema)(schema, registry=Registry())

    def fits(row: Problem) -> bool:
        if form.json_schema is not None:
            return isinstance(row.gold_value, dict | list) and validator.is_valid(row.gold_value)
        return row.lettered if form.lettered else not row.lettered and label_key(str(row.reference)) in keys

    held = set[str]()
    for row in problems:
        if row.dataset not in held and fits(row):
            held.add(row.dataset)
    return held


def _kind(row: Problem, rewards: RewardSettings) -> str | None:
    if row.lettered:
        return "letter"
    if row.choices:
        return "labels" if row.grader == "labels" else "label"
    return "json" if "json" in (row.grader, *(entry.grader for entry in graders_of(rewards, row))) else None


def _taught_texts(row: Problem) -> list[str]:
    turns = [turn["content"] for turn in row.messages if turn["role"] == "assistant" and turn.get("weight", 1)]
    return [*turns, *filter(None, [row.solution])]


def _labels(rows: Sequence[Problem]) -> list[str]:
    shared = {id(row.choices): row.choices for row in rows}  # the rows of a dataset share one list
    return sorted({*(label for labels in shared.values() for label in labels), *filter(None, (r.label for r in rows))})


def _label_form(rows: Sequence[Problem], texts: set[str]) -> Form | None:
    labels = _labels(rows)
    return Form(choices=labels) if set(map(label_key, texts)) <= set(map(label_key, labels)) else None


def _json_form(texts: Sequence[str], given: dict[str, Any] | None) -> Form | None:
    """The given schema or, if that would forbid an answer that is taught, one that is inferred."""
    try:
        values = [json.loads(text) for text in texts]
    except (ValueError, RecursionError):
        return None
    if not any(isinstance(value, dict | list) for value in values):
        return None
    escaped = [text for text in texts if "\\" in text]
    checked = {text.strip() for each in (texts, escaped) for text in each[:: len(each) // CHECKED_ANSWERS + 1]}
    if given:
        try:
            return _enforced(in_taught_order(given, values), checked)
        except InputError as error:
            log.warning("%s Until then, answers are held only to the shape of the training answers.", error)
    with suppress(InputError):
        return _enforced(infer_schema(values), checked)
    log.warning("Answers are not held to JSON, as some training answers have escapes that llguidance would forbid.")
    return None


def _enforced(schema: dict[str, Any], texts: set[str]) -> Form:
    escapes = {"json_allow_general_unicode_escapes": True} if any("\\u" in text for text in texts) else {}
    schema = schema | {"x-guidance": LENIENT | escapes}
    check_schema(schema, sorted(texts))
    return Form(json_schema=schema)
