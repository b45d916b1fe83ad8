"""Which changes a checkpoint survives."""

import shutil
from dataclasses import replace

import pytest
import sums
import torch
from safetensors.torch import save_file

from nudgeflow.config.model import ModelSettings
from nudgeflow.models.world import World
from nudgeflow.problem import Problem
from nudgeflow.rewards.metric import Metric
from nudgeflow.system.files import write_json
from nudgeflow.training import PhaseInputs
from nudgeflow.training.checkpoints import Checkpoints, _checksum, run_identity

PROBLEMS = [Problem("1", "1+1", answer="2")]


def identity(tmp_path, phase, model=sums.TINY, **inputs):
    job = replace(sums.job(tmp_path, None, model, tmp_path), seed=0)  # that of the recorded identity
    return run_identity(job, phase, PROBLEMS, PhaseInputs(**inputs))


def test_a_moved_model_and_a_new_password_are_the_same_run(tmp_path):
    write_json(tmp_path / "here/config.json", {})
    shutil.copytree(tmp_path / "here", tmp_path / "there")

    def run(folder, api_key):
        phase = sums.phase("grpo", loss={"path": "mine:loss", "options": {"api_key": api_key}})
        return identity(tmp_path, phase, ModelSettings(name=str(tmp_path / folder)))

    assert run("here", "old") == run("there", "new")
    write_json(tmp_path / "there/config.json", {"other": True})
    assert run("here", "old") != run("there", "old")


def test_the_metric_counts_only_where_a_phase_validates(tmp_path):
    phase, strict = sums.phase("grpo", validate_every=1), Metric(pass_mark=1)
    assert identity(tmp_path, phase) == identity(tmp_path, phase, metric=strict)
    before, after = (identity(tmp_path, phase, validation=PROBLEMS, metric=each) for each in (Metric(), strict))
    assert before not in (after, after.former)


def test_labels_are_hashed_once_and_the_second_release_s_identity_is_still_known(tmp_path):
    def labelled(*labels):
        rows = [Problem(str(row), "?", answer="a", choices=list(labels)) for row in range(2)]
        return run_identity(
            replace(sums.job(tmp_path, None, sums.TINY, tmp_path), seed=0), sums.phase("grpo"), rows, PhaseInputs()
        )

    released = "8254ed7ed91e02f8203546e7dae1ce652e3f5c51d3fd04ba3818601a6379576c"
    assert labelled("a", "b").was(released) and not labelled("a", "c").was(released)
    assert released != labelled("a", "b") != labelled("a", "c")


def test_the_first_release_s_identity_is_still_known(tmp_path):
    """As e23e0d5 computed it, with settings that an identity has since left out."""
    phase = sums.phase("tic-grpo", max_sampler_gap=0.5)
    assert identity(tmp_path, phase).former == "abf8f6ca9e2106ae742e7fa113d5ebe395f5efadc7a4a89bb34525a4ec233fdb"


class Shard:
    """As much of a `DTensor` as a checkpoint uses. test_resume.py and test_unkeyed_settings.py have ranks."""

    def __init__(self, shape, rows):
        self.shape, self.local = shape, torch.zeros(rows, *shape[1:])

    def to_local(self):
        return self.local


@pytest.mark.parametrize(("rank", "rows"), [(0, [0, 1]), (2, [4]), (3, [])])
def test_three_uneven_shards_of_format_1_are_dealt_to_four_ranks_or_to_one(tmp_path, monkeypatch, rank, rows):
    weight, head = torch.arange(10.0).view(5, 2), torch.ones(3)
    write_json((saved := tmp_path / "step-000000001") / "state.json", {"steps": 1})
    for writer, piece in enumerate(weight.chunk(3)):
        save_file({"weight": piece, "head": head}, saved / f"tensors-{writer}.safetensors")
    checksums = {file.name: _checksum(file) for file in saved.glob("tensors-*")}
    write_json(saved / "index.json", {"format_version": 1, "identity": "run", "ranks": 3, "checksums": checksums})

    alone = {"weight": torch.zeros(5, 2), "head": torch.zeros(3)}
    assert Checkpoints(tmp_path, "run", World()).restore(alone) == {"steps": 1}
    assert alone["weight"].equal(weight) and alone["head"].equal(head)

    monkeypatch.setattr(World, "from_main", lambda world, value: saved)
    sharded = {"weight": Shard(weight.shape, len(rows)), "head": torch.zeros(3)}
    Checkpoints(tmp_path, "run", replace(World(), rank=rank, size=4)).restore(sharded)
    assert sharded["weight"].local.equal(weight[rows]) and sharded["head"].equal(head)
