"""What rollouts earn in RL, and how checkpoints are scored."""

import pytest
import sums

from nudgeflow.rewards.base import Grade
from nudgeflow.rewards.metric import Metric
from nudgeflow.training import PhaseInputs, train_rl


class Scripted:
    """Gives each batch the next list of grades, repeated as far as needed."""

    def __init__(self, *batches):
        self.batches = iter(batches)

    def grade(self, problems, responses):
        grades = next(self.batches)
        return [grades[row % len(grades)] for row in range(len(problems))]


def step(tmp_path, problems, sft, grades, **settings):
    log = []
    sums.run_phase(sums.job(tmp_path, log), sums.phase("grpo", 1, **settings), problems, sft, Scripted(grades))
    return log[0]


@pytest.mark.parametrize(
    ("failure", "reward", "left_out"),
    [(Grade.of("error"), 0.5, 0), (Grade.of("unusable"), 0.5, 0), (Grade.excuse("timeout", ""), 1, 8)],
)
def test_a_graders_failure_counts_unless_it_is_an_outage(tmp_path, problems, sft, failure, reward, left_out):
    metrics = step(tmp_path, problems, sft, [Grade.of("correct"), failure], truncated="grade")
    assert (metrics["reward"], metrics["ungraded_rollouts"], metrics["updates"] > 0) == (reward, left_out, not left_out)


@pytest.mark.parametrize(
    ("settings", "reward", "left_out"), [({}, 0, 0), ({"truncated": "mask"}, None, 16), ({"truncated": "grade"}, 1, 0)]
)
def test_truncated_rollouts(tmp_path, problems, sft, settings, reward, left_out):
    cold = {"max_new_tokens": 3, "temperature": 0.1}  # so that none stops early by chance
    metrics = step(tmp_path, problems, sft, [Grade.of("correct")], **cold, **settings)
    assert (metrics["truncated_share"], metrics.get("reward"), metrics["ungraded_rollouts"]) == (1, reward, left_out)


@pytest.mark.parametrize(
    ("pass_mark", "rewards", "kept"),
    [
        (None, [(0.6, 0.6), (1, 0)], 0),
        (1.0, [(0.6, 0.6), (1, 0)], 1),
        (None, [(1, 0), (0.9, None)], 0),  # an outage hides the problem that both get wrong
    ],
)
def test_checkpoints_are_chosen_by_the_gates_metric_and_grader(tmp_path, problems, sft, pass_mark, rewards, kept):
    batches = [[Grade("wrong", each, excused=each is None) for each in batch] for batch in rewards]
    metric, grader = Metric(pass_mark, "grade"), Scripted(*batches)
    inputs = PhaseInputs(start=sft, validation=problems[-2:], metric=metric, validation_grader=grader)
    phase = sums.phase("grpo", 1, validate_every=1, keep="best")
    result = train_rl(sums.job(tmp_path), phase, problems[:-2], sums.LastLineGrader(), inputs)
    assert result["validation"]["kept_step"] == kept


def test_checkpoints_get_the_room_that_the_gate_gives(tmp_path, problems, sft):
    inputs = PhaseInputs(start=sft, validation=problems[-4:], metric=Metric(max_new_tokens=64))
    phase = sums.phase("grpo", 1, validate_every=1, max_new_tokens=3)
    grader = Scripted(*[[Grade.of("correct")]] * 2)
    assert train_rl(sums.job(tmp_path), phase, problems[:-4], grader, inputs)["validation"]["curve"]["score"] == [1, 1]
