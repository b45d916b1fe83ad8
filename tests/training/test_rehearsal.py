"""What `doctor --gpu` runs: it passes where training works, and names what is broken."""

import pytest
import torch

from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.errors import FatalError
from nudgeflow.sampling.engines import BatchSampler
from nudgeflow.training.checkpoints import Checkpoints
from nudgeflow.training.rehearsal import rehearse


@pytest.mark.parametrize(
    ("lora", "processes"), [(None, 1), ({}, 1), pytest.param(None, 2, marks=pytest.mark.slow)], ids=str
)
def test_it_passes_and_leaves_nothing(tmp_path, lora, processes):
    device = "auto" if torch.cuda.device_count() >= processes else "cpu"
    message = rehearse(ModelSettings(lora=lora), ComputeSettings(processes=processes, device=device), tmp_path)
    assert message.startswith("SFT, a stop, a resume and RL work") and f"(ranks: {processes})" in message
    assert not list(tmp_path.iterdir())


def test_it_finds_an_engine_that_keeps_its_old_weights(tmp_path, monkeypatch):
    update = BatchSampler.update
    monkeypatch.setattr(BatchSampler, "update", lambda self, weights, step: step or update(self, weights, step))
    with pytest.raises(FatalError, match="weights are stale"):
        rehearse(ModelSettings(), ComputeSettings(), tmp_path)


def test_it_finds_a_checkpoint_that_holds_other_values(tmp_path, monkeypatch):
    save = Checkpoints.save

    def save_without_moments(self, step, tensors, state):
        save(self, step, {name: each * (":exp_avg" not in name) for name, each in tensors.items()}, state)

    monkeypatch.setattr(Checkpoints, "save", save_without_moments)
    with pytest.raises(FatalError, match="checkpoints cannot be trusted"):
        rehearse(ModelSettings(), ComputeSettings(), tmp_path)


def test_it_finds_a_stop_that_saves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(Checkpoints, "save", lambda *_: None)
    with pytest.raises(FatalError, match="left no checkpoint"):
        rehearse(ModelSettings(), ComputeSettings(), tmp_path)
