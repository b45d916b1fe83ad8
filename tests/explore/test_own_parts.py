"""The examples of a user's loss and judge, through the real loop."""

import json
from pathlib import Path

import pytest
from explore.scripted import SUM, phase

from nudgeflow.config.model import ModelSettings
from nudgeflow.errors import InputError
from nudgeflow.rewards.base import Grade
from nudgeflow.training import Job, train_rl

LOSS, JUDGE = "examples.cispo_loss:cispo", "examples.rambling_judge:RamblingJudge"


class Alternating:
    def grade(self, problems, responses):
        return [Grade.of("correct" if index % 2 else "wrong") for index in range(len(responses))]


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])

    def run(method, **settings):
        steps = []
        job = Job(model=ModelSettings(name="builtin:tiny"), output=tmp_path, report=lambda *step: steps.append(step[2]))
        small = {"steps": 2, "prompts_per_step": 2, "max_new_tokens": 16, "learning_rate": 1e-3}
        small["truncated"] = "grade"  # an untrained model never stops
        train_rl(job, phase(method, **small | settings), [SUM], Alternating())
        return steps

    return run


def test_a_users_loss_trains_with_its_options_and_its_metrics_are_logged(train):
    steps = train("grpo", loss={"path": LOSS, "options": {"cap": 1e-3}, "scales_with_advantage": True})
    assert [(step["updates"], step["capped_share"], step["grad_norm"] > 0) for step in steps] == [(2, 1, True)] * 2


def test_a_users_judge_writes_into_the_rollouts(train, tmp_path):
    steps = train("mintrl", explore={"judge": {"path": JUDGE, "options": {"max_characters": 0, "nudge": "Go.\n"}}})
    assert all(step["interventions"] and step["anchor_lift"] > 0 for step in steps)
    rollouts = map(json.loads, (tmp_path / "rollouts.jsonl").read_text().splitlines())
    assert {part["text"] for each in rollouts for part in each["segments"] if part["source"] == "corrector"} == {
        "Go.\n"
    }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": {"path": LOSS, "options": {"cup": 1}}}, "cup"),
        ({"loss": "pprint:pformat"}, "must return one number"),
        ({"explore": {"judge": {"path": JUDGE, "options": {"cup": 1}}}}, "cup"),
    ],
)
def test_a_part_that_does_not_fit_is_named(train, settings, message):
    with pytest.raises(InputError, match=message):
        train("mintrl", **settings)
