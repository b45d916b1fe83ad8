"""The test on a canary's ratings, and its place in the gate."""

import numpy as np
import pytest
from seeds import seed

from nudgeflow.config.pipeline import GateSettings
from nudgeflow.evaluation.canary import WRONG_WITHDRAWALS, LiveEvidence
from nudgeflow.evaluation.gate import Evidence, Trial, decide
from nudgeflow.evaluation.succession import Contender, Ledger, ScoredSets, judge_round
from nudgeflow.feedback.records import Answer, Assignment, trial_name, trials_of
from nudgeflow.problem import Problem

TRIALS = 200


def ratings(rng, count, gain, share=0.2, level=0.6):
    sides = rng.random(count) < share
    return list(zip(sides, [share] * count, rng.random(count) < level + gain * sides, strict=True))


def judged(live, error=0.025):
    even = {str(row): 1.0 for row in range(40)}
    trial = Trial({"candidate": even, "incumbent": even}, live=LiveEvidence.of(live))
    return decide(GateSettings(), trial, Evidence(error=error)).outcome


def test_equal_versions_are_seldom_told_apart_though_the_traffic_drifts():
    rng, drift = np.random.default_rng(seed()), np.linspace(0.2, 0.9, 2000)
    found = [LiveEvidence.of(ratings(rng, 2000, 0, level=drift)) for _ in range(TRIALS)]
    assert np.mean([each.log_wealth >= -np.log(0.025) for each in found]) <= 0.05
    assert np.mean([each.is_worse for each in found]) <= 1.5 * WRONG_WITHDRAWALS


@pytest.mark.parametrize(("gain", "outcome"), [(0.15, "better"), (-0.15, "worse")])
def test_ratings_decide_where_the_rows_cannot(gain, outcome):
    assert judged([]) == "undecided"
    assert judged(ratings(np.random.default_rng(seed()), 5000, gain)) == outcome


@pytest.mark.parametrize("thumb", [0, 1])
@pytest.mark.parametrize(("gain", "outcome"), [(0.2, "better"), (-0.2, "worse")])
def test_users_who_give_one_kind_of_thumb_still_decide(thumb, gain, outcome):
    live = ratings(np.random.default_rng(seed()), 10_000, gain)
    assert judged([each for each in live if each[2] == thumb]) == outcome


def after_a_round(trials, ledger=None):
    """No row can tell the three models apart."""
    champion, canary, newest = (Contender(name, name) for name in ("champion", "canary", "newest"))
    rows = [Problem(str(row), "") for row in range(40)]
    results = {each.name: [{"id": row.id, "score": 1.0} for row in rows] for each in (champion, canary, newest)}
    trials = {trial_name("champion", name): live for name, live in trials.items()}
    scored = ScoredSets({"holdout": rows}, {"holdout": results}, trials)
    held = judge_round(GateSettings(), scored, ledger or Ledger(), champion, [canary], newest)
    assert held.challengers[0].judgement.outcome == "undecided"
    return held.ledger


@pytest.mark.parametrize(("liked", "goes_on"), [(102, "newest"), (121, "canary")])
def test_a_canary_that_leads_by_luck_gives_way_to_the_newest_model(liked, goes_on):
    sides = (False, 100), (True, liked)  # of 200 each, spread evenly
    live = [(side, 0.5, (row + 1) * ups // 200 - row * ups // 200) for row in range(200) for side, ups in sides]
    assert after_a_round({"canary": live}).challenge.model == goes_on


@pytest.mark.parametrize("rated", ["canary", "an earlier one"])
def test_a_canary_that_has_hardly_been_rated_gets_one_more_run(rated):
    trials = {rated: [(False, 0.5, 1.0), (True, 0.5, 1.0)]}
    ledger = after_a_round(trials)
    assert ledger.challenge.model == "canary"
    assert after_a_round(trials, ledger).challenge.model == "newest"


def test_without_a_canary_the_newest_model_is_the_challenger():
    assert after_a_round({}).challenge.model == "newest"


def test_a_gain_must_pass_the_margin():
    live = ratings(np.random.default_rng(seed()), 20_000, 0.1)
    assert LiveEvidence.of(live, min_gain=0.03).log_wealth > 5 > LiveEvidence.of(live, min_gain=0.15).log_wealth


def test_a_conversation_counts_once_by_its_first_rating():
    def rated(name, conversation, when, score):
        canary = Assignment(trial="a:b", share=0.5, is_challenger=conversation == "x")
        said = {"rated": when, "score": score, "canary": canary}
        return Answer(id=name, time="", conversation=conversation, messages=[], answer=None, **said)

    answers = [rated("1", "x", "3", 0), rated("2", "x", "2", 1), rated("3", "y", "1", 0.5), rated("4", "z", None, None)]
    assert trials_of(answers) == {"a:b": [(False, 0.5, 0.5), (True, 0.5, 1)]}
