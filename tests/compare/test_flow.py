"""`nudgeflow compare` on the smoke recipe: stopped in its first run, resumed, and asked again."""

import json
import signal

import pytest
from inprocess import InProcess

pytestmark = pytest.mark.slow

SETTINGS = [
    "data.benchmarks=[test]",
    "data.sources.test.chains={steps: [1, 1], rows: 8}",
    "compute.checkpoint_seconds=0",
    "rl.validation_problems=8",
]
COMMAND = [
    *("compare", "grpo", "both=[{method: mintrl, steps: 2}, {method: nfpo, steps: 1}]", "--steps=8", "--seeds=2"),
    *(f"--set={setting}" for setting in SETTINGS),
]


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    return InProcess.init(tmp_path_factory.mktemp("a workspace"))


@pytest.fixture(scope="module")
def resumed(shell):
    flow = shell.start("nudgeflow", *COMMAND)
    shell.wait_for_checkpoint(flow, "rl:1")
    flow.send_signal(signal.SIGTERM)
    shell.finish(flow, status=1)
    return shell("nudgeflow", *COMMAND, "--json")


@pytest.fixture(scope="module")
def result(resumed):
    return json.loads(resumed.stdout)


def manifests(shell, stage):
    return [json.loads(path.read_text()) for path in shell.root.glob(f".nudgeflow/stages/{stage}/*/manifest.json")]


def test_all_runs_share_one_sft_and_nothing_is_registered(shell, resumed, result):
    assert "sft: cached" in resumed.stderr
    assert [(run["method"], run["seed"]) for run in result["runs"]] == [
        (m, s) for s in (0, 1) for m in ("grpo", "both")
    ]
    assert len(manifests(shell, "sft")) == 1
    assert len({each["files"]["model/model.safetensors"] for each in manifests(shell, "rl-1")}) == 4
    assert not manifests(shell, "export")
    assert not shell.mlflow.search_model_versions()


def test_curves_are_whole_across_a_resume_and_across_phases(result):
    stopped, schedule = (run["curve"] for run in result["runs"][:2])
    assert (stopped["step"], stopped["samples"]) == ([0, 2, 4, 6, 8], [0, 32, 64, 96, 128])
    assert (schedule["step"], schedule["samples"]) == ([0, 2, 3], [0, 32, 48])
    assert all(sorted(set(curve["seconds"])) == curve["seconds"] for curve in (stopped, schedule))
    assert result["runs"][1]["totals"]["interventions"] > 0
    assert set(result["runs"][1]["scores"]) == {"validation", *result["before_rl"]} == {"validation", "test"}


def test_no_timing_reaches_a_later_key(shell, result):
    for manifest in manifests(shell, "rl-1"):
        assert manifest["result"]["validation"]["curve"]["seconds"][-1] > 0
        folder = shell.root / ".nudgeflow/stages/rl-1" / manifest["key"]
        assert not [name for name in manifest["files"] if b"seconds" in (folder / name).read_bytes()]


def test_mlflow_has_the_plots_and_a_run_for_each_method_and_seed(shell, result):
    client, parent = shell.mlflow, shell.mlflow.get_run(result["mlflow_run_id"])
    files = {artifact.path for artifact in client.list_artifacts(parent.info.run_id)}
    assert {"comparison.json", "curves.png", "scores.png"} <= files
    gain = result["methods"][1]["minus_baseline"]["validation"]["mean"]
    assert parent.data.metrics["both/minus_baseline/validation/mean"] == gain
    children = client.search_runs([parent.info.experiment_id], f"tags.`mlflow.parentRunId` = '{parent.info.run_id}'")
    assert {"sft", "before RL", "grpo, seed 0", "both, seed 1"} <= {child.info.run_name for child in children}


def test_asking_again_starts_nothing(shell, result):
    again = shell("nudgeflow", *COMMAND)
    assert "Prefect" not in again.stderr
    assert "minus grpo" in again.stdout
    assert result["path"] in again.stdout
