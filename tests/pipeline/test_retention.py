"""`retention`, on a registry of five versions. The tests run in order."""

import pytest

from nudgeflow.tracking.registry import Registry
from nudgeflow.workspace.repository import Workspace

POLICY = ["--set", "retention={versions: 1, outputs: 0}"]


@pytest.fixture(scope="module")
def registry(shell):
    """Versions 1 to 3 were champions in turn. 4 and 5 were not promoted."""
    for seed in range(5):
        verdict = "gate.min_gain=-0.99" if seed < 3 else "gate.min_gain=0.99"
        shell.run("rl=off", "sft.epochs=0.1", "evaluation.max_problems=30", f"seed={seed}", verdict)
    with shell.inside():
        registry = Registry(Workspace(shell.root), "nudgeflow")
        assert registry.champion().number == 3
        return registry


def copies(shell, folder):
    return len(list(shell.root.glob(f".nudgeflow/{folder}/**/*.safetensors")))


def test_without_a_policy_every_version_stays_and_gc_says_so(shell, registry):
    assert "retention" in shell("nudgeflow", "gc").stderr
    assert (copies(shell, "mlflow"), copies(shell, "stages")) == (5, 10)


def test_a_version_with_an_alias_stays(shell, registry):
    registry.client.set_registered_model_alias("nudgeflow", "canary", 4)
    paths = shell.json("gc", "--dry-run", *POLICY)["paths"]
    registry.client.delete_registered_model_alias("nudgeflow", "canary")
    assert [path for path in paths if path.startswith("models:")] == ["models:/nudgeflow/1"]
    assert copies(shell, "mlflow") == 5


def test_old_weights_go_but_not_the_champions_its_predecessors_or_any_lineage(shell, registry, tmp_path):
    lineages = [shell.json("lineage", f"nudgeflow@{number}") for number in range(1, 6)]
    freed = shell.json("gc", *POLICY)
    assert [path for path in freed["paths"] if path.startswith("models:")] == [
        "models:/nudgeflow/4",
        "models:/nudgeflow/1",
    ]
    assert (copies(shell, "mlflow"), copies(shell, "stages")) == (3, 4)
    assert [shell.json("lineage", f"nudgeflow@{number}") for number in range(1, 6)] == lineages
    assert shell.json("gc", *POLICY)["paths"] == []
    for number in "235":
        shell("nudgeflow", "export", tmp_path / number, "--version", number)
    assert "removed the weights" in shell("nudgeflow", "export", tmp_path / "1", "--version", "1", status=2).stderr


def test_a_rollback_never_reaches_a_version_without_weights(shell, registry):
    shell("nudgeflow", "rollback")
    assert "removed the weights of version 1" in shell("nudgeflow", "rollback", status=2).stderr
    assert registry.champion().number == 2 and not registry.champion().is_rolled_back
