"""What `dvc metrics` and `dvc plots` show of the stages that DVC ran."""

import json

import pytest

from nudgeflow.config.loading import parse_yaml, read_params
from nudgeflow.pipeline.scaffold import sync_dvc_file
from nudgeflow.system.files import write_json
from nudgeflow.workspace.repository import Workspace


def reproduce(shell):
    """The command of each stage in dvc.yaml, without a process for each."""
    for stage in parse_yaml((shell.root / "dvc.yaml").read_bytes(), "dvc.yaml")["stages"].values():
        shell(*stage["cmd"].split())


def change_params(shell, *overrides):
    write_json(shell.root / "params.yaml", read_params(shell.root / "params.yaml", overrides))


def test_dvc_compares_scores_between_commits_and_plots_the_curves(smoke):
    first = smoke.run()
    reproduce(smoke)
    smoke("git", "add", "--all")
    smoke("git", "-c", "user.name=t", "-c", "user.email=t@localhost", "commit", "-m", "Retrain")
    change_params(smoke, "evaluation.max_problems={holdout: 31}")
    reproduce(smoke)

    old, new = (run["evaluation"]["holdout"]["models"]["final"]["score"] for run in (first, smoke.run()))
    diff = json.loads(smoke("dvc", "metrics", "diff", "--all", "--json").stdout)["dvc-metrics/scores.json"]
    assert (diff["holdout.score"]["old"], diff["holdout.score"]["new"]) == (old, new)
    assert diff["holdout.problems"]["new"] == 31 != diff["holdout.problems"]["old"]

    plots = json.loads(smoke("dvc", "plots", "show", "--json").stdout)
    assert not plots.get("errors")
    for stage in first["stages"]:
        if metric := {"sft": "loss", "rl": "reward"}.get(stage["name"].partition(":")[0]):
            [plot] = plots["data"][f"dvc-metrics/{stage['name'].replace(':', '-')}.csv"]
            drawn = [(int(point["step"]), float(point[metric])) for point in plot["content"]["data"]["values"]]
            logged = smoke.mlflow.get_metric_history(stage["mlflow_run_id"], metric)
            assert drawn and drawn == sorted((point.step, pytest.approx(point.value)) for point in logged)


def test_the_plots_follow_the_phases_and_the_user_s_own_are_kept(shell):
    path = shell.root / "dvc.yaml"
    declared, mine = parse_yaml(path.read_bytes(), path.name), ["mine.csv", {"Mine": {"y": "mine.csv"}}]
    write_json(path, declared | {"metrics": [*declared["metrics"], "mine.json"], "plots": [*declared["plots"], *mine]})
    change_params(shell, "sft=off", "rl.phases=[{method: dpo, steps: 1}]")
    with shell.inside():
        assert sync_dvc_file(Workspace(shell.root))
        assert not sync_dvc_file(Workspace(shell.root))
    declared = parse_yaml(path.read_bytes(), path.name)
    assert declared["metrics"] == ["dvc-metrics/scores.json", "mine.json"]
    assert declared["plots"] == [{"dvc-metrics/rl-dpo.csv": {"x": "step", "y": "loss"}}, *mine]
