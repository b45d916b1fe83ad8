"""What travels between the flow and its workers, through a folder that stands in for the bucket."""

import shutil
from contextlib import chdir

import pytest

from nudgeflow.config.loading import parse_settings
from nudgeflow.errors import FatalError, InputError
from nudgeflow.executors.base import Attempt
from nudgeflow.executors.pool.job import JOB, JobSpec, pack, unpack
from nudgeflow.executors.pool.storage import DamagedFileError, Storage, prune_storage, stored_output, stored_work
from nudgeflow.executors.pool.worker import WorkMirror
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.request import StageRequest
from nudgeflow.pipeline.store import CacheEntry, Manifest
from nudgeflow.system.files import digest_files, write_text
from nudgeflow.workspace.repository import Workspace


@pytest.fixture
def storage(tmp_path):
    return Storage(f"file://{tmp_path}/bucket")


def fill(folder, files):
    for name, text in files.items():
        write_text(folder / name, text)
    return digest_files(folder)


def contents(folder):
    return {name: (folder / name).read_text() for name in digest_files(folder)}


def test_a_damaged_file_is_refused_and_then_sent_again(storage, tmp_path):
    files = fill(tmp_path / "from", {"a [1].txt": "a", "model/b": "b", "model/twin": "b", "empty": ""})
    storage.upload(tmp_path / "from", files, "x")
    (tmp_path / "bucket" / "x" / files["a [1].txt"]).write_text("z")
    with pytest.raises(DamagedFileError, match=r"a \[1\].txt"):
        storage.download("x", files, tmp_path / "to")
    assert "a [1].txt" not in contents(tmp_path / "to")
    storage.upload(tmp_path / "from", files, "x")
    storage.download("x", files, tmp_path / "to")
    assert digest_files(tmp_path / "to") == files


def test_a_download_stays_in_its_folder(storage, tmp_path):
    with pytest.raises(FatalError, match="outside its folder"):
        storage.download("x", {"../beside": "0"}, tmp_path / "to")


def test_pruning_leaves_what_the_workspace_has_or_is_computing(storage, tmp_path):
    workspace = Workspace(tmp_path)
    for key in ("gone", "gone2", "finished", "stopped", "running"):
        for folder in (stored_output, stored_work):
            storage.write(f"{folder('rl:a', key)}/file", 1)
    CacheEntry(workspace, "rl:a", "finished").folder.mkdir(parents=True)
    CacheEntry(workspace, "rl:a", "stopped").work.mkdir()
    with workspace.lock("running"):
        prune_storage(workspace, parse_settings({"data": {}, "executor": {"pool": {"storage": storage.url}}}))
    kept = {f"{key}{suffix}/file" for key in ("finished", "stopped", "running") for suffix in ("", ".work")}
    assert storage.names("stages/rl-a") == kept


def test_pruning_leaves_checkpoints_under_a_key_that_only_their_worker_knows(storage, tmp_path):
    storage.write(f"{stored_work('sft', 'theirs')}/file", 1)
    CacheEntry(Workspace(tmp_path), "sft", "expected").work.mkdir(parents=True)
    prune_storage(Workspace(tmp_path), parse_settings({"data": {}, "executor": {"pool": {"storage": storage.url}}}))
    assert storage.names("stages/sft") == {"theirs.work/file"}


@pytest.mark.parametrize("url", ["s3://me:hunter2@bucket/x", "bucket/x", "s3://"])
def test_storage_must_be_a_url_without_credentials(url):
    with pytest.raises(InputError, match=r"executor\.pool\.storage") as refusal:
        parse_settings({"data": {}, "executor": {"pool": {"storage": url}}})
    assert "hunter2" not in str(refusal.value)


class Worker:
    def __init__(self, root, storage):
        self.entry, self.has_job = CacheEntry(Workspace(root), "sft", "key"), True
        self.mirror = WorkMirror(self.entry, storage, lambda: self.has_job)
        self.mirror.restore()


KEPT = {"run-id": "7", "metrics.jsonl": "[]", "checkpoints/step-1/t": "one", "checkpoints/step-2/t": "two"}


