"""A workspace is trained, copied and trained again. Then the original goes, and the copy moves."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from inprocess import InProcess

from nudgeflow.config.loading import parse_yaml, read_params
from nudgeflow.system.files import digest_files, read_json
from nudgeflow.tracking.tracker import Tracker
from nudgeflow.workspace.repository import Workspace

QUICK = ["sample_data.rows=120", "sft.epochs=1", "rl.phases=[]", "evaluation.max_new_tokens=16"]
LENIENT = ["gate={min_problems: 2, min_gain: -1}", "rewards.graders.sample=mine:grade"]
COMMIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "--all", "--message", "Edit"]


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    """params.yaml drops the phases, which the committed dvc.yaml still has, and asks for another sample."""
    folder = tmp_path_factory.mktemp("moved")
    original = InProcess.init(folder / "équipe 1")
    params = original.root / "params.yaml"
    params.write_text(json.dumps(read_params(params, [*QUICK, *LENIENT])))
    (original.root / "mine.py").write_text("def grade(problem, response):\n    return 1.0\n")
    original("git", "add", "mine.py")
    original(*COMMIT)
    original.run()
    before = digest_files(original.root)

    copy = InProcess(shutil.copytree(original.root, folder / "équipe 10", symlinks=True))
    second = copy.run("seed=1")
    after = digest_files(original.root)
    shutil.rmtree(original.root)
    moved = InProcess(copy.root.rename(folder / "it's 100% moved"))
    return {"shell": moved, "before": before, "after": after, "second": second}


@pytest.fixture
def shell(story):
    return story["shell"]


def test_a_run_in_a_copy_leaves_the_original_alone(story):
    assert story["after"] == story["before"]
    assert (story["second"]["model"]["version"], story["second"]["gate"]["incumbent_version"]) == (2, 1)


def test_every_stage_stays_cached_and_the_tree_stays_clean(shell):
    assert {stage["status"] for stage in shell.json("run")["stages"]} == {"cached"}
    assert shell("git", "status", "--porcelain").stdout == ""


def test_both_champions_load_and_have_their_lineage(shell):
    import mlflow

    for version, command in ((2, "gc"), (1, "rollback")):
        shell("nudgeflow", command)
        assert shell.json("lineage")["model"]["version"] == version
        with shell.inside():
            mlflow.set_tracking_uri(shell.tracking_uri)
            assert len(mlflow.pyfunc.load_model("models:/nudgeflow@champion").predict(["1+1", "2+2"])) == 2
    assert [path.name for path in shell.root.parent.iterdir()] == [shell.root.name]


def test_mlflow_knows_no_former_place(shell):
    with closing(sqlite3.connect(Workspace(shell.root).tracking_uri.removeprefix("sqlite:///"))) as database:
        assert [line for line in database.iterdump() if "quipe" in line] == []


def test_dvc_runs_the_stages_of_the_settings_and_says_that_its_file_was_stale(shell):
    said = shell("dvc", "repro", "--single-item", "ingest").stderr
    assert "dvc.yaml was out of date" in said
    stages = parse_yaml((shell.root / "dvc.yaml").read_bytes(), "dvc.yaml")["stages"]
    assert "sft" in stages and not any(name.startswith("rl") for name in stages)
    assert "no longer in params.yaml" in shell("nudgeflow", "stage", "rl-on-policy", "--dvc").stderr
    assert read_json(shell.root / ".nudgeflow/receipts/rl-on-policy.json")["key"] is None


def test_another_workspace_that_shares_the_database_keeps_its_files(shell, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", shell.tracking_uri)
    Tracker(Workspace(tmp_path), "guest")
    shell("nudgeflow", "lineage")
    assert shell.mlflow.get_experiment_by_name("guest").artifact_location.startswith(tmp_path.as_uri())
