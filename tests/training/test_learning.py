"""Whole phases on the tiny model."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
import sums
import torch
from safetensors.torch import load_file
from seeds import seed
from transformers import AutoModelForCausalLM

from nudgeflow.config.methods import PRESETS
from nudgeflow.config.model import LoraSettings, ModelSettings
from nudgeflow.errors import FatalError, InputError
from nudgeflow.explore.stream import Stream
from nudgeflow.sampling import respond
from nudgeflow.training import export_model


def weights(output):
    return load_file(output / "model" / "model.safetensors")


def accuracy(output, problems, samples=64):
    """The mean reward of unaided samples."""
    answers = respond(
        sums.TINY,
        sums.EXACT,
        output / "model",
        problems,
        max_new_tokens=28,
        samples=samples,
        temperature=1,
        seed=seed(),
    )
    pairs = [(problem, each.text) for problem, row in zip(problems, answers, strict=True) for each in row]
    return fmean(grade.reward for grade in sums.LastLineGrader().grade(*zip(*pairs, strict=True)))


@pytest.fixture(scope="module")
def few(problems):
    """So few that a short run gains much more than runs differ by."""
    return problems[:4]


@pytest.fixture(scope="module")
def before(sft, few):
    return accuracy(sft, few, samples=256)  # every test here subtracts it, so its noise must be small


def learn(method, grader, output, sft, few, steps=20, number=0, **settings):
    phase = sums.phase(method, steps, group_size=16, updates_per_step=2, learning_rate=4e-4, decay="linear", **settings)
    totals = sums.run_phase(replace(sums.job(output), seed=seed(number)), phase, few, sft, grader)
    return accuracy(output, few), totals


@pytest.mark.parametrize("method", ["grpo", "mintrl", "rrl", "nfpo", "tic-grpo", "refkl", "databc"])
def test_rl_raises_the_reward(method, tmp_path, sft, few, before):
    settings = {"explore": {"probability": 0.2}} if method == "rrl" else {}
    after, totals = learn(method, sums.LastLineGrader(), tmp_path, sft, few, **settings)
    assert after > before + 0.15
    assert (totals.get("interventions", 0) > 0) == (method == "mintrl")
    assert (totals.get("replays", 0) > 0) == (method == "rrl")


def test_an_algorithm_from_outside_learns(tmp_path, sft, few, before, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    outside = {"advantage": "examples.leave_one_out:LeaveOneOut"}
    after, _ = learn("grpo", sums.LastLineGrader(), tmp_path, sft, few, steps=30, **outside)
    assert after > before + 0.25


def test_the_same_run_with_shuffled_rewards_does_not(tmp_path_factory, sft, few, before):
    """One run may drift upwards by chance, so the bound is on a mean over seeds."""
    gains = []
    for number in range(4):
        grader = sums.ShuffledGrader(number)
        after, totals = learn("grpo", grader, tmp_path_factory.mktemp("control"), sft, few, steps=5, number=number)
        assert totals["updates"] > 4
        gains.append(after - before)
    assert fmean(gains) < 0.07


@pytest.mark.parametrize("method", [name for name in PRESETS if name != "dpo"])  # tests/general has its pairs
def test_every_preset_changes_the_weights(method, tmp_path, sft, problems):
    log = []
    phase = sums.phase(method, teacher="builtin:tiny" if method.startswith("opd") else None)
    sums.run_phase(sums.job(tmp_path, log), phase, problems, sft)
    assert any(not tensor.equal(weights(sft)[name]) for name, tensor in weights(tmp_path).items())
    assert max(metrics["sampler_gap"] for metrics in log) < 1e-4


@pytest.mark.parametrize("method", ["tic-grpo", "mintrl", "refkl"])
def test_bfloat16_keeps_float32_weights_and_a_small_gap(method, tmp_path, sft, problems):
    log = []
    sums.run_phase(sums.job(tmp_path, log, precision="bfloat16"), sums.phase(method), problems, sft)
    assert 0 < max(metrics["sampler_gap"] for metrics in log) < 0.03
    assert {tensor.dtype for tensor in weights(tmp_path).values()} == {torch.float32}


def test_lora_is_merged_into_the_sampler_and_the_output(tmp_path, sft, problems):
    log, model = [], ModelSettings(name="builtin:tiny", lora=LoraSettings(rank=4, modules=["q_proj", "down_proj"]))
    sums.run_phase(sums.job(tmp_path, log, model), sums.phase("grpo", 3, learning_rate=1e-3), problems, sft)
    assert max(metrics["sampler_gap"] for metrics in log) < 1e-4
    old, new = weights(sft), weights(tmp_path)
    assert old.keys() == new.keys()
    changed = [name for name in old if not old[name].equal(new[name])]
    assert {name.split(".")[-2] for name in changed} == {"q_proj", "down_proj"}
    assert torch.linalg.matrix_rank(new[changed[0]] - old[changed[0]], atol=1e-5) == 4


def test_an_unknown_lora_module_is_refused_with_the_choices(tmp_path, sft, problems):
    model = ModelSettings(name="builtin:tiny", lora=LoraSettings(modules=["query"]))
    with pytest.raises(InputError, match="q_proj"):
        sums.run_phase(sums.job(tmp_path, model=model), sums.phase("grpo"), problems, sft)


def test_an_export_is_a_plain_folder_with_the_stop_ids(tmp_path, sft):
    export_model(sums.TINY, sft / "model", tmp_path, "bfloat16")
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert (model.dtype, model.generation_config.eos_token_id) == (torch.bfloat16, [0])
    assert model.lm_head.weight.equal(weights(sft)["model.embed_tokens.weight"].bfloat16())


def test_a_non_finite_loss_stops_at_once(tmp_path, sft, problems):
    with pytest.raises(FatalError, match="At step 1 the loss is nan"):
        sums.run_phase(sums.job(tmp_path), sums.phase("grpo", loss="sums:not_a_number"), problems, sft)


def test_each_epoch_meets_every_problem_and_weights_set_the_mix(problems):
    stream = Stream(problems[:10], seed=seed(1))
    first, second = stream.take(10), stream.take(10)
    assert first != second
    assert {each.id for each in first} == {each.id for each in second} == {each.id for each in problems[:10]}
    mixed = [replace(each, dataset="big" if index else "small") for index, each in enumerate(problems)]
    assert sum(each.dataset == "small" for each in Stream(mixed, seed(1), {"big": 1, "small": 3}).take(40)) == 30


def test_the_manuals_example_runs(tmp_path, monkeypatch, capsys):
    pytest.importorskip("math_verify")
    manual = (Path(sums.__file__).parents[1] / "docs/guides/researcher.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(manual.partition("```python\n")[2].partition("```")[0], {})
    assert "step 3 of 3" in capsys.readouterr().out
    assert weights(tmp_path / "rl").keys() == weights(tmp_path / "sft").keys()
