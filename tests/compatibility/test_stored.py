"""What released versions stored still opens whole. record.py made the archives. The tests run in order."""

import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from inprocess import InProcess

from nudgeflow.pipeline.store import CacheEntry
from nudgeflow.system.files import digest_file, read_json, read_json_lines, write_json, write_json_lines
from nudgeflow.workspace.repository import Workspace

ARCHIVES = sorted(Path(__file__).parent.glob("format-*.tar.xz"))


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda path: path.name)
def shell(request, tmp_path_factory):
    """In another place than it was made in. The archive has MLflow's database as text."""
    shell = InProcess(tmp_path_factory.mktemp("stored elsewhere"))
    with tarfile.open(request.param) as archive:
        archive.extractall(shell.root, filter="data")
    with closing(sqlite3.connect(shell.root / ".nudgeflow/mlflow/mlflow.db")) as database:
        database.executescript((shell.root / ".nudgeflow/mlflow/mlflow.sql").read_text())
    return shell


@pytest.fixture(scope="module")
def told(shell):
    """What that release's commands printed."""
    return read_json(shell.root / "told.json")


def entry(shell, stage):
    return CacheEntry(Workspace(shell.root), stage["name"], stage["key"])


def test_every_output_is_found_with_its_result(shell, told):
    for stage in [stage for run in told["runs"] for stage in run["stages"]]:
        manifest = entry(shell, stage).manifest()
        assert manifest.result == stage["result"]
        assert manifest.files == {name: digest_file(entry(shell, stage).folder / name) for name in manifest.files}


def test_the_lineage_still_says_all_that_it_did(shell, told):
    said = {key: value for key, value in told["lineage"].items() if key != "tracking_uri"}  # it names the old place
    assert shell.json("lineage").items() >= said.items()


def test_the_data_keeps_its_version_and_every_row_its_split(shell, told):
    old = {stage["name"]: stage for stage in told["runs"][-1]["stages"]}
    pipeline = shell.run_until("prepare")
    assert pipeline.finished["ingest"].result["datasets"] == old["ingest"]["result"]["datasets"]
    for split in ("train", "sft", "validation", "holdout"):
        before, now = (
            [row["prompt"] for row in read_json_lines(folder / f"{split}.jsonl")]
            for folder in (entry(shell, old["prepare"]).folder, pipeline.folder("prepare"))
        )
        assert before and now == before, split


def test_the_champion_answers_as_it_did(shell, told):
    import mlflow

    stages = {stage["name"]: entry(shell, stage).folder for stage in told["runs"][-1]["stages"]}
    prompts = {problem["id"]: problem["prompt"] for problem in read_json_lines(stages["prepare"] / "holdout.jsonl")}
    results = read_json_lines(stages["evaluate"] / "results/holdout/final.jsonl")
    assert shell.json("lineage")["model"]["version"] == 2
    with shell.inside():
        mlflow.set_tracking_uri(shell.tracking_uri)
        champion = mlflow.pyfunc.load_model("models:/nudgeflow@champion")
    assert champion.predict([prompts[result["id"]] for result in results]) == [result["text"] for result in results]


def test_an_export_has_a_task_record_and_suits_transformers_4(shell, tmp_path):
    shell("nudgeflow", "export", tmp_path / "out")
    assert read_json(tmp_path / "out/task.json")["max_new_tokens"] == 24
    assert read_json(tmp_path / "out/config.json")["rope_theta"] == 10_000


def test_the_champion_is_asked_in_its_own_form_and_on_the_rows_that_it_was_judged_on(shell, told, tmp_path):
    copy = InProcess(shutil.copytree(shell.root, tmp_path / "copy", symlinks=True))
    write_json_lines(tmp_path / "other.jsonl", [{"question": f"{n}0+1", "answer": f"#### {n}1"} for n in range(1, 99)])
    copy("nudgeflow", "data", "add", "sample", tmp_path / "other.jsonl")
    changed = ["sample_data=null", "sft=off", "evaluation.max_new_tokens=2", "model.start_from=champion"]
    run = copy.run(*changed, "rl.phases=[{method: grpo, steps: 1}]")
    before = told["runs"][-1]["evaluation"]["holdout"]["models"]["final"]
    assert run["evaluation"]["earlier rows"]["models"]["champion"].items() >= before.items()
    assert any("no longer has" in note for note in run["notes"]) and run["report"]
    copy("nudgeflow", "promote", "1", "--reason", "as it was")
    assert copy.mlflow.get_model_version("nudgeflow", 1).tags == {"outcome": "promoted"}
    assert copy.json("lineage")["model"]["weights_sha256"] == told["runs"][0]["model"]["weights_sha256"]


def test_a_checkpoint_resumes(shell):
    assert shell("python", "train.py").stdout.split() == ["2", "3", str(3 * 64)]


@pytest.mark.slow
def test_a_new_model_is_judged_against_the_old_champion_on_the_old_data(shell, told):
    shutil.rmtree(shell.root / "data/sample")
    pointer = {"path": "sample", "hash": "md5", "md5": told["lineage"]["datasets"][0]["dvc_hash"]}
    write_json(shell.root / "data/sample.dvc", {"outs": [pointer]})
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
