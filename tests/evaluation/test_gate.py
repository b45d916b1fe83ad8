import numpy as np

from nudgeflow.config.pipeline import GateSettings
from nudgeflow.evaluation.gate import decide

DEFAULT = GateSettings()


def pair(gained, lost, same):
    outcomes = [(1.0, 0.0)] * gained + [(0.0, 1.0)] * lost + [(1.0, 1.0)] * same
    sides = ("candidate", "incumbent")
    return {side: {f"p{row}": both[n] for row, both in enumerate(outcomes)} for n, side in enumerate(sides)}


def test_a_clear_gain_is_promoted():
    decision = decide(DEFAULT, pair(30, 5, 165), {})
    assert (decision["decision"], decision["delta"]) == ("promoted", 0.125)
    assert decision["interval"][0] > 0
    assert "+12.5" in decision["reason"]


def test_an_identical_or_worse_model_is_not():
    same, worse = decide(DEFAULT, pair(0, 0, 200), {}), decide(DEFAULT, pair(5, 30, 165), {})
    assert (same["decision"], same["interval"]) == ("kept", [-0.01, 0.01])
    assert worse["decision"] == "kept"
    assert "worse" in worse["reason"]


def test_it_says_when_holdout_is_too_small():
    for holdout in (pair(10, 0, 0), pair(6, 4, 90), pair(4, 6, 90), pair(0, 0, 0)):
        decision = decide(DEFAULT, holdout, {})
        assert decision["decision"] == "kept"
        assert "too small" in decision["reason"]


def test_problems_that_either_model_trained_on_do_not_count():
    decision = decide(DEFAULT, pair(30, 0, 170), {}, trained_on={f"p{row}" for row in range(30)} | {"elsewhere"})
    assert (decision["decision"], decision["problems"], decision["seen_in_training"]) == ("kept", 170, 30)


def test_the_gain_must_exceed_min_gain():
    assert decide(GateSettings(min_gain=0.1), pair(30, 5, 165), {})["decision"] == "kept"


def test_a_guard_set_blocks_only_past_its_margin():
    guards = {"svamp": pair(0, 3, 97)}
    assert decide(GateSettings(guards={"svamp": 0.05}), pair(30, 5, 165), guards)["decision"] == "promoted"
    blocked = decide(GateSettings(guards={"svamp": 0.02}), pair(30, 5, 165), guards)
    assert blocked["decision"] == "kept"
    assert "svamp" in blocked["reason"]


def test_an_equal_model_is_seldom_promoted():
    rng = np.random.default_rng(0)
    draws = rng.multinomial(100, [0.1, 0.1, 0.8], size=300)
    assert sum(decide(DEFAULT, pair(*draw), {})["decision"] == "promoted" for draw in draws) <= 15


def test_a_few_wins_and_no_loss_are_not_certainty():
    assert decide(GateSettings(confidence=0.99), pair(5, 0, 25), {})["decision"] == "kept"  # a sign test gives 1 in 32
    assert decide(GateSettings(min_gain=-0.02), pair(0, 0, 30), {})["decision"] == "kept"
    assert decide(GateSettings(min_gain=-0.02), pair(0, 0, 300), {})["decision"] == "promoted"


def test_only_a_model_that_passes_awaits_approval():
    settings = GateSettings(require_approval=True)
    decisions = [decide(settings, holdout, {}) for holdout in (pair(30, 5, 165), pair(5, 30, 165))]
    assert [(each["decision"], each["awaiting_approval"]) for each in decisions] == [("kept", True), ("kept", False)]
