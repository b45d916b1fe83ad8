"""What released versions stored still opens whole. record.py made the archives. The tests run in order."""

import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from shell import Shell

from nudgeflow.files import digest_file, read_json, read_json_lines
from nudgeflow.stages.store import Entry
from nudgeflow.workspace import Workspace

ARCHIVES = sorted(Path(__file__).parent.glob("format-*.tar.xz"))


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda path: path.name)
def shell(request, tmp_path_factory):
    shell = Shell(tmp_path_factory.mktemp("stored"))
    with tarfile.open(request.param) as archive:
        archive.extractall(shell.root, filter="data")
    # MLflow records absolute paths.
    dump = (shell.root / ".nudgeflow/mlflow/mlflow.sql").read_text()
    with closing(sqlite3.connect(shell.root / ".nudgeflow/mlflow/mlflow.db")) as database:
        database.executescript(dump.replace(read_json(shell.root / "told.json")["root"], str(shell.root)))
    return shell


@pytest.fixture(scope="module")
def told(shell):
    """What that release's commands printed."""
    return read_json(shell.root / "told.json")


def entry(shell, stage):
    return Entry(Workspace(shell.root), stage["name"], stage["key"])


def test_every_output_is_found_with_its_result(shell, told):
    for stage in [stage for run in told["runs"] for stage in run["stages"]]:
        manifest = entry(shell, stage).manifest()
        assert manifest.result == stage["result"]
        assert manifest.files == {name: digest_file(entry(shell, stage).folder / name) for name in manifest.files}


def test_the_lineage_still_says_all_that_it_did(shell, told):
    assert shell.json("lineage").items() >= told["lineage"].items()


def test_the_champion_answers_as_it_did(shell, told):
    import mlflow

    stages = {stage["name"]: entry(shell, stage).folder for stage in told["runs"][-1]["stages"]}
    prompts = {problem["id"]: problem["prompt"] for problem in read_json_lines(stages["prepare"] / "holdout.jsonl")}
    results = read_json_lines(stages["evaluate"] / "results/holdout/final.jsonl")
    source = shell.mlflow.get_model_version_download_uri("nudgeflow", 2)
    answers = mlflow.pyfunc.load_model(source).predict([prompts[result["id"]] for result in results])
    assert answers == [result["text"] for result in results]


def test_a_checkpoint_resumes(shell):
    assert shell("python", "train.py").stdout.split() == ["2", "3", str(3 * 64)]


@pytest.mark.slow
def test_a_new_model_is_judged_against_the_old_champion_on_the_old_data(shell, told):
    shutil.rmtree(shell.root / "data/sample")
    run = shell.json("run", "--set", "sample_data=null", "--set", "sft.epochs=1", "--set", "rl.phases=[]")
    assert (run["model"]["version"], run["gate"]["incumbent_version"]) == (3, 2)
    before = told["runs"][-1]["evaluation"]["holdout"]["models"]["final"]
    assert run["evaluation"]["holdout"]["models"]["champion"].items() >= before.items()


@pytest.mark.slow
def test_old_versions_keep_their_outputs_and_can_be_restored(shell, told):
    shell("nudgeflow", "gc")
    assert all(entry(shell, stage).manifest() for run in told["runs"] for stage in run["stages"])
    assert "version 2 again" in shell("nudgeflow", "rollback").stdout
    assert "version 1 again" in shell("nudgeflow", "rollback").stdout
