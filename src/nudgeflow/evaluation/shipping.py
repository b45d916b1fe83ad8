"""Chooses, on validation, which of SFT and the RL phases is exported."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from nudgeflow.evaluation.intervals import format_difference, paired_difference
from nudgeflow.evaluation.scores import Result, scores_by_id
from nudgeflow.rewards.base import ROUNDING
from nudgeflow.rewards.metric import best_of
from nudgeflow.system.errors import InputError


def choose_stage(results: Mapping[str, Sequence[Result]]) -> dict[str, Any]:
    """`results` are in the order of training. `rl_added` is the best phase's gain over SFT."""
    scores = {stage: scores_by_id(rows) for stage, rows in results.items()}
    if not all(scores.values()):
        raise InputError(
            "No problem of validation could be graded, so no stage can be chosen. "
            "Raise data.validation_share, check the problems with `nudgeflow grade`, or set export.ship to last."
        )
    values = {stage: list(by_id.values()) for stage, by_id in scores.items()}
    choice: dict[str, Any] = {"shipped": best_of(values), "validation": {s: fmean(v) for s, v in values.items()}}
    if "sft" in scores:
        phase = best_of({stage: each for stage, each in values.items() if stage != "sft"})
        choice["rl_added"] = {"phase": phase, **paired_difference(scores[phase], scores["sft"])}
        if choice["rl_added"]["delta"] <= ROUNDING:  # on a tie, RL has only had the chance to do harm unseen
            choice["shipped"] = "sft"
    return choice


def describe_choice(choice: Mapping[str, Any]) -> str:
    shipped = f"The weights of {choice['shipped']} are shipped, as no other stage scored higher on validation."
    if (added := choice.get("rl_added")) is None:
        return shipped
    evidence = (
        f"its best phase, {added['phase']}, scores {format_difference(added)} points against SFT "
        f"on those {added['problems']} problems"
    )
    if added["delta"] <= ROUNDING:
        return f"{shipped} RL added nothing: {evidence}."
    return f"{shipped} RL is ahead{'' if added['interval'][0] > 0 else ', perhaps by chance'}: {evidence}."
