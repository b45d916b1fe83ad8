"""Runs against a real MLflow server that is absent, frozen or killed at awkward moments."""

import shutil
import signal
from contextlib import contextmanager

import pytest

from benchmarks.faults.rig import Server, signal_all
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.runner import execute_stage
from nudgeflow.pipeline.runs import StageRun, pipeline_run
from nudgeflow.pipeline.store import CacheEntry
from nudgeflow.tracking.tracker import PARENT_TAG, Delivery, Tracker

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Not started yet."""
    server = Server("mlflow", tmp_path_factory.mktemp("server"))
    yield server
    server.kill()


@pytest.fixture
def pipeline(shell, server, monkeypatch, request):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return Pipeline.load([f"tracking.model_name={request.node.name}"])


@contextmanager
def frozen(server):
    signal_all(processes := server.processes, signal.SIGSTOP)
    try:
        yield
    finally:
        signal_all(processes, signal.SIGCONT)


def connect(pipeline):
    return Tracker(pipeline.workspace, pipeline.settings.tracking.model_name)


def all_runs(tracker):
    return {run.info.run_name: run for run in tracker.client.search_runs([tracker.experiment_id])}


def attempt(pipeline):
    entry = CacheEntry(pipeline.workspace, "sft", "key")
    entry.begin()
    return StageRun(entry, pipeline.settings.tracking.model_name, {}, {"seed": 0}), entry


def report(run, *steps):
    for step in steps:
        run.log_metrics({"loss": 1 / step}, step)


def curve(tracker, run_id):
    return sorted((point.step, point.value) for point in tracker.client.get_metric_history(run_id, "loss"))


def test_a_run_that_never_reached_mlflow_arrives_with_the_next(pipeline, server, capfd):
    server.kill()
    with pytest.raises(KeyboardInterrupt), pipeline_run(pipeline, "first", "id") as first:
        first.include(execute_stage(pipeline, pipeline.stage("ingest"), first.child_tags))
        raise KeyboardInterrupt
    assert first.id is None
    assert capfd.readouterr().err.count("ingest: MLflow will get the metrics later") == 1

    server.wait()
    later = Pipeline(pipeline.workspace, pipeline.params)
    with pipeline_run(later, "second", "id") as second:
        second.include(later.find(later.stage("ingest")))
    manifest, tracker = later.find(later.stage("ingest")), connect(later)
    assert manifest.unsent is None
    ingest, runs = tracker.client.get_run(manifest.mlflow_run_id), all_runs(tracker)
    assert (ingest.info.status, ingest.data.metrics) == ("FINISHED", manifest.metrics)
    assert [each.dataset.name for each in ingest.inputs.dataset_inputs] == ["sample"]
    assert ingest.data.tags[PARENT_TAG] == runs["first"].info.run_id
    assert (runs["first"].info.status, runs["second"].info.status) == ("KILLED", "FINISHED")
    assert len(tracker.client.search_runs([tracker.experiment_id])) == 4  # and the second's link to the stage
    assert not list(pipeline.workspace.state("unsent").rglob("*.json"))


def test_a_stage_ends_while_the_server_is_frozen_and_loses_nothing(pipeline, server):
    server.wait()
    run, entry = attempt(pipeline)
    run.__enter__()
    run_id = all_runs(connect(pipeline))["sft"].info.run_id
    report(run, 1, 2)
    with frozen(server):
        report(run, 3)
        (entry.output / "rollouts.jsonl").write_text("{}")
        run.attach(entry.output / "rollouts.jsonl")
        run.__exit__(None, None, None)
    tracker = connect(pipeline)
    for _ in range(2):
        assert Delivery(run.stored["unsent"], entry.output).send(tracker) == run_id
    assert curve(tracker, run_id) == [(step, 1 / step) for step in (1, 2, 3)]
    assert [artifact.path for artifact in tracker.client.list_artifacts(run_id)] == ["rollouts.jsonl"]
    assert all_runs(tracker)["sft"].info.status == "FINISHED"


def test_a_retry_from_a_stale_copy_of_the_work_logs_no_point_twice(pipeline, server, tmp_path):
    server.wait()
    first, entry = attempt(pipeline)
    with pytest.raises(RuntimeError), first:
        report(first, 1, 2)
        shutil.copy(entry.work / "metrics.jsonl", tmp_path)  # what a lost worker had uploaded
        report(first, 3, 4)
        run_id = first.id
        raise RuntimeError
    shutil.copy(tmp_path / "metrics.jsonl", entry.work)
    second, _ = attempt(pipeline)
    with second:
        report(second, 2, 3, 4, 5)
        assert second.id == run_id
    assert curve(connect(pipeline), run_id) == [(step, 1 / step) for step in range(1, 6)]
