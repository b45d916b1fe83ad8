"""SFT in bfloat16 from weights that were stored in bfloat16, as nearly all published ones are."""

import pytest
import sums
import torch
from safetensors.torch import load_file
from seeds import seed

from nudgeflow.config.model import ModelSettings
from nudgeflow.config.training import SftSettings
from nudgeflow.models.dither import dither
from nudgeflow.training import export_model, train_sft


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed()))


def test_weights_round_to_what_they_were_and_then_follow_a_small_update_on_average(monkeypatch):
    monkeypatch.setattr("nudgeflow.models.dither._CHUNK", 70_000)
    start = normal(1000, 500).bfloat16().float()
    start[0, :4] = torch.tensor([0.0, -0.0, 1.0, -0.5])  # the intervals of powers of two are lopsided
    dither({"weight": (weight := start.clone())})
    assert weight.bfloat16().float().equal(start) and not weight[0, :2].any()
    for each, share in ((start, 0), (weight, 1)):
        seen = (each * 1.001).bfloat16().float() - start
        assert (seen.abs().sum() / start.abs().sum()).item() == pytest.approx(0.001 * share, rel=0.03)


def test_what_needs_no_dither_is_left_alone():
    weights = {"trained": normal(8, 8), "norm": torch.ones(8), "frozen": normal(8, 8).bfloat16()}
    weights |= {"empty shard": torch.ones(0, 8), "new adapter": torch.zeros(8, 2)}
    before = {name: each.clone() for name, each in weights.items()}
    dither(weights)
    torch.testing.assert_close(weights, before, atol=0, rtol=0)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    export_model(sums.TINY, None, folder := tmp_path_factory.mktemp("stored"), "bfloat16")
    return ModelSettings(name=str(folder))


def losses(output, model, problems, precision):
    """Of six steps on one batch, whose updates are far below the rounding of most weights."""
    log, settings = [], SftSettings(learning_rate=4e-6, warmup_steps=0, epochs=6, batch_size=32)
    train_sft(sums.job(output, log, model, precision=precision), settings, problems[:32])
    return [step["loss"] for step in log]


def test_small_updates_lower_the_loss_as_much_in_bfloat16_as_in_float32(tmp_path, stored, problems, monkeypatch):
    def gain(precision):
        first, *_, last = losses(tmp_path, stored, problems, precision)
        return first - last

    exact = gain("float32")
    assert gain("bfloat16") == pytest.approx(exact, rel=0.15)
    monkeypatch.setattr("nudgeflow.training.learner.dither", lambda *_: None)
    assert gain("bfloat16") < exact / 2


def test_a_sharded_model_is_dithered_too(tmp_path, stored, problems):
    plain = losses(tmp_path / "plain", stored, problems, "bfloat16")
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    torch.distributed.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        sharded = losses(tmp_path / "sharded", stored, problems, "bfloat16")
    finally:
        torch.distributed.destroy_process_group()
    assert sharded[0] - sharded[-1] == pytest.approx(plain[0] - plain[-1], rel=0.25)
    assert {each.dtype for each in load_file(tmp_path / "sharded/model/model.safetensors").values()} == {torch.float32}
