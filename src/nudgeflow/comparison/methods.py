"""Reads the methods to compare. Each becomes the `rl` block that it trains with, and any `sft` keys of its own."""

import json
import math
import re
from collections.abc import Sequence
from itertools import chain
from typing import Any

from nudgeflow.config.loading import parse_yaml
from nudgeflow.config.training import DEFAULT_PHASES
from nudgeflow.errors import InputError

OWN_SCHEDULE = "schedule"
BEFORE_RL = "sft"
VALIDATIONS = 5  # in a run, where the settings ask for none
NAMED = re.compile(r"([A-Za-z0-9][\w.+-]*)=(.*)", re.DOTALL)

Block = dict[str, Any]


def read_methods(texts: Sequence[str], rl: Block, steps: int) -> dict[str, Block]:
    """The methods by name. `rl` is the workspace's block, and `steps` the length of a single phase that gives none."""
    methods: dict[str, Block] = {}
    for text in chain.from_iterable(map(_expand_sweep, texts)):
        given_name, value = named.groups() if (named := NAMED.fullmatch(text)) else (None, text)
        parsed = parse_yaml(value, f"The method {text!r}")
        block = rl | _own_keys(parsed, rl, text)
        name = given_name or _default_name(parsed, block["phases"])
        if name in methods or (name == BEFORE_RL and "sft" not in block):
            raise InputError(f"The name {name!r} is taken. Give {text!r} its own, as in 'other={value}'.")
        default_steps = {"steps": steps} if len(block["phases"]) == 1 else {}
        # A phase's name seeds it. Named by position, all methods see the problems in one order, for a paired test.
        phases = [
            {"name": str(position), **default_steps, **phase} for position, phase in enumerate(block["phases"], 1)
        ]
        if not steps and default_steps and "steps" not in block["phases"][0]:
            raise InputError("rl.phases is empty, so the methods have no length. Give --steps.")
        length = steps or sum(phase.get("steps", 0) for phase in phases)
        every = block.get("validate_every") or math.ceil(length / VALIDATIONS) or None
        methods[name] = block | {"validate_every": every, "phases": phases}
    return methods


def _expand_sweep(text: str) -> list[str]:
    """`sft.epochs=[1, 2]` stands for `epochs-1={sft: {epochs: 1}}` and `epochs-2={sft: {epochs: 2}}`."""
    if not (sweep := re.fullmatch(r"sft\.([a-z_]+)=(.*)", text, re.DOTALL)):
        return [text]
    parsed = parse_yaml(sweep[2], f"The method {text!r}")
    if isinstance(parsed, dict) or (isinstance(parsed, list) and any(isinstance(each, dict) for each in parsed)):
        return [text]  # only a name
    if not (values := parsed if isinstance(parsed, list) else [parsed]):
        raise InputError(f"{text} has no value to try. List some, as in 'sft.epochs=[1, 2, 4]'.")
    key, not_in_names = sweep[1], r"[^\w.+-]"
    return [f"{key}-{re.sub(not_in_names, '', str(value))}={json.dumps({'sft': {key: value}})}" for value in values]


def _own_keys(parsed: Any, rl: Block, text: str) -> Block:
    match parsed:
        case str() if parsed == BEFORE_RL:
            return {"sft": {}, "phases": []}
        case {"sft": dict()} if not parsed.get("phases"):
            return parsed | {"phases": []}
        case str() if parsed == OWN_SCHEDULE:
            keys = {"phases": rl.get("phases", DEFAULT_PHASES)}
        case str():
            keys = {"phases": [{"method": "grpo", "loss": parsed} if ":" in parsed else {"method": parsed}]}
        case {"phases": _}:
            keys = parsed
        case _:
            keys = {"phases": parsed if isinstance(parsed, list) else [parsed]}
    if not (isinstance(phases := keys["phases"], list) and phases and all(isinstance(each, dict) for each in phases)):
        raise InputError(
            f"The method {text!r} has no phases. Write a preset, as in grpo; a phase, as in "
            "'fast={method: grpo, learning_rate: 1e-4}'; or a list of phases, each with its method and steps."
        )
    return keys


def _default_name(parsed: Any, phases: list[Block]) -> str:
    if isinstance(parsed, str):
        return parsed.rpartition(":")[2]
    return "+".join(str(phase.get("method")) for phase in phases) or BEFORE_RL
