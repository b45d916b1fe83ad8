"""The `json` grader: the share of fields that a response has right."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from typing import Any

import jsonschema
from referencing import Registry
from referencing.exceptions import Unresolvable

from nudgeflow.config.rewards import GraderOptions
from nudgeflow.errors import InputError
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade
from nudgeflow.rewards.matching import after_thinking, last_fenced, text_key

NO_EXTRA_FIELDS = "no extra fields"
OPENING = re.compile(r"\{\s*[\"'}]|\[\s*[-\d\"{\[\]tfn]")
MISSING = object()


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


DECODER = json.JSONDecoder(parse_constant=_refuse_constant)


class JsonGrader:
    def __init__(self, options: GraderOptions) -> None:
        self._options, schema = options, options.json_schema or {}
        # With a registry of its own, a `$ref` is never fetched.
        self._schema = jsonschema.validators.validator_for(schema)(schema, registry=Registry())

    def grade(self, problems: Sequence[Problem], responses: Sequence[str]) -> list[Grade]:
        return [
            self._grade(each.reference, after_thinking(text)) for each, text in zip(problems, responses, strict=True)
        ]

    def _grade(self, gold: Any, reply: str) -> Grade:
        if gold is None and not self._options.json_schema:
            return Grade.excuse("unusable", "no gold answer")
        if isinstance(gold, str) and gold in (reply, parsed(reply)):
            return Grade.of("correct")
        gold = spelt if isinstance(gold, str) and (spelt := parsed(gold)) is not MISSING else gold
        nothing = dict.fromkeys([*gold, NO_EXTRA_FIELDS], 0.0) if isinstance(gold, dict) else {}
        if (given := find_json(reply, type(gold))) is MISSING:
            return Grade("wrong", 0.0, "no valid JSON", parts=nothing)
        if fault := self._schema_fault(given):
            return Grade("wrong", 0.0, fault, parts=nothing)
        reward = 1.0 if gold is None else share_right(gold, given, self._options)
        if not isinstance(gold, dict) or not isinstance(given, dict):
            return Grade("correct" if reward == 1 else "wrong", reward, parts=nothing)
        shares = _field_shares(gold, given, self._options)
        parts = {field: shares.get(field, 1.0) for field in gold}
        extra = [field for field in shares if field not in gold]
        faults = {"wrong": [field for field, share in parts.items() if share < 1], "extra": extra}
        detail = "; ".join(f"{fault}: {', '.join(fields)}" for fault, fields in faults.items() if fields)[:200]
        return Grade(
            "correct" if reward == 1 else "wrong", reward, detail, parts=parts | {NO_EXTRA_FIELDS: float(not extra)}
        )

    def _schema_fault(self, given: Any) -> str | None:
        try:
            fault = jsonschema.exceptions.best_match(self._schema.iter_errors(given))
        except Unresolvable as error:
            raise InputError(f"rewards.json_schema refers to {error.ref}, which is not in it. Paste it in.") from None
        except RecursionError:
            return "nested too deeply"
        return f"it breaks the schema at {fault.json_path}: {fault.message}"[:200] if fault else None


def share_right(gold: Any, given: Any, options: GraderOptions) -> float:
    """Each field or item counts equally, and one that the gold lacks counts as wrong.

    One that both leave empty does not count, or a sparse record would be mostly right with nothing in it.
    """
    if isinstance(gold, dict) and isinstance(given, dict):
        shares = list(_field_shares(gold, given, options).values())
        return sum(shares) / len(shares) if shares else 1.0
    if isinstance(gold, list) and isinstance(given, list):
        return _share_of_items(gold, given, options)
    if isinstance(gold, str) and isinstance(given, str):
        return float(text_key(gold, options.ignore_case) == text_key(given, options.ignore_case))
    return float(gold == given and isinstance(gold, bool) == isinstance(given, bool))


def _field_shares(gold: dict[str, Any], given: dict[str, Any], options: GraderOptions) -> dict[str, float]:
    pairs = {field: (gold.get(field), given.get(field)) for field in gold | given}
    return {field: share_right(*pair, options) for field, pair in pairs.items() if not _is_empty(pair)}


def _share_of_items(gold: list[Any], given: list[Any], options: GraderOptions) -> float:
    if options.ordered_lists:
        pairs = [pair for pair in zip_longest(gold, given, fillvalue=MISSING) if not _is_empty(pair)]
        return sum(share_right(*pair, options) for pair in pairs) / len(pairs) if pairs else 1.0
    gold, given = ([item for item in items if not _is_empty(item)] for items in (gold, given))
    right = best_pairing(gold, given, partial(share_right, options=options))
    return right / max(len(gold), len(given)) if gold or given else 1.0


def _is_empty(value: Any) -> bool:
    """Whether it holds nothing but nulls and blank text. 0 and false are values."""
    waiting = [value]  # not by recursion, as a response may nest without end
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict | list | tuple):
            waiting += value.values() if isinstance(value, dict) else value
        elif value is not None and not (isinstance(value, str) and not value.strip()):
            return False
    return True


def best_pairing(gold: list[Any], given: list[Any], share: Callable[[Any, Any], float]) -> float:
    """The sum of shares when the items are paired in the best way."""
    from scipy.optimize import linear_sum_assignment

    shares = [[share(wanted, item) for item in given] for wanted in gold]
    pairs = zip(*linear_sum_assignment(shares, maximize=True), strict=True) if gold and given else ()
    return sum(shares[row][column] for row, column in pairs)


def find_json(reply: str, wanted: type) -> Any:
    """The whole reply, its last code block, or its last value of the wanted type."""
    text = reply if parsed(reply) is not MISSING else last_fenced(reply, "json") or reply
    if (whole := parsed(text)) is not MISSING:
        return whole
    values = json_values(text)
    return ([value for value in values if isinstance(value, wanted)] or values or [MISSING])[-1]


def json_values(text: str) -> list[Any]:
    """The objects and lists that stand in a text. Nothing counts in a text with broken JSON."""
    values, at = [], 0
    while opening := OPENING.search(text, at):
        try:
            value, at = DECODER.raw_decode(text, opening.start())
            values.append(value)
        except (ValueError, RecursionError):
            if not opening[0][-1].isalnum():  # unlike `[1st]` or `[note]`, it was meant as JSON
                return []
            at = opening.end()
    return values


def parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return DECODER.decode(text)
    return MISSING
