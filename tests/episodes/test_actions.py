"""Action policies, from Python."""

import os
import signal
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import acting
import numpy as np
import pytest
import torch
from acting import ARM, ARM_MODEL, GRID, GRID_MODEL, SEEDS
from seeds import seed

from nudgeflow.algorithms import Batch
from nudgeflow.config.actions import ActionCodec
from nudgeflow.config.parts import GaeAdvantage
from nudgeflow.envs.gridworld import FORWARD, PICK_UP, Gridworld
from nudgeflow.envs.gym import GymEnvs
from nudgeflow.errors import InputError
from nudgeflow.models.actions import ActionChat
from nudgeflow.models.sample import Author
from nudgeflow.objectives.advantages import step_gae
from nudgeflow.training import PhaseInputs
from nudgeflow.training.actions import ActionTrainer
from nudgeflow.training.ranks import on_ranks


@pytest.fixture
def make_trainer(tmp_path):
    with ExitStack() as resources:
        yield lambda phase, gym=GRID, model=GRID_MODEL: ActionTrainer(
            acting.job(tmp_path, model=model), phase, SEEDS, None, resources, PhaseInputs(env=GymEnvs(gym))
        )


def weights(output):
    return (output / "model/model.safetensors").read_bytes()


def test_a_continuous_action_comes_back_within_half_a_bin_and_is_clipped_to_the_range():
    codec = ActionCodec(low=(-1, 0, 3), high=(1, 10, 3), bins=10, chunk=2)
    assert codec.encode([[-1, 9.99, 3], [0.05, 99, 3]]) == [0, 9, 0, 5, 9, 0]
    assert np.allclose(codec.decode([0, 9, 0, 5, 9, 0]), [[-0.9, 9.5, 3], [0.1, 9.5, 3]])


def test_gae_over_steps_by_hand():
    # The errors are 1 + .5 * 2 - 1 = 1, and 0 + .5 * 8 - 2 = 2.
    assert step_gae([1, 0], [1, 2], 8, GaeAdvantage(gamma=0.5, lam=0.5)) == [1 + 0.25 * 2, 2]


def test_no_held_out_layout_occurs_in_training():
    def layouts(env):
        return {(env.reset(seed=seed(n)), env.layout())[1] for n in range(400)}

    training, held_out = layouts(Gridworld()), layouts(Gridworld(layouts="held-out"))
    assert len(held_out) > 20 and len(training) > 100 and not training & held_out


@pytest.mark.parametrize(("shift", "changed"), [("textured", "image"), ("name_other", "instruction")])
def test_a_shift_changes_what_it_should_and_nothing_else(shift, changed):
    usual, shifted = (Gridworld(**options).reset(seed=seed(3))[0] for options in ({}, {shift: True}))
    assert [key for key in usual if not np.array_equal(usual[key], shifted[key])] == [changed]


@pytest.mark.parametrize(("gym", "model"), [(GRID, GRID_MODEL), (ARM, ARM_MODEL)], ids=["discrete", "continuous"])
@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["full", "lora"])
def test_sampler_and_trainer_give_the_log_probabilities_of_plain_transformers(make_trainer, gym, model, lora, tmp_path):
    trainer = make_trainer(acting.phase("ppo"), gym, type(model)(**dict(model) | {"lora": lora}))
    trainer.step(0)
    trainer.rollouts.sampler.update(trainer.policy, 1)
    trainer.policy.save(tmp_path / "model")
    episodes = [episode for [episode] in trainer.rollouts.collect(1, np.random.default_rng(seed()))]
    trained = trainer.learner.logprobs(trainer.policy, [each.samples[0] for each in episodes], 1.0)
    for episode, logprobs_T in list(zip(episodes, trained, strict=True))[:3]:
        turn = episode.turns[0]
        expected = acting.plain_logprobs(
            tmp_path / "model", turn.frame.instruction, turn.frame.pixels, list(turn.tokens)
        )
        assert len(expected) == model.codec.length
        torch.testing.assert_close([logprobs_T, torch.tensor(turn.logprobs)], [expected] * 2, atol=1e-4, rtol=0)


def test_equal_placeholders_with_other_images_are_neither_merged_nor_shared(make_trainer):
    trainer = make_trainer(acting.phase("ppo"), ARM, ARM_MODEL)
    [episode], *_ = trainer.rollouts.collect(0, np.random.default_rng(seed()))
    assert len(episode.samples) == len(episode.turns) == 3  # five steps, in chunks of two
    first, second = episode.samples[:2]
    one, other = trainer.learner.logprobs(trainer.policy, [first, replace(first, frame=second.frame)], 1.0)
    assert not torch.allclose(one, other, atol=1e-4)


def test_a_truncated_episode_is_bootstrapped_from_its_true_last_frame_and_an_action_has_one_ratio(make_trainer):
    trainer = make_trainer(acting.phase("ppo", advantage={"gamma": 0.5, "lam": 0}), ARM, ARM_MODEL)
    torch.manual_seed(seed())
    torch.nn.init.normal_(trainer.policy.value_head[-1].weight)
    [episode] = group = trainer.rollouts.collect(0, np.random.default_rng(seed()))[0]
    batch = Batch([group], 0, estimates=trainer.critic.estimate(group))
    samples = [each for [each] in trainer.advantages(batch)[0]]
    last = next(each for each in samples if each.frame is episode.turns[-1].frame)
    beyond = trainer.policy([replace(last, frame=episode.turns[-1].last_seen.frame)], 1.0, features=True).features_SH[
        0, 0
    ]
    assert last.value[1] == pytest.approx(episode.turns[-1].grade.reward + 0.5 * beyond.item(), abs=1e-4)

    # Each of six tokens is 5% likelier than before: within the clip one by one, but not as an action.
    moved = replace(last, old_T=last.old_T - 0.05, advantages_T=torch.ones(6), value=None)
    assert trainer.objective.loss([moved], trainer.objective.totals([moved])).loss.item() == pytest.approx(-1.2)


