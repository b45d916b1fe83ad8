"""Puts a round of the gate into words and figures, for the summary, the report and the registry."""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple, TypedDict

from nudgeflow.config.pipeline import GateSettings
from nudgeflow.evaluation.forgetting import listed
from nudgeflow.evaluation.gate import Outcome
from nudgeflow.evaluation.intervals import Difference, format_difference
from nudgeflow.evaluation.succession import Verdict

AWAITING = "Awaiting approval"  # how the reason starts until a person has decided
BY_HAND = "`nudgeflow promote VERSION --reason TEXT` promotes it without the gate"


class Changes(TypedDict):
    """What differs from the champion."""

    new_labels: list[str]
    corrected_rows: int
    classes_won: list[str]
    classes_lost: list[str]


class Decision(Difference):
    overall_delta: float | None  # over this run's rows and those of earlier runs
    outcome: Outcome
    decision: Literal["promoted", "kept"]
    awaiting_approval: bool
    is_challenger: bool
    reason: str
    guards: Mapping[str, Difference]
    changes: Changes


class Status(NamedTuple):
    """What the words depend on, besides the verdict."""

    rival: str  # as in "the champion (version 3)"
    is_promoted: bool
    is_challenger: bool
    is_awaiting: bool
    remark: str
    is_agreement: bool = False


def describe_verdict(
    settings: GateSettings, verdict: Verdict, changes: Changes, status: Status, is_new: bool
) -> Decision:
    judgement, (rival, is_promoted, is_challenger, awaiting, remark, is_agreement) = verdict.judgement, status
    gain, wealth = judgement.gain, judgement.evidence.over_incumbent
    overall = gain["delta"] if is_new else wealth.total_gain / max(wealth.rows, 1)
    if is_new:
        evidence = (
            f"the new model scores {format_difference(gain)} points against {rival} "
            f"on {gain['problems']} holdout problems ({100 * settings.confidence:g}% interval)"
        )
    else:
        evidence = (
            f"as the challenger it scores {100 * overall:+.1f} points against {rival} "
            f"on {wealth.rows:,} problems, {gain['problems']:,} of them new in this run"
        )
    if is_agreement:
        evidence += ", in agreement with the teacher's answers"
    if (likelier := judgement.evidence.by_likelihood).rows:
        evidence += f"; it finds the reference likelier on {(1 + likelier.total_gain / likelier.rows) / 2:.0%} of them"
    if any(judgement.evidence.live.conversations):
        evidence += f"; {judgement.evidence.live.describe()}"
    if is_promoted or awaiting:
        sentences = [f"{AWAITING if awaiting else 'Promoted'}: {evidence}.", *filter(None, [remark])]
    else:
        sentences = [f"Not promoted: {evidence}; {judgement.objection or 'another model passed too, and is ahead'}."]
    if is_challenger:
        sentences.append(f"It {'becomes' if is_new else 'stays'} the challenger, which the next new rows will test.")
    if told := "; ".join(_changes(changes)):
        sentences.append(f"What changed: {told}.")
    return {
        **gain,
        "overall_delta": overall,
        "outcome": judgement.outcome,
        "decision": "promoted" if is_promoted else "kept",
        "awaiting_approval": awaiting,
        "is_challenger": is_challenger,
        "reason": " ".join(sentences),
        "guards": judgement.guards,
        "changes": changes,
    }


def no_verdict(obstacle: str, changes: Changes) -> Decision:
    return {
        "delta": 0.0,
        "interval": [-1.0, 1.0],
        "problems": 0,
        "overall_delta": None,
        "outcome": "undecided",
        "decision": "kept",
        "awaiting_approval": False,
        "is_challenger": False,
        "reason": f"Not promoted: it cannot be compared fairly with the champion, as {obstacle}. {BY_HAND}.",
        "guards": {},
        "changes": changes,
    }


def _changes(changes: Changes) -> Iterator[str]:
    if changes["new_labels"]:
        yield f"new labels {listed(changes['new_labels'])}"
    if rows := changes["corrected_rows"]:
        yield f"{rows:,} corrected row{'s' * (rows > 1)}"
    if changes["classes_won"]:
        yield f"classes won {listed(changes['classes_won'])}"
    if changes["classes_lost"]:
        yield f"classes lost {listed(changes['classes_lost'])}"
