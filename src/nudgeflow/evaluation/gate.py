"""Decides whether one model is better than the incumbent, worse, or cannot be told from it yet.

It is a sequential test by betting. A wealth of 1 is bet on the model, row by row. If the model is no better, the wealth
is expected to shrink. So the chance that it ever grows by a factor of 1 / p is at most p, however often we look
(Ville's inequality).
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal, NotRequired, TypedDict

import numpy as np
from pydantic import BaseModel

from nudgeflow.config.pipeline import GateSettings
from nudgeflow.evaluation.canary import LiveEvidence
from nudgeflow.evaluation.intervals import Difference, Scores, format_difference, mean_gain
from nudgeflow.evaluation.scores import Result, scores_by_id

# The wealth is spread evenly over these shares to bet. Small ones find small gains, and large ones decide on few rows.
BETS = np.array([0.1, 0.2, 0.3, 0.4, 0.6, 0.9])
MOST_BEHIND = 0.03  # in chrF, for a model that is promoted on its likelihood

Outcome = Literal["better", "worse", "undecided"]


class Wealth(BaseModel, frozen=True):
    """The wealth after the rows so far: an e-value against the hypothesis that the model is no better."""

    rows: int = 0
    total_gain: float = 0.0
    log_by_bet: tuple[float, ...] = (0.0,) * len(BETS)

    def after(self, gains: Sequence[float], margin: float) -> "Wealth":
        """`gains` are independent differences of scores, from -1 to 1. The bet is that their mean exceeds `margin`."""
        payoffs = (np.array(gains) - margin) / max(1 + margin, 1e-9)  # a loss costs at most what was bet
        logs = np.array(self.log_by_bet) + np.log1p(np.outer(BETS, payoffs)).sum(axis=1)
        return Wealth(rows=self.rows + len(gains), total_gain=self.total_gain + sum(gains), log_by_bet=logs.tolist())

    @property
    def log(self) -> float:
        return float(np.logaddexp.reduce(self.log_by_bet) - np.log(len(BETS)))

    def rules_out_chance(self, error: float) -> bool:
        return self.log >= -np.log(error)


def error_share(confidence: float, attempt: int) -> float:
    """The significance level of the n-th model that is tested against one champion. They add up to 1 - confidence."""
    return (1 - confidence) / (attempt * (attempt + 1))


class Pair(TypedDict):
    candidate: Scores
    incumbent: Scores
    # Problems that an outage left out, with the two scores that would be worst for the candidate.
    worst_case: NotRequired[Mapping[str, tuple[float, float]]]
    # On free text: 1 where the candidate finds the reference likelier than the incumbent does, and -1 where less so.
    likelier: NotRequired[Scores]


class Evidence(BaseModel, frozen=True):
    """All that the rows so far say of one model against one champion."""

    error: float  # its share of the error budget
    over_incumbent: Wealth = Wealth()
    over_commonest: Wealth = Wealth()
    by_likelihood: Wealth = Wealth()
    live: LiveEvidence = LiveEvidence()  # of all its time as the canary

    @property
    def counts_likelihood(self) -> bool:
        """Not while what the model writes is well behind, over all the rows so far."""
        over = self.over_incumbent
        return self.by_likelihood.rows > 0 and over.total_gain > -MOST_BEHIND * over.rows

    @property
    def rows(self) -> int:
        return self.over_incumbent.rows + self.live.rows

    @property
    def total_gain(self) -> float:
        by_likelihood = [self.by_likelihood.total_gain] * self.counts_likelihood
        return max([self.over_incumbent.total_gain, *by_likelihood]) + self.live.total_gain

    @property
    def is_ahead(self) -> bool:
        """A canary keeps out models that have learnt from more ratings, so a lead that may be luck is not enough."""
        has_doubled = self.progress - math.log(self.error) >= math.log(2)
        return self.total_gain > 0 and (has_doubled or not self.live.rows)

    @property
    def progress(self) -> float:
        """The logarithm of how near it is to ruling out chance, which it does at 0.

        Two bets on the same rows each have half of the wealth. Live ratings are independent, so theirs multiplies it.
        """
        bets = [self.over_incumbent.log, *[self.by_likelihood.log] * self.counts_likelihood]
        on_rows = float(np.logaddexp.reduce(bets)) - math.log(2 if self.by_likelihood.rows else 1)
        return on_rows + self.live.log_wealth + math.log(self.error)


@dataclass(frozen=True)
class Trial:
    """One batch of results for a model, and for the incumbent."""

    rows: Pair  # none of them has been counted before
    guards: Mapping[str, Pair] = field(default_factory=dict)
    trained_on: Set[str] = frozenset()  # by either model
    groups: Mapping[str, str] = field(default_factory=dict)  # for the rows that are not independent of others
    commonest: Scores = field(default_factory=dict)  # of always giving the commonest answer
    veto: str | None = None  # a reason to refuse it whatever it scores
    live: LiveEvidence = field(default_factory=LiveEvidence)


@dataclass(frozen=True)
class Judgement:
    outcome: Outcome
    objection: str | None
    gain: Difference
    guards: dict[str, Difference]
    evidence: Evidence


def pair_results(candidate: Sequence[Result], incumbent: Sequence[Result]) -> Pair:
    worst_case, likelier = {}, {}
    for ours, theirs in zip(candidate, incumbent, strict=True):
        own, rival = ours.get("own_score"), theirs.get("own_score")
        if own is not None or rival is not None:  # an outage that hit both favours neither
            worst_case[ours["id"]] = (own or 0.0, 1.0 if rival is None else rival)
        if "reference_logprob" in ours and "reference_logprob" in theirs:
            likelier[ours["id"]] = float(np.sign(ours["reference_logprob"] - theirs["reference_logprob"]))
    scores: Pair = {"candidate": scores_by_id(candidate), "incumbent": scores_by_id(incumbent)}
    return scores | {"worst_case": worst_case, "likelier": likelier}


def decide(settings: GateSettings, trial: Trial, before: Evidence) -> Judgement:
    def compare(pair: Pair) -> Difference:
        return mean_gain(_gains(trial, pair["candidate"], pair["incumbent"]), settings.confidence)

    gain, guarded = compare(trial.rows), {name: compare(trial.guards[name]) for name in settings.guards}
    # A judge may be slow on just the wrong answers, and leaving those out would flatter their model.
    evidence = _add_evidence(settings, trial, _worst_case(trial.rows), before)
    guarded_at_worst = {name: compare(_worst_case(trial.guards[name])) for name in settings.guards}
    fault = trial.veto or _object_to_guards(settings, guarded) or _object_to_loss(settings, gain, evidence)
    doubt = _why_undecided(settings, evidence, guarded_at_worst)
    if doubt and not _why_undecided(settings, _add_evidence(settings, trial, trial.rows, before), guarded):
        doubtful = sum(len(pair.get("worst_case", ())) for pair in (trial.rows, *trial.guards.values()))
        doubt = f"the {doubtful} problems that the grader's outage left out could change that verdict"
    return Judgement("worse" if fault else "undecided" if doubt else "better", fault or doubt, gain, guarded, evidence)


def _gains(trial: Trial, candidate: Scores, rival: Scores) -> list[float]:
    """The mean gain of each group of rows, among those that neither model trained on."""
    by_group = defaultdict(list)
    for row, score in candidate.items():
        if row in rival and row not in trial.trained_on:
            by_group[trial.groups.get(row, row)].append(score - rival[row])
    return list(map(fmean, by_group.values()))


def _add_evidence(settings: GateSettings, trial: Trial, pair: Pair, before: Evidence) -> Evidence:
    gains, over_commonest = (_gains(trial, pair["candidate"], rival) for rival in (pair["incumbent"], trial.commonest))
    likelier = trial.rows.get("likelier", {}) if settings.min_gain <= 0 else {}  # it shows no margin in the score
    return Evidence(
        error=before.error,
        over_incumbent=before.over_incumbent.after(gains, settings.min_gain),
        over_commonest=before.over_commonest.after(over_commonest, min(settings.min_gain, 0)),
        by_likelihood=before.by_likelihood.after(_gains(trial, likelier, dict.fromkeys(likelier, 0)), 0),
        live=trial.live,
    )


def _worst_case(pair: Pair) -> Pair:
    doubtful = pair.get("worst_case", {})
    return {
        "candidate": {**pair["candidate"], **{problem: scores[0] for problem, scores in doubtful.items()}},
        "incumbent": {**pair["incumbent"], **{problem: scores[1] for problem, scores in doubtful.items()}},
    }


def _object_to_loss(settings: GateSettings, gain: Difference, evidence: Evidence) -> str | None:
    if gain["interval"][1] < min(settings.min_gain, 0):
        return "it is worse"
    if evidence.live.is_worse:
        return "its users rate it worse"
    over = evidence.over_commonest
    is_no_better = over.rows >= settings.min_problems and over.total_gain <= over.rows * min(settings.min_gain, 0)
    if is_no_better and _commonest_leads(settings, evidence):
        return "always giving the commonest answer scores as much. It needs more rows, or more training"
    return None


def _commonest_leads(settings: GateSettings, evidence: Evidence) -> bool:
    """Whether the commonest answer is harder to beat than the incumbent. A `min_gain` of -1 turns this test off."""
    over = evidence.over_commonest
    return settings.min_gain > -1 and over.rows > 0 and over.total_gain < evidence.over_incumbent.total_gain


def _why_undecided(settings: GateSettings, evidence: Evidence, guarded: Mapping[str, Difference]) -> str | None:
    if (rows := evidence.rows) < settings.min_problems:
        return f"{rows} independent rows are too few to tell, as gate.min_problems is {settings.min_problems}"
    if evidence.progress < 0:
        if evidence.total_gain > settings.min_gain * rows:
            return "these rows are too few to tell such a gain from chance"
        above = f" above {100 * settings.min_gain:g} points" if settings.min_gain else ""
        return f"that is no gain{above}, though these rows are too few to rule one out"
    if _commonest_leads(settings, evidence) and not evidence.over_commonest.rules_out_chance(evidence.error):
        return "these rows are too few to tell it from always giving the commonest answer"
    if empty := [name for name, gain in guarded.items() if not gain["problems"]]:
        return f"the guard set {empty[0]} has no usable problem"
    return _object_to_guards(settings, guarded)


def _object_to_guards(settings: GateSettings, guarded: Mapping[str, Difference]) -> str | None:
    for name, margin in settings.guards.items():
        if guarded[name]["delta"] < -margin:
            return f"on {name} it scores {format_difference(guarded[name])}, past the margin of {100 * margin:g} points"
    return None
