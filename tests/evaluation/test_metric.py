import pytest

from nudgeflow.config.pipeline import GateSettings
from nudgeflow.config.rewards import RewardSettings
from nudgeflow.errors import InputError
from nudgeflow.evaluation.gate import Evidence, Trial, decide, pair_results
from nudgeflow.evaluation.intervals import bootstrap_interval
from nudgeflow.evaluation.scores import choose_stage, describe_choice, score_models
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade
from nudgeflow.rewards.metric import Metric

AWAY = None


def results(metric=None, kind="math", **rewards):
    """The first model is the incumbent."""
    grades = {
        model.replace("_", ":"): [Grade.excuse("error", "") if each is AWAY else Grade("wrong", each) for each in given]
        for model, given in rewards.items()
    }
    incumbent = next(iter(grades))
    problems = [Problem(str(row), "", kind=kind, dataset="mine") for row in range(len(grades[incumbent]))]
    return score_models(metric or Metric(), problems, grades, incumbent)


def scores(*arguments, **rewards):
    return [[row["score"] for row in rows] for rows in results(*arguments, **rewards).values()]


def verdict(**rewards):
    scored = results(**rewards)
    return decide(GateSettings(), Trial(pair_results(scored["final"], scored["champion"])), Evidence(error=0.025))


def test_an_outage_leaves_the_problem_out_for_all():
    assert scores(base=[AWAY, 0, 1], sft=[1, 1, 1], final=[1, 0.5, AWAY]) == [
        [None, 0, None],
        [None, 1, None],
        [None, 0.5, None],
    ]


def test_partial_credit_counts_unless_there_is_a_pass_mark():
    assert verdict(champion=[0.2] * 100, final=[0.9] * 100).outcome == "better"
    # More full marks, and a lower mean.
    assert verdict(champion=[0.9] * 100, final=[1] * 30 + [0] * 70).outcome == "worse"
    assert scores(Metric(pass_mark=0.8), final=[0.7 + 0.1, 0.79, 1]) == [[1, 0, 1]]


def test_only_a_reward_model_has_a_win_rate():
    own = Metric(rewards=RewardSettings(graders={"mine": "mine:grade"}))
    learnt = Metric(rewards=RewardSettings())
    rewards = {"base": [0.0, 0.2, 0.3], "final": [0.1, 0.2, 0.2]}
    assert scores(own, "dialogue", **rewards) == list(rewards.values())
    assert scores(learnt, "dialogue", **rewards) == [[0.5] * 3, [1, 0.5, 0]]
    dialogue = [Problem("", "", kind="dialogue", dataset="mine")]
    names = [own.name(dialogue, [0, 1]), own.name(dialogue, [0.5]), learnt.name(dialogue, [1])]
    assert [*names, Metric(0.5).name(dialogue, [1])] == ["accuracy", "mean reward", "win rate", "pass rate"]


def test_a_judge_that_stalls_on_wrong_answers_cannot_promote_their_model():
    champion = [1] * 40 + [0] * 40 + [1] * 920
    flattered = verdict(champion=champion, final=[AWAY] * 40 + [1] * 960)
    assert (flattered.outcome, flattered.gain["problems"]) == ("undecided", 960)
    assert flattered.gain["interval"][0] > 0
    assert "40 problems that the grader's outage left out" in flattered.objection
    assert verdict(champion=champion, final=[AWAY] * 3 + [1] * 997).outcome == "better"
    assert verdict(champion=[AWAY] * 40 + champion[40:], final=[AWAY] * 40 + [1] * 960).outcome == "better"


def test_the_best_stage_ships_and_sft_wins_a_tie():
    choice = choose_stage(results(sft=[1, 1, 0, 0], rl_a=[1, 0.5, 0, 1], rl_b=[1, 0, 0, AWAY]))
    assert (choice["shipped"], choice["rl_added"]["phase"], choice["rl_added"]["problems"]) == ("sft", "rl:a", 3)
    assert "RL added nothing: its best phase, rl:a, scores -16.7" in describe_choice(choice)
    assert choose_stage(results(sft=[0.1, 0.2], rl_a=[0.3, 0], rl_b=[0, 0]))["shipped"] == "sft"
    assert choose_stage(results(sft=[0, 0], rl_a=[0.1, 0.2], rl_b=[0.3, 0]))["shipped"] == "rl:b"
    for count, words in ((2, "RL is ahead, perhaps by chance:"), (40, "RL is ahead:")):
        assert words in describe_choice(choose_stage(results(sft=[0] * count, rl_a=[1] * count)))
    assert "rl_added" not in choose_stage(results(rl_a=[1], rl_b=[0]))
    with pytest.raises(InputError, match=r"export\.ship"):
        choose_stage(results(sft=[AWAY], rl_a=[1]))


def test_an_interval_over_many_distinct_scores_is_the_normal_one():
    values = [row / 999 for row in range(1000)]
    half_width = 1.96 * (1 / 12 / 1000) ** 0.5
    assert bootstrap_interval(values) == pytest.approx([0.5 - half_width, 0.5 + half_width], abs=1e-3)