def test_the_value_loss_alone_trains_the_backbone(make_trainer):
    trainer = make_trainer(acting.phase("ppo"))
    torch.manual_seed(seed())
    torch.nn.init.normal_(trainer.policy.value_head[-1].weight, std=0.01)
    sample = replace(trainer.rollouts.collect(0, np.random.default_rng(seed()))[0][0].samples[0], value=(0.0, 1.0))
    trainer.objective.loss([sample], trainer.objective.totals([sample])).loss.backward()
    model = trainer.policy.network.model
    assert not model.lm_head.weight.grad.any()
    assert model.model.vision_tower.embeddings.patch_embedding.weight.grad.any()


@pytest.mark.parametrize("method", ["ppo", "refkl", "databc", "grpo", "nfpo", "gspo", "tic-grpo", "rft"])
def test_each_method_updates_an_action_policy(method, tmp_path, monkeypatch):
    def step(env, action, real=Gridworld.step):
        """Half of the episodes succeed. In the real task a random policy's may all fail, and teach nothing."""
        won = action == PICK_UP
        return real(env, action)[0], float(won), action in (FORWARD, PICK_UP), False, {"success": won}

    monkeypatch.setattr(Gridworld, "step", step)
    log, group = [], {} if method in ("ppo", "refkl", "databc") else {"group_size": 8}
    assert acting.run_phase(acting.job(tmp_path, log), acting.phase(method, 1, **group))["updates"]
    assert log[0]["grad_norm"] > 0 and log[0]["sampler_gap"] < 1e-4


def test_replay_repeats_a_prefix_of_actions_and_trains_only_on_the_rest(make_trainer):
    explore = {"probability": 1, "ramp_steps": 0, "warmup_steps": 0, "revisit": True}
    trainer = make_trainer(acting.phase("rrl", 9, explore=explore))
    failed = {each.problem.id: each for [each] in trainer.rollouts.collect(0, np.random.default_rng([trainer.seed, 0]))}
    trainer.rollouts.stream.taken[""] = 0
    assert trainer.step(0)["stored_prefixes"]
    for [episode] in trainer.rollouts.collect(1, np.random.default_rng(seed())):
        repeated = sum(turn.authors == (Author.REPLAY,) for turn in episode.turns)
        assert repeated and len(episode.samples) == len(episode.turns) - repeated
        assert np.array_equal(
            episode.turns[repeated].frame.pixels, failed[episode.problem.id].turns[repeated].frame.pixels
        )
    assert trainer.step(1)["replays"] == 8


def test_a_run_that_dies_in_the_middle_of_an_episode_resumes_to_the_same_weights(tmp_path):
    phase = acting.phase("databc", 4, guidance={"off_at": 1})
    acting.run_phase(acting.job(tmp_path / "whole"), phase, GRID.model_copy(update={"concurrency": 64}))
    log = []
    job = acting.job(tmp_path / "broken", log, checkpoints=tmp_path / "checkpoints", checkpoint_seconds=0)
    if not (child := os.fork()):
        step = Gridworld.step

        def die(env, action):
            if list(job.checkpoints.glob("step-*")) and env.room.step_count == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            return step(env, action)

        Gridworld.step = die
        try:
            acting.run_phase(job, phase)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    acting.run_phase(job, phase)
    assert 0 < len(log) < 4 and weights(job.output) == weights(tmp_path / "whole")


def test_the_episodes_do_not_depend_on_how_many_run_at_once(make_trainer):
    def actions(concurrency):
        trainer = make_trainer(acting.phase("ppo"), GRID.model_copy(update={"concurrency": concurrency}))
        return [
            [turn.tokens for turn in each.turns]
            for [each] in trainer.rollouts.collect(0, np.random.default_rng(seed()))
        ]

    assert actions(3) == actions(64)


def test_a_codec_that_does_not_match_is_refused(tmp_path):
    acting.run_phase(acting.job(tmp_path), acting.phase("ppo", 1))
    with pytest.raises(InputError, match=r"acts in 4 discrete actions.* but this run in 3 numbers"):
        acting.run_phase(acting.job(tmp_path / "next", model=ARM_MODEL), acting.phase("ppo"), ARM, start=tmp_path)
    with pytest.raises(InputError, match="The environment takes 3 numbers"):
        acting.run_phase(acting.job(tmp_path / "next"), acting.phase("ppo"), ARM)


def test_an_instruction_cannot_spell_a_placeholder():
    chat, pixels = ActionChat(GRID_MODEL), np.zeros((24, 24, 3), np.uint8)
    assert chat.observe("get <image> <|action|>", pixels)[0].count(1) == chat.observe("get", pixels)[0].count(1) == 9


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(InputError, match=r"pip install '\.\[actions\]'"):
        acting.run_phase(acting.job(tmp_path), acting.phase("ppo"))


@pytest.mark.slow
def test_two_ranks_match_one(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(acting.__file__).parent), prepend=os.pathsep)
    train, logs = partial(acting.run_phase, phase=acting.phase("refkl", guidance={"off_at": 1})), ([], [])
    train(acting.job(tmp_path / "one", logs[0]))
    on_ranks(train, acting.job(tmp_path / "two", logs[1], processes=2))
    assert [each["grad_norm"] for each in logs[1]] == pytest.approx([each["grad_norm"] for each in logs[0]], rel=1e-2)
