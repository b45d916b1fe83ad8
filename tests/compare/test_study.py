"""The study's design and report. Its runs take hours, and are no test."""

import json
import re
import shutil

import pytest

from benchmarks.study import arms as design
from benchmarks.study import report
from nudgeflow.comparison.trials import Study, StudyPlan
from nudgeflow.config.data import Source
from nudgeflow.config.loading import recipe_file
from nudgeflow.data.remote import fetch


def test_chains_are_true_distinct_and_seeded(tmp_path):
    source = Source(chains={"steps": [9, 12], "rows": 50})
    assert fetch(source, tmp_path / "a") == fetch(source, tmp_path / "b")
    rows = [json.loads(line) for line in (tmp_path / "a/chains.jsonl").read_text().splitlines()]
    assert len({row["question"] for row in rows}) == 50
    for row in rows:
        total, *pair, limit = map(int, re.findall(r"\d+", row["question"]))
        count = 0
        while total <= limit:
            total, count = total + pair[count % 2], count + 1
        assert 9 <= count == row["answer"].count("\n") <= 12
        assert row["answer"].endswith(f"#### {total}")


def test_every_arm_loads_and_tuning_has_seeds_of_its_own(tmp_path, monkeypatch):
    shutil.copy(recipe_file("study"), tmp_path / "params.yaml")
    monkeypatch.chdir(tmp_path)
    methods = [f"{name}={json.dumps(arm.at(4e-4, design.STEPS))}" for name, arm in design.ARMS.items()]
    for trial in Study(StudyPlan(methods=methods, seeds=[0])).trials:
        rates = [phase.learning_rate * phase.updates_per_step for phase in trial.pipeline.settings.rl.phases]
        assert rates == pytest.approx([4e-4] * len(rates))
    asked = {name for question in design.QUESTIONS.values() for name in question.arms}
    assert asked | set(design.SCHEDULES) == set(design.ARMS)
    assert not set(design.TUNING_SEEDS) & {*design.SEEDS, *design.MAWPS_SEEDS}


def test_a_part_replaces_only_its_own_place_on_the_page(tmp_path, monkeypatch):
    def run(method, seed, score):
        curve = {name: [0, 1] for name in ("step", "samples", "tokens", "cpu_seconds")} | {"score": [0, score]}
        return {"method": method, "seed": seed, "scores": {"test": score}, "curve": curve, "totals": {"tokens": 1}}

    gains = {"a": 0, "b": 0.1, "c": 0.3}
    record = {
        "methods": gains,
        "runs": [run(name, seed, seed / 10 + gain) for name, gain in gains.items() for seed in (0, 1)],
        "before_rl": {"test": 0},
        "tuning": {"validation": {"a": {"0.1": 0.2, "0.2": 0.4}}},
        "contrasts": [("c", "b")],
        "clock": "cpu_seconds",
    }
    page = tmp_path / "results.md"
    page.write_text("<!-- study 1 -->\nNot run.\n<!-- end -->\n<!-- study 2 -->\nNot run.\n<!-- end -->\n")
    monkeypatch.setattr(report, "PAGE", page)
    monkeypatch.setattr(report, "RESULTS", tmp_path)
    report.publish("2", record)
    first, second = page.read_text().split("<!-- study 2 -->")
    assert "Not run." in first
    assert "Not run." not in second
    assert "| c less b | +20.0 [+20.0, +20.0] |" in second
    assert len(json.loads((tmp_path / "results.json").read_text())["2"]["runs"]) == 6
