import itertools

import numpy as np
import pytest

from nudgeflow.config.rewards import RewardSettings
from nudgeflow.evaluation.intervals import bootstrap_interval, paired_difference, pass_at_k, wilson_interval
from nudgeflow.evaluation.scores import score_models, summarise
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade, settle
from nudgeflow.rewards.metric import Metric

MATH, DIALOGUE = Problem("a", "1+1", answer="2"), Problem("b", "Hello", kind="dialogue")
METRIC = Metric(rewards=RewardSettings())


def score(problem, grade, incumbent):
    grades = {"final": [settle(grade)], "champion": [settle(incumbent)]}
    return score_models(METRIC, [problem], grades, "champion")["final"][0]["score"]


def result(problem, value, **more):
    return {"id": problem, "score": value, "tokens": 10, "truncated": value == 0, **more}


@pytest.mark.parametrize("correct", [0, 1, 20, 50])
def test_wilson_interval_matches_scipy(correct):
    stats = pytest.importorskip("scipy.stats")
    assert wilson_interval(correct / 50, 50) == pytest.approx(
        stats.binomtest(correct, 50).proportion_ci(0.95, "wilson")
    )


def test_bootstrap_matches_resampling_problem_by_problem():
    rng = np.random.default_rng(1)
    values = rng.choice([-1.0, 0.0, 0.5, 1.0], 300)
    plain = np.quantile(rng.choice(values, (20_000, 300)).mean(axis=1), [0.025, 0.975])
    assert bootstrap_interval(values) == pytest.approx(plain, abs=0.006)
    assert bootstrap_interval(values) == bootstrap_interval(values[::-1])


def test_pairing_cancels_the_difficulty_of_problems():
    other = {str(index): float(index % 2) for index in range(200)}
    candidate = other | {str(index): 1.0 for index in range(0, 20, 2)} | {"only the candidate's": 0.0}
    difference = paired_difference(candidate, other)
    assert (difference["delta"], difference["problems"]) == (0.05, 200)
    assert 0 < difference["interval"][0] < 0.05 < difference["interval"][1] < 0.09


@pytest.mark.parametrize(("correct", "k"), [(0, 2), (2, 1), (2, 3), (4, 3), (6, 6)])
def test_pass_at_k_is_the_share_of_subsets_with_a_correct_sample(correct, k):
    subsets = list(itertools.combinations([True] * correct + [False] * (6 - correct), k))
    assert pass_at_k(6, correct, k) == pytest.approx(sum(map(any, subsets)) / len(subsets))


def test_an_outage_is_left_out_and_a_timeout_is_wrong():
    right = Grade("correct", 1.0)
    scores = [score(MATH, grade, right) for grade in (right, Grade("timeout", 0.0), Grade.excuse("error", "away"))]
    assert scores == [1.0, 0.0, None]
    assert score(MATH, Grade.of("error"), right) == 0
    summary = summarise([result(str(index), value) for index, value in enumerate(scores)])
    assert (summary["score"], summary["problems"], summary["left_out"]) == (0.5, 2, 1)
    assert summary["truncated"] == pytest.approx(1 / 3)


def test_dialogue_is_scored_by_wins_against_the_incumbent():
    ours = Grade("wrong", 0.3)
    rivals = [Grade("wrong", 0.2), Grade("wrong", 0.3), Grade("correct", 0.9), Grade.excuse("error", "away")]
    assert [score(DIALOGUE, ours, rival) for rival in rivals] == [1.0, 0.5, 0.0, None]
    assert [METRIC.name(each, []) for each in ([MATH], [DIALOGUE], [MATH, DIALOGUE])] == [
        "accuracy",
        "win rate",
        "score",
    ]


def test_sampled_answers_give_avg_and_pass_at_k():
    rows = [result("a", 1.0, sample_scores=[1.0, 0.0, 0.0, 0.0]), result("b", 0.0, sample_scores=[0.0] * 4)]
    sampled = {name: figures["score"] for name, figures in summarise(rows)["sampled"].items()}
    assert sampled == pytest.approx({"avg@4": 0.125, "pass@2": 0.25, "pass@4": 0.5})


def test_no_solved_sample_does_not_prove_that_none_can_be():
    rows = [result(str(row), 0.0, sample_scores=[0.0, 0.0], samples_truncated=row % 2 / 2) for row in range(20)]
    summary = summarise(rows)
    assert summary["sampled"]["pass@2"] == {"score": 0, "interval": [0, 0.1]}
    assert summary["sampled_truncated"] == 0.25
