"""The `methods` benchmark: its tasks, its tuning, and that its recorded results belong to today's arms."""

import random
from pathlib import Path

import pytest

from benchmarks.methods import chains, walks
from benchmarks.methods.contests import CONTESTS, Contest, Like
from benchmarks.methods.run import SEEDS, TUNING_SEED, Judging
from nudgeflow.config.training import Phase
from nudgeflow.system.files import read_json


def test_a_chain_without_mistakes_is_true():
    row = chains.chain(random.Random(0), chains.LENGTH, {})
    assert all(eval(line.replace("=", "==")) for line in row.solution.splitlines()[:-1])
    assert eval(row.text) == int(row.answer) and chains.ends_rightly(row, row.solution)


def test_a_walker_who_falls_never_leaves_the_pits():
    name, wrong = walks.MAPS[0], walks.wrong_turns(5, into_pits=True)
    path = walks.walk(name, walks.TOURS[name][0], 43, wrong, random.Random(0)).answer
    fallen = [place in walks.PITS for place in path]
    assert any(fallen) and fallen == sorted(fallen)
    assert path.translate(walks.FROM_PIT) == walks.TOURS[name]


def test_tuning_reads_only_validation_and_climbs_to_the_best_rate(tmp_path, monkeypatch):
    def raced(self, settings, seed, split):
        assert (seed, split) == (TUNING_SEED, "validation")
        return {"scores": [settings["variant"] - abs(settings["learning_rate"] - 4)]}

    monkeypatch.setattr(Judging, "raced", raced)
    arms = {"own": [{"variant": 0}, {"variant": 1}], "like": Like("own", {"variant": 7})}
    judging = Judging("task", Contest(None, 1, 1, arms, []), tmp_path, SEEDS)
    assert judging.tuned("own") == {"variant": 1, "learning_rate": 4}
    assert judging.tuned("like") == {"variant": 7, "learning_rate": 4}


@pytest.mark.parametrize("name", CONTESTS)
def test_every_arm_has_as_many_tries_and_a_recorded_result(name):
    arms, recorded = CONTESTS[name].arms, read_json(Path(chains.__file__).with_name("results.json"))[name]["arms"]
    assert {len(variants) for variants in arms.values() if not isinstance(variants, Like)} == {2}
    assert recorded.keys() == arms.keys()
    for arm in recorded.values():
        assert len(arm["scores"]) == SEEDS
        assert "method" not in arm["settings"] or Phase(steps=1, **arm["settings"])