@pytest.fixture
def worker(storage, tmp_path):
    worker = Worker(tmp_path / "first", storage)
    fill(worker.entry.work, KEPT | {"checkpoints/draft/t": "half", "output/model": "half", "scratch/x": "x"})
    worker.mirror.save()
    return worker


def test_another_worker_gets_the_journal_and_the_finished_checkpoints(worker, storage, tmp_path):
    assert contents(Worker(tmp_path / "second", storage).entry.work) == KEPT


def test_checkpoints_that_training_dropped_leave_the_storage(worker, storage):
    before = storage.names(stored_work("sft", "key"))
    shutil.rmtree(worker.entry.work / "checkpoints" / "step-1")
    fill(worker.entry.work, {"checkpoints/step-3/t": "three"})
    worker.mirror.save()
    after = storage.names(stored_work("sft", "key"))
    assert len(after - before) == len(before - after) == 1


def test_a_damaged_checkpoint_leaves_the_one_before(worker, storage, tmp_path):
    sha = digest_files(worker.entry.work)["checkpoints/step-2/t"]
    (tmp_path / "bucket" / stored_work("sft", "key") / sha).write_text("tw")
    assert set(KEPT) - set(contents(Worker(tmp_path / "second", storage).entry.work)) == {"checkpoints/step-2/t"}


def test_a_worker_that_was_given_up_stores_nothing_more(worker, storage, tmp_path):
    worker.has_job = False
    fill(worker.entry.work, {"checkpoints/step-3/t": "three"})
    worker.mirror.save()
    assert contents(Worker(tmp_path / "second", storage).entry.work) == KEPT


def test_checkpoints_stay_stored_while_the_output_is_on_its_way(worker, storage, tmp_path):
    (worker.entry.work / "output").rename(worker.entry.folder)
    shutil.rmtree(worker.entry.work)
    worker.mirror.save()
    assert contents(Worker(tmp_path / "second", storage).entry.work) == KEPT


@pytest.fixture
def job(storage, tmp_path, monkeypatch):
    """For the last of three phases, with a model in the workspace."""
    workspace = Workspace(tmp_path / "flow")
    fill(workspace.root, {"models/base/config.json": "{}", "models/other/config.json": "[]", ".env": "private"})
    monkeypatch.chdir(workspace.root)
    phases = [{"name": name, "method": "grpo", "steps": 1} for name in "abc"]
    params = {"data": {}, "model": {"name": "models/base"}, "rl": {"phases": phases}}
    pipeline = Pipeline(workspace, params)
    stage = pipeline.stage("rl:c")
    for earlier in pipeline.before(stage):
        entry = CacheEntry(workspace, earlier.name, "key")
        files = fill(entry.folder, {"model/model.safetensors": earlier.name, "notes.json": "{}"})
        sizes = {name: (entry.folder / name).stat().st_size for name in files}
        pipeline.finished[earlier.name] = Manifest(
            **{"stage": earlier.name, "key": "key", "files": files, "sizes": sizes, "notes": [], "parent_run_id": None},
            **{"ingredients": {}, "result": {}, "metrics": {}, "mlflow_run_id": "", "mlflow_experiment_id": ""},
        )
    request = workspace.root / "request.json"
    request.write_text(StageRequest(params=params, finished={}, tags={}).model_dump_json())
    pack(Attempt(pipeline, stage, request), pipeline.key_inputs(stage), storage, "attempt")
    return JobSpec.model_validate(storage.read(f"attempt/{JOB}"))


def unpacked(job, storage, root):
    root.mkdir()
    with chdir(root):
        return unpack(job, storage, Workspace(root))


def test_a_worker_gets_the_models_and_weights_that_its_stage_reads(job, storage, tmp_path):
    pipeline = unpacked(job, storage, tmp_path / "worker")
    files = contents(tmp_path / "worker")
    assert {text for name, text in files.items() if name.endswith(".safetensors")} == {"sft", "rl:b"}
    assert {name for name in files if name.startswith(("models", ".env"))} == {"models/base/config.json"}
    assert pipeline.adopt("rl:a", "key").digest("model") == job.inputs[-2].digest("model")


def test_a_worker_with_other_code_is_refused(job, storage, tmp_path):
    job.key_inputs["code"] = "another"
    with pytest.raises(FatalError, match="another version of nudgeflow"):
        unpacked(job, storage, tmp_path / "worker")
