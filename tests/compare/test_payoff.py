"""The contest's design. Its runs take hours, and are no test."""

import json

import numpy as np

from benchmarks.payoff import run as payoff
from benchmarks.payoff.tasks import _answer_only
from nudgeflow.config.training import Phase
from nudgeflow.problem import Problem


def test_every_arm_loads_and_gets_as_many_tries():
    for name, settings in payoff.PHASES.items():
        assert (Phase(**settings, steps=10).loss.kind == "imitation") == (name in payoff.SUPERVISED)
    for task in payoff.TASKS.values():
        assert set(task.arms) <= {*payoff.PHASES, *payoff.SUPERVISED}
        assert len(task.sft_rates) == len(task.rl_rates)
    assert payoff.TUNING_SEED not in payoff.SEEDS


def test_a_row_without_a_solution_keeps_only_its_question_and_answer():
    turns = ({"role": "user", "content": "2*3"}, {"role": "assistant", "content": "call"}, {"role": "tool"})
    bare = _answer_only(Problem("a", turns, answer="6", solution="2*3=6", reply="6"))
    assert (list(bare.messages), bare.answer, bare.has_target) == ([turns[0]], "6", False)


def test_the_interval_covers_both_seeds_and_problems():
    seeds_disagree = np.repeat([[0.3], [0.3], [-0.1]], 1000, axis=1)
    problems_disagree = np.repeat([[1, 1, 1, -1]], 3, axis=0)
    for gains in (seeds_disagree, problems_disagree):
        found = payoff.mean_with_interval(gains)
        assert found["interval"][0] < 0 < found["mean"]
    assert payoff.mean_with_interval(np.full((3, 50), 0.2))["interval"] == [0.2, 0.2]


def test_the_recorded_winners_were_chosen_on_validation():
    for result in json.loads(payoff.RESULTS.read_text()).values():
        means = {arm: np.mean(scores) for arm, scores in result["validation"].items()}
        assert means[result["best_supervised"]] == max(means[arm] for arm in means if arm in payoff.SUPERVISED)
        assert means[result["best_rl"]] == max(means[arm] for arm in means if arm not in payoff.SUPERVISED)
