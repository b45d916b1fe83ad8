"""Programs against parts of the first release that have since been replaced."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np
import sums
import torch
from explore.scripted import SUM, WRONG, ScriptedEngine, ScriptedJudge, phase

from nudgeflow.config.rewards import RewardSettings
from nudgeflow.explore.intervention import InterventionExplorer
from nudgeflow.explore.judges import Verdict
from nudgeflow.explore.replay import ReplayExplorer
from nudgeflow.explore.rollout import Rollout, Source
from nudgeflow.models.chat import Chat
from nudgeflow.models.packing import Span
from nudgeflow.models.world import World
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade
from nudgeflow.rewards.reward_model import train_reward_model
from nudgeflow.sampling import Completion
from nudgeflow.stages.reward_model import resumable_steps
from nudgeflow.training.checkpoints import Checkpoints
from nudgeflow.training.credit import Example
from nudgeflow.training.learner import imitation
from nudgeflow.training.rl import RlTrainer

CHAT = Chat(sums.TINY)


def test_an_explorer_rolls_out_and_observes():
    settings, rng = phase("mintrl", explore={"reviews": 1}), np.random.default_rng(0)
    judge, engine = ScriptedJudge(lambda case: Verdict(1, "5+4=9\n")), ScriptedEngine(CHAT, WRONG, SUM.solution)
    explorer = InterventionExplorer(settings, engine, CHAT, settings.explore, judge)
    [[control, mixed]] = groups = explorer.roll_out([SUM], 7, rng)
    assert (CHAT.text(mixed.tokens), mixed.sources.count(Source.CORRECTOR), mixed.grade) == (SUM.solution, 6, None)
    control.grade, mixed.grade = Grade.of("wrong"), Grade.of("correct")
    metrics = explorer.observe(groups, 7, rng)
    assert (metrics["interventions"], metrics["rescue_rate"], mixed.policy_version) == (1, 1, 7)


def test_replay_asks_its_appraiser():
    settings = phase("rrl-generated", explore={"warmup_steps": 0})

    def appraise(spans):
        return [-(torch.arange(len(span)) - 3.0).abs() for span in spans]

    explorer = ReplayExplorer(settings, ScriptedEngine(CHAT, WRONG), CHAT, settings.explore, [SUM], appraise)
    explorer.observe(explorer.roll_out([SUM], 0, rng := np.random.default_rng(0)), 0, rng)
    assert CHAT.text(explorer.buffer.entries[SUM.id][0]["tokens"]) == WRONG[:3]


def test_the_trainers_parts_take_rollouts_examples_and_spans(tmp_path):
    with ExitStack() as resources:
        trainer = RlTrainer(
            sums.job(tmp_path), sums.phase("ppo", truncated="grade"), [SUM], sums.LastLineGrader(), resources
        )
        _, groups = trainer.collect(0, np.random.default_rng(0))
        examples, metrics = trainer.credit.assign(groups, 0)
        assert "value_loss" in metrics and examples[0][0].span.start == len(groups[0][0].prompt)
        assert trainer.updater.optimise(examples, 0, probe=Example.of(groups[0][0]))["sampler_gap"] < 1e-4

        rollout = Rollout(SUM, (5, 6), limit=28, policy_version=0)
        rollout.insert([20], Source.REPLAY)
        rollout.extend(Completion([30, 31], [float("nan")] * 2))
        example = replace(Example.of(rollout), advantages_T=torch.ones(2))
        gradients = []
        for terms in trainer.objective.terms([example], [example]), [imitation(trainer.policy, spans=[rollout.span])]:
            trainer.learner.accumulate(terms)
            gradients.append([each.grad.clone() for each in trainer.learner.parameters.values()])
        torch.testing.assert_close(*gradients)
        assert rollout.span == Span((5, 6, 20, 30, 31), 3)


def test_a_reward_model_trains_on_steps_that_the_caller_counts(tmp_path):
    settings = RewardSettings(reward_model={"name": "builtin:tiny", "train": {"batch_size": 2}})
    pairs = [Problem(str(n), f"Help {n}?", "dialogue", solution="Yes.", rejected="No!") for n in range(4)]
    steps, reported = partial(resumable_steps, Checkpoints(tmp_path / "checkpoints", "same", World()), 0), []
    for _ in range(2):  # the second time, no step is left
        train_reward_model(settings, pairs, [], tmp_path / "model", 0, lambda step, *_: reported.append(step), steps)
    assert reported == [1, 2]
