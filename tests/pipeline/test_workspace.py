"""The commands that train nothing."""

import json
import shutil
from pathlib import Path

import pytest

from nudgeflow.cli import main
from nudgeflow.config.loading import parse_settings, parse_yaml, read_params
from nudgeflow.config.methods import PRESETS
from nudgeflow.pipeline.graph import build_graph
from nudgeflow.pipeline.scaffold import dvc_stages, sync_dvc_file
from nudgeflow.redaction import without_credentials
from nudgeflow.workspace.datasets import provide_datasets, track_dataset
from nudgeflow.workspace.repository import Workspace
from nudgeflow.workspace.revision import dvc_hash

ROOT = Path(__file__).parents[2]


@pytest.fixture
def workspace(shell, tmp_path, monkeypatch):
    root = Path(shutil.copytree(shell.root, tmp_path / "copy"))
    monkeypatch.chdir(root)
    return Workspace(root)


def stages_in(path):
    return parse_yaml(path.read_bytes(), path.name)["stages"]


def test_init_commits_a_workspace_where_git_has_no_user(shell):
    assert shell("git", "status", "--porcelain").stdout == ""
    assert {"params.yaml", "dvc.yaml", "data/sample.dvc"} <= set(shell("git", "ls-files").stdout.split())
    assert "rl-on-policy" in shell("dvc", "stage", "list", "--name-only").stdout.split()


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("init .", "already has a params.yaml"),
        ("run --set sft.epoch=2", "Did you mean 'epochs'?"),
        ("run --set data.train=sampel", "Did you mean 'sample'?"),
        ("run --set rewards.graders.sample=absent:grade", "absent:grade"),
        ("stage prepar", "Did you mean 'prepare'?"),
        ("stage sft", "run `nudgeflow stage ingest` first"),
        ("data add ../up params.yaml", "cannot name a dataset"),
        ("data add sample absent.csv", "absent.csv does not exist"),
        ("data add sample .", "contains the workspace"),
    ],
)
def test_a_mistake_gets_status_2_and_changes_nothing(workspace, capsys, command, expected):
    assert main(command.split()) == 2
    assert expected in capsys.readouterr().err
    assert workspace.git("status", "--porcelain") == ""
    assert not list(workspace.root.glob(".nudgeflow/stages/*"))


@pytest.mark.parametrize("command", ["run", "compare grpo", "deploy --serve"])
def test_a_pool_is_refused_without_a_prefect_server(workspace, monkeypatch, capsys, command):
    monkeypatch.delenv("PREFECT_API_URL", raising=False)
    assert main([*command.split(), "--set=executor={kind: pool, pool: {storage: 'file:///unused'}}"]) == 2
    assert "Set PREFECT_API_URL" in capsys.readouterr().err
    assert not (workspace.state() / "prefect").exists()


def test_outside_a_workspace(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["run"]) == 2
    assert "nudgeflow init" in capsys.readouterr().err
    assert main(["methods", "--json"]) == 0
    assert [method["name"] for method in json.loads(capsys.readouterr().out)] == list(PRESETS)


def test_data_add_replaces_a_dataset_and_dvc_can_bring_the_old_one_back(workspace, tmp_path):
    original = (workspace.dataset("sample") / "problems.jsonl").read_bytes()
    (tmp_path / "week 2.csv").write_text("question,answer\n1+1,2\n")
    assert main(["data", "add", "sample", str(tmp_path / "week 2.csv")]) == 0
    assert [path.name for path in workspace.dataset("sample").iterdir()] == ["week 2.csv"]

    workspace.git("checkout", "data/sample.dvc")
    shutil.rmtree(workspace.dataset("sample"))
    provide_datasets(workspace, parse_settings(read_params(workspace.params, ["sample_data=null"])))
    assert (workspace.dataset("sample") / "problems.jsonl").read_bytes() == original


def test_sample_data_follows_its_settings_until_it_is_edited(workspace):
    def rows_with(override):
        provide_datasets(workspace, parse_settings(read_params(workspace.params, [override])))
        return len(path.read_text().splitlines())

    path = workspace.dataset("sample") / "problems.jsonl"
    assert rows_with("sample_data.rows=10") == 10
    path.write_text("mine\n")
    assert rows_with("sample_data.rows=20") == 1


def test_dvc_yaml_follows_the_phases_and_keeps_the_user_s_stages(workspace):
    path = workspace.root / "dvc.yaml"
    assert not sync_dvc_file(workspace)
    path.write_text(path.read_text() + "  mine:\n    cmd: echo hello\n")
    workspace.params.write_text(json.dumps(read_params(workspace.params, ["rl.phases=[{method: dr-grpo, steps: 1}]"])))
    assert sync_dvc_file(workspace)
    assert [name for name in stages_in(path) if name.startswith(("rl", "mine"))] == ["rl-dr-grpo", "mine"]


def test_the_project_s_root_is_a_workspace_that_a_run_leaves_clean(workspace):
    """To mend: in the root, remove data/sample, run `nudgeflow stage ingest --dvc` and `dvc add data/sample`."""
    settings = parse_settings(read_params(ROOT / "params.yaml"))
    assert stages_in(ROOT / "dvc.yaml") == dvc_stages(build_graph(settings))
    shutil.rmtree(workspace.dataset("sample"))
    shutil.copy(ROOT / "data/sample.dvc", workspace.root / "data")
    provide_datasets(workspace, settings)
    assert track_dataset(workspace, "sample") == dvc_hash(ROOT / "data/sample.dvc")


def test_passwords_in_urls_are_dropped():
    assert without_credentials("postgresql://me:p@ss@db/mlflow") == "postgresql://db/mlflow"
