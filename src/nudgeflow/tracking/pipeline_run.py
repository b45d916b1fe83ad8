"""The parent run, which stands for one pass through the pipeline."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from nudgeflow.stages.pipeline import Pipeline
from nudgeflow.stages.store import Manifest
from nudgeflow.tracking.runs import NOTE_TAG, PARENT_TAG, PREFECT_TAG, Tracker, run_link


class PipelineRun:
    def __init__(self, pipeline: Pipeline, name: str, prefect_id: str) -> None:
        self._pipeline = pipeline
        self.tracker = Tracker(pipeline.workspace, pipeline.settings.tracking.model_name)
        tags = {PREFECT_TAG: prefect_id, "mlflow.source.name": "nudgeflow run"}
        if commit := pipeline.workspace.git("rev-parse", "HEAD"):
            tags["mlflow.source.git.commit"] = commit
            tags["nudgeflow.git_dirty"] = str(bool(pipeline.workspace.git("status", "--porcelain"))).lower()
        self.id = self.tracker.start(name, tags)
        self.child_tags = tags | {PARENT_TAG: self.id}
        self.tracker.log_params(self.id, pipeline.settings.model_dump(mode="json"))

    def made(self, manifest: Manifest) -> bool:
        """Whether one of this run's own stages computed the output."""
        return manifest.parent_run_id == self.id

    def link_cached(self, manifest: Manifest) -> None:
        """A child run that points to the one which made the stage's output."""
        link = run_link(manifest.mlflow_experiment_id, manifest.mlflow_run_id)
        tags = {
            "nudgeflow.stage": manifest.stage,
            "nudgeflow.key": manifest.key,
            "nudgeflow.cached_from": manifest.mlflow_run_id,
            NOTE_TAG: f"Cached: [this run]({link}) computed it, and has its curves and files.",
        }
        run_id = self.tracker.start(manifest.stage, self.child_tags | tags)
        self.tracker.log_totals(run_id, manifest.metrics)
        self.tracker.client.set_terminated(run_id)

    def close(self, status: str) -> None:
        finished = self._pipeline.finished
        if "ingest" in finished:
            self.tracker.log_datasets(self.id, finished["ingest"].result["datasets"])
        totals = {
            f"{name.replace(':', '-')}/{key}": value
            for name, manifest in finished.items()
            for key, value in manifest.metrics.items()
        }
        self.tracker.log_totals(self.id, totals)
        if "register" in finished:
            self.tracker.client.set_tag(self.id, "nudgeflow.version", finished["register"].result["version"])
            self.tracker.client.set_tag(self.id, NOTE_TAG, finished["gate"].result["reason"])
        self.tracker.finish(self.id, status)


@contextmanager
def pipeline_run(pipeline: Pipeline, name: str, prefect_id: str) -> Iterator[PipelineRun]:
    run = PipelineRun(pipeline, name, prefect_id)
    try:
        yield run
    except BaseException as error:
        with suppress(Exception):  # a failure to record a failure must not hide it
            run.close("FAILED" if isinstance(error, Exception) else "KILLED")
        raise
    run.close("FINISHED")
