"""Reads params.yaml, applies `--set`, and explains whatever is wrong before any work starts."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML, YAMLError

from nudgeflow.config.settings import Settings
from nudgeflow.errors import InputError

RECIPES = Path(__file__).with_name("recipes")


def recipe_file(name: str) -> Path:
    recipes = {path.stem: path for path in sorted(RECIPES.glob("*.yaml"))}
    if name not in recipes:
        raise InputError(f"There is no recipe {name!r}. {suggest(name, recipes)}")
    return recipes[name]


def read_params(path: Path, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """The file's values with each KEY=YAML applied, not yet validated."""
    params = parse_yaml(path.read_bytes(), path.name)
    if not isinstance(params, dict):
        raise InputError(f"{path.name} must hold `key: value` lines. `nudgeflow init DIR` writes an example.")
    for override in overrides:
        apply_override(params, override)
    return params


def parse_settings(params: dict[str, Any]) -> Settings:
    try:
        return Settings.model_validate(params)
    except ValidationError as error:
        faults = _most_specific(error.errors(), params)
        lines = [f"  {place or 'settings'}: {_explain(fault)}" for place, fault in faults.items()]
        raise InputError("\n".join(["Correct these settings, in params.yaml or --set:", *lines])) from error


def parse_yaml(text: str | bytes, place: str) -> Any:
    # The parser that DVC uses, so both read the same values: 1e-5 is a number, and a repeated key is an error.
    try:
        return YAML(typ="safe").load(text)
    except (YAMLError, ValueError) as error:
        line = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise InputError(f"{place}{line}: {getattr(error, 'problem', error)}. Correct the YAML.") from error


def suggest(wrong: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    nearest = difflib.get_close_matches(wrong, choices, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."


def apply_override(params: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    parts = re.sub(r"\[(-?\d+)\]", r".\1", key.strip()).split(".")
    if not equals or not all(parts):
        raise InputError(f"--set {override}: write KEY=VALUE, as in --set data.train=mine or rl.phases.0.steps=20.")
    node: Any = params
    for part in parts[:-1]:
        slot = _slot(node, part, key)
        child = node.get(slot) if isinstance(node, dict) else node[slot]
        # A copy, because YAML anchors may share one block between several keys.
        is_rl_off = node is params and slot == "rl" and child in ("off", False)  # one key must not turn it on
        node[slot] = child.copy() if isinstance(child, dict | list) else {"phases": []} if is_rl_off else {}
        node = node[slot]
    node[_slot(node, parts[-1], key)] = parse_yaml(text, f"--set {key}")


def _slot(node: dict[str, Any] | list[Any], part: str, key: str) -> Any:
    if isinstance(node, dict):
        return part
    if not re.fullmatch(r"-?\d+", part) or not -len(node) <= int(part) < len(node):
        raise InputError(f"--set {key}: {part!r} is no position in a list of {len(node)}. The first is 0, the last -1.")
    return int(part)


def _most_specific(faults: list[ErrorDetails], params: dict[str, Any]) -> dict[str, ErrorDetails]:
    """One fault for each place. A union reports one for each of its members, of which the deepest says most."""
    places: dict[str, ErrorDetails] = {}
    for fault in faults:
        place = _place(fault, params)
        inherited = re.sub(r"^rl\.phases\.\d+", "rl", place) in places  # a phase repeats the faults of `rl`
        if not inherited:
            places.setdefault(place, fault)
    return {place: fault for place, fault in places.items() if not any(p.startswith(f"{place}.") for p in places)}


def _place(fault: ErrorDetails, params: dict[str, Any]) -> str:
    """The dotted key as the user would write it, without the names that Pydantic gives to union members."""
    node: Any = params
    parts = []
    for depth, part in enumerate(fault["loc"]):
        children = dict(enumerate(node)) if isinstance(node, list) else node if isinstance(node, dict) else {}
        if part in children or isinstance(part, int) or part in _keys_at(fault["loc"][:depth]):
            node = children.get(part)
            parts.append(str(part))
    return ".".join(parts)


def _explain(fault: ErrorDetails) -> str:
    if fault["type"] == "extra_forbidden":
        return f"unknown key. {suggest(str(fault['loc'][-1]), _keys_at(fault['loc'][:-1]))}"
    if fault["type"] == "missing":
        return "this key is required."
    message = fault["msg"].removeprefix("Value error, ").rstrip(".")
    if fault["type"] != "value_error" and not isinstance(fault["input"], dict | list):
        message += f", not {fault['input']!r}"
    return message if message.endswith("?") else f"{message}."


def _keys_at(location: Sequence[str | int]) -> list[str]:
    models: list[type[BaseModel]] = [Settings]
    for part in map(str, location):
        if fields := [model.model_fields[part] for model in models if part in model.model_fields]:
            models = [inner for field in fields for inner in _models_in(field.annotation)] or models
    return sorted({name for model in models for name in model.model_fields})


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)
