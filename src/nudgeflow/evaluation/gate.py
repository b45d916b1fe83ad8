"""Decides whether the candidate replaces the incumbent."""

import math
from collections.abc import Mapping, Sequence, Set
from typing import Literal, NotRequired, TypedDict

from nudgeflow.config.pipeline import GateSettings
from nudgeflow.evaluation.intervals import Difference, Scores, format_difference, paired_difference
from nudgeflow.evaluation.scores import Result, scores_by_id

HOLDOUT = "holdout"
AWAITING = "Awaiting approval"  # how the reason starts until a person has decided


class Decision(Difference):
    decision: Literal["promoted", "kept"]
    awaiting_approval: bool
    reason: str
    seen_in_training: int
    guards: dict[str, Difference]


class Pair(TypedDict):
    candidate: Scores
    incumbent: Scores
    # Problems that an outage left out, with the two scores that would be worst for the candidate.
    worst_case: NotRequired[Mapping[str, tuple[float, float]]]


def pair_results(candidate: Sequence[Result], incumbent: Sequence[Result]) -> Pair:
    worst_case = {}
    for ours, theirs in zip(candidate, incumbent, strict=True):
        own, rival = ours.get("own_score"), theirs.get("own_score")
        if own is not None or rival is not None:  # an outage that hit both favours neither
            worst_case[ours["id"]] = (own or 0.0, 1.0 if rival is None else rival)
    return {"candidate": scores_by_id(candidate), "incumbent": scores_by_id(incumbent), "worst_case": worst_case}


def decide(
    settings: GateSettings,
    holdout: Pair,
    guards: Mapping[str, Pair],
    trained_on: Set[str] = frozenset(),
    incumbent: str = "the champion",
    veto: str | None = None,
) -> Decision:
    """A paired bootstrap on the problems that neither model trained on. `veto` is a reason to refuse regardless."""

    def compare(pair: Pair) -> Difference:
        unseen = {problem: score for problem, score in pair["candidate"].items() if problem not in trained_on}
        return paired_difference(unseen, pair["incumbent"], settings.confidence)

    gain = compare(holdout)
    guarded = {name: compare(guards[name]) for name in settings.guards}
    objection = veto or _object_to_gain(settings, gain) or _object_to_guards(settings, guarded)
    if not objection and (doubtful := sum(len(pair.get("worst_case", ())) for pair in (holdout, *guards.values()))):
        # A judge may be slow on just the wrong answers, and leaving those out would flatter their model.
        worst = {name: compare(_at_worst(guards[name])) for name in settings.guards}
        if _object_to_gain(settings, compare(_at_worst(holdout))) or _object_to_guards(settings, worst):
            objection = f"the {doubtful} problems that the grader's outage left out could change that verdict"
    evidence = (
        f"the new model scores {format_difference(gain)} points against {incumbent} "
        f"on {gain['problems']} holdout problems ({100 * settings.confidence:g}% interval)"
    )
    awaiting = settings.require_approval and not objection
    passed = AWAITING if awaiting else "Promoted"
    return {
        **gain,
        "decision": "kept" if objection or awaiting else "promoted",
        "awaiting_approval": awaiting,
        "reason": f"Not promoted: {evidence}; {objection}." if objection else f"{passed}: {evidence}.",
        "seen_in_training": sum(problem in trained_on for problem in holdout["candidate"]),
        "guards": guarded,
    }


def _at_worst(pair: Pair) -> Pair:
    doubtful = pair.get("worst_case", {})
    return {
        "candidate": {**pair["candidate"], **{problem: scores[0] for problem, scores in doubtful.items()}},
        "incumbent": {**pair["incumbent"], **{problem: scores[1] for problem, scores in doubtful.items()}},
    }


def _object_to_gain(settings: GateSettings, gain: Difference) -> str | None:
    low, high = gain["interval"]
    if gain["problems"] < settings.min_problems:
        return f"holdout is too small to tell, as gate.min_problems is {settings.min_problems}"
    if low > settings.min_gain:
        return None
    if gain["delta"] > settings.min_gain:
        # An interval narrows with the square root of the number of problems.
        needed = math.floor(gain["problems"] * ((gain["delta"] - low) / (gain["delta"] - settings.min_gain)) ** 2) + 1
        return f"holdout is too small to tell such a gain from chance, which takes roughly {needed} problems or more"
    if high < 0:
        return "it is worse"
    no_gain = f"that is no gain above {100 * settings.min_gain:g} points" if settings.min_gain else "that is no gain"
    return f"{no_gain}, though holdout is too small to rule one out" if high > settings.min_gain else no_gain


def _object_to_guards(settings: GateSettings, guarded: Mapping[str, Difference]) -> str | None:
    for name, margin in settings.guards.items():
        if not guarded[name]["problems"]:
            return f"the guard set {name} has no usable problem"
        if guarded[name]["delta"] < -margin:
            return f"on {name} it scores {format_difference(guarded[name])}, past the margin of {100 * margin:g} points"
    return None
