import numpy as np
import pytest

from nudgeflow.config.pipeline import GateSettings
from nudgeflow.evaluation.gate import Evidence, Trial, Wealth, decide, error_share, pair_results
from nudgeflow.evaluation.scores import choose_stage

DEFAULT = GateSettings()


def pair(gained, lost, same):
    outcomes = [(1.0, 0.0)] * gained + [(0.0, 1.0)] * lost + [(1.0, 1.0)] * same
    sides = ("candidate", "incumbent")
    return {side: {f"p{row}": both[n] for row, both in enumerate(outcomes)} for n, side in enumerate(sides)}


def judge(rows, settings=DEFAULT, **trial):
    return decide(settings, Trial(rows, **trial), Evidence(error=error_share(settings.confidence, 1)))


def test_there_are_three_outcomes():
    better, same, worse = judge(pair(30, 5, 165)), judge(pair(0, 0, 200)), judge(pair(5, 30, 165))
    assert (better.outcome, better.gain["delta"], better.objection) == ("better", 0.125, None)
    assert (same.outcome, same.gain["interval"]) == ("undecided", [-0.01, 0.01])
    assert (worse.outcome, worse.objection) == ("worse", "it is worse")


@pytest.mark.parametrize("counts", [(10, 0, 0), (6, 4, 90), (4, 6, 90), (0, 0, 0)])
def test_it_says_when_the_rows_are_too_few(counts):
    judgement = judge(pair(*counts))
    assert judgement.outcome == "undecided"
    assert "too few" in judgement.objection


def test_evidence_adds_up_over_looks():
    first = judge(pair(10, 4, 86))
    second = decide(DEFAULT, Trial(pair(24, 8, 168)), first.evidence)
    assert (first.outcome, judge(pair(24, 12, 164)).outcome, second.outcome) == ("undecided", "undecided", "better")
    assert second.evidence.over_incumbent.log == pytest.approx(judge(pair(34, 12, 254)).evidence.over_incumbent.log)


@pytest.mark.parametrize("margin", [-0.5, 0.0, 0.2])
def test_a_model_at_the_margin_expects_to_keep_its_wealth(margin):
    chance = (1 + margin) / 2  # of a win, against a loss
    won, lost = (np.exp(Wealth().after([gain], margin).log) for gain in (1, -1))
    assert chance * won + (1 - chance) * lost == pytest.approx(1)


def test_all_attempts_share_one_budget():
    assert sum(error_share(0.95, attempt) for attempt in range(1, 10_001)) == pytest.approx(0.05 * 10_000 / 10_001)


def test_problems_that_either_model_trained_on_do_not_count():
    judgement = judge(pair(30, 0, 170), trained_on={f"p{row}" for row in range(30)} | {"elsewhere"})
    assert (judgement.outcome, judgement.gain["problems"]) == ("undecided", 170)


def test_the_rows_of_a_group_are_one_piece_of_evidence():
    one_customer = {f"p{row}": "customer" for row in range(30)}
    assert judge(pair(30, 0, 170)).outcome == "better"
    assert judge(pair(30, 0, 170), groups=one_customer).outcome == "undecided"


def test_the_gain_must_exceed_min_gain():
    assert judge(pair(30, 5, 165), GateSettings(min_gain=0.1)).outcome == "undecided"


def test_a_guard_set_blocks_only_past_its_margin():
    rows, guards = pair(30, 5, 165), {"svamp": pair(0, 3, 97)}
    assert judge(rows, GateSettings(guards={"svamp": 0.05}), guards=guards).outcome == "better"
    blocked = judge(rows, GateSettings(guards={"svamp": 0.02}), guards=guards)
    assert blocked.outcome == "worse"
    assert "svamp" in blocked.objection


@pytest.mark.parametrize(("right", "outcome"), [(188, "worse"), (190, "undecided"), (200, "better")])
def test_a_model_must_beat_the_commonest_answer(right, outcome):
    commonest = {f"p{row}": float(row < 188) for row in range(200)}
    scores = {"candidate": {f"p{row}": float(row < right) for row in range(200)}}
    judgement = judge(scores | {"incumbent": dict.fromkeys(commonest, 0.0)}, commonest=commonest)
    assert judgement.outcome == outcome
    assert outcome == "better" or "commonest answer" in judgement.objection


def test_a_few_wins_and_no_loss_are_not_certainty():
    assert judge(pair(5, 0, 25), GateSettings(confidence=0.99)).outcome == "undecided"  # a sign test gives 1 in 32
    assert judge(pair(0, 0, 30), GateSettings(min_gain=-0.02)).outcome == "undecided"
    assert judge(pair(0, 0, 300), GateSettings(min_gain=-0.02)).outcome == "better"


def test_an_outage_cannot_carry_a_verdict():
    rows = pair(12, 0, 88)
    judgement = judge(rows | {"worst_case": {f"q{row}": (0.0, 1.0) for row in range(6)}})
    assert (judge(rows).outcome, judgement.outcome) == ("better", "undecided")
    assert "outage" in judgement.objection


@pytest.mark.parametrize(("rl", "shipped"), [([0, 1, 0], "sft"), ([0, 0, 0], "sft"), ([0, 1, 1], "rl:a")])
def test_rl_ships_only_if_it_is_ahead(rl, shipped):
    results = {"sft": [1, 0, 0], "rl:a": rl}
    rows = {stage: [{"id": str(n), "score": s} for n, s in enumerate(scores)] for stage, scores in results.items()}
    assert choose_stage(rows)["shipped"] == shipped


@pytest.mark.parametrize(
    ("gain", "likelier", "min_gain", "outcome"),
    [
        (0, 0.9, 0, "better"),
        (0, 0.5, 0, "undecided"),
        (-0.1, 0.9, 0, "worse"),  # what it writes is still checked
        (0.2, 0.1, 0, "better"),
        (0, 0.9, 0.01, "undecided"),
    ],
)
def test_on_free_text_a_likelier_reference_is_evidence_too(gain, likelier, min_gain, outcome):
    ours = [
        {"id": str(n), "score": 0.4 + gain, "reference_logprob": -9 if n < 100 * likelier else -11} for n in range(100)
    ]
    theirs = [{"id": str(n), "score": 0.4, "reference_logprob": -10} for n in range(100)]
    assert judge(pair_results(ours, theirs), GateSettings(min_gain=min_gain)).outcome == outcome


def test_two_bets_on_the_same_rows_share_the_error():
    wealth = Wealth().after([1] * 8, 0)
    alone, both = (Evidence(error=0.025, over_incumbent=wealth, by_likelihood=each) for each in (Wealth(), wealth))
    assert both.progress == pytest.approx(alone.progress)


def test_likelihood_does_not_promote_a_challenger_that_is_behind_in_every_small_batch():
    ours = [{"id": str(n), "score": 0.35 + 0.3 * (-1) ** n, "reference_logprob": -9} for n in range(10)]
    rows = pair_results(ours, [{"id": str(n), "score": 0.4, "reference_logprob": -10} for n in range(10)])
    judgement = judge(rows)
    for _ in range(10):
        judgement = decide(DEFAULT, Trial(rows), judgement.evidence)
    assert judgement.outcome == "undecided"
