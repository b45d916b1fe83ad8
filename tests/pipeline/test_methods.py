"""Every preset, and two ranks, through the real stages of the smoke recipe."""

import json
from pathlib import Path

import pytest

from nudgeflow.system.files import write_json_lines

pytestmark = pytest.mark.slow


def trained_weights(run):
    folders = [Path(stage["path"]) for stage in run["stages"] if stage["name"].startswith(("sft", "rl:"))]
    return [(folder / "model" / "model.safetensors").read_bytes() for folder in folders]


def test_every_listed_preset_runs_and_changes_the_weights(smoke):
    phases = [{"method": preset["name"], "steps": 2} for preset in smoke.json("methods")]
    pairs = [{"prompt": f"Help {n}?", "chosen": f"Yes, {n}.", "rejected": f"No! {n}."} for n in range(40)]
    write_json_lines(smoke.root / "data/pairs/rows.jsonl", pairs)
    settings = ["data.train=[sample, pairs]", "evaluation.phases=none", "export.ship=last"]
    run = smoke.run(f"rl.phases={json.dumps(phases)}", *settings)
    assert len(set(trained_weights(run))) == len(phases) + 1 > 20


def test_one_setting_trains_on_two_ranks(smoke):
    run = smoke.run("compute.processes=2", "sft.epochs=0.2", "rl.phases=[{method: mintrl, steps: 2}]")
    result = next(stage["result"] for stage in run["stages"] if stage["name"] == "rl:mintrl")
    assert result["interventions"] > 0
    assert sum(result["verdicts"].values()) >= result["rollouts"] == 32
    assert (run["model"]["version"], run["gate"]["incumbent_version"]) == (2, 1)


def test_a_warm_start_trains_by_its_own_settings(shell):
    sft, warm_start = (f"{{max_rows: {rows}, batch_size: 4, epochs: 1}}" for rows in (8, 12))
    pipeline = shell.run_until("sft", f"sft={sft}", f"rl.warm_start={warm_start}")
    assert [pipeline.finished[name].result["steps"] for name in ("warm-start", "sft")] == [3, 2]
