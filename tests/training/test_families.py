"""Each family goes through SFT, RL and export, in full and with LoRA, and is compared with plain transformers."""

from pathlib import Path

import pytest
import sums
import torch
from families import FAMILIES
from peft import PeftModel
from plain_models import naive_logprobs
from safetensors.torch import load_file

from nudgeflow.config.model import ModelSettings
from nudgeflow.config.training import SftSettings
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.models.sample import Sample
from nudgeflow.models.world import World
from nudgeflow.training import export, export_model, train_sft
from nudgeflow.training.policy import Policy

SAMPLE = Sample.of(range(40, 60), range(70, 90))


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    return FAMILIES[request.param], FAMILIES[request.param].save(tmp_path_factory.mktemp("base"))


def stored(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["full", "lora"])
def test_it_trains_and_its_export_is_a_whole_model_of_its_family(family, lora, problems, tmp_path, monkeypatch):
    (kind, base), log = family, []
    monkeypatch.setattr(export, "SHARD_BYTES", 100_000)
    model = ModelSettings(name=str(base), lora=lora)
    train_sft(sums.job(tmp_path / "sft", model=model), SftSettings(learning_rate=1e-2, batch_size=4), problems[:8])
    phase = sums.phase(
        "refkl", max_new_tokens=8, prompts_per_step=2, group_size=2, updates_per_step=1, truncated="grade"
    )
    sums.run_phase(sums.job(tmp_path / "rl", log, model), phase, problems, tmp_path / "sft", sums.AlternatingGrader())
    assert all(step["sampler_gap"] < 1e-4 and step["grad_norm"] > 0 for step in log)
    export_model(model, tmp_path / "rl/model", out := tmp_path / "export", "float32")

    before, after = stored(base), stored(out)
    if kind is FAMILIES["Gemma 3"]:  # its SigLIP tower is exported under transformers 4's names
        before = {name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in before.items()}
    assert len(list(out.glob("*.safetensors"))) > 1
    assert {name: each.shape for name, each in after.items()} == {name: each.shape for name, each in before.items()}
    moved = {name for name in before if not before[name].equal(after[name])}
    assert not {name for name in moved if "vis" in name or "projector" in name}
    assert any("experts" in name for name in moved) == any("experts" in name for name in before)
    assert (out / "preprocessor_config.json").exists() == kind.has_tower

    with torch.no_grad():
        plain = naive_logprobs(kind.auto.from_pretrained(out), SAMPLE, 1.0)
        job = sums.job(tmp_path, model=ModelSettings(name=str(out)))
        policy = Policy(job.model, job, pick_hardware(job.compute), World())
        torch.testing.assert_close(policy([SAMPLE], 1.0).logprobs_S.cpu(), plain, atol=2e-4, rtol=0)
        assert policy.network.separate_head and policy.network.takes_trees == kind.takes_trees
        assert dict(policy.stored_weights()).keys() == after.keys()
        if lora:
            adapted = PeftModel.from_pretrained(kind.auto.from_pretrained(base), out / "adapter")
            torch.testing.assert_close(naive_logprobs(adapted, SAMPLE, 1.0), plain, atol=2e-4, rtol=0)


def test_the_docs_list_these_families():
    page = (Path(__file__).parents[2] / "docs/training.md").read_text(encoding="utf-8")
    for name, kind in FAMILIES.items():
        path, tower = "prefix trees" if kind.takes_trees else "padded batches", "kept" if kind.has_tower else ""
        assert f"| {name} | {path} | {tower} |" in page
