"""The calls to MLflow that runs are made of."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Run
from mlflow.exceptions import MlflowException
from mlflow.utils.credentials import get_default_host_creds
from mlflow.utils.rest_utils import http_request

from nudgeflow.system.errors import InputError
from nudgeflow.system.files import rename_durably
from nudgeflow.tracking.dataset_inputs import MAX_DIGEST as MAX_DIGEST  # its released place
from nudgeflow.tracking.dataset_inputs import dataset_input
from nudgeflow.tracking.record import Record, as_points
from nudgeflow.workspace.repository import Workspace

PARENT_TAG = "mlflow.parentRunId"
PREFECT_TAG = "prefect.flow_run_id"
NOTE_TAG = "mlflow.note.content"
TOKEN_TAG = "nudgeflow.token"
PARENT_TOKEN_TAG = "nudgeflow.parent_token"  # known even while the parent has no id yet
TRAINING_EXPERIMENT = {"mlflow.experimentKind": "custom_model_development"}  # it opens on runs, not on traces
PROBE_SECONDS = 3
SQLITE = "sqlite:///"


class Tracker:
    """The experiment of one registered model. Every call waits for MLflow, through minutes of its own retries."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        self.workspace = workspace
        self.name = name
        uri = workspace.tracking_uri
        if uri.startswith(SQLITE):
            with workspace.lock("mlflow-setup"):
                _create_database(Path(uri.removeprefix(SQLITE)))
        self.client = MlflowClient(uri)
        self.experiment_id = self._experiment()

    def find(self, token: str) -> Run | None:
        return next(iter(self.client.search_runs([self.experiment_id], f"tags.`{TOKEN_TAG}` = '{token}'")), None)

    def start(self, record: Record) -> str:
        tags = {TOKEN_TAG: record.token}
        return str(self.client.create_run(self.experiment_id, record.started, tags, record.name).info.run_id)

    def parent_tag(self, tags: Mapping[str, str]) -> dict[str, str]:
        """For a run that began while its parent could not reach MLflow."""
        if PARENT_TAG in tags or PARENT_TOKEN_TAG not in tags:
            return {}
        parent = self.find(tags[PARENT_TOKEN_TAG])
        return {PARENT_TAG: parent.info.run_id} if parent else {}

    def logged_steps(self, run: Run) -> set[tuple[str, int]]:
        histories = (self.client.get_metric_history(run.info.run_id, key) for key in run.data.metrics)
        return {(point.key, point.step) for history in histories for point in history}

    def settle_children(self, token: str, run_id: str) -> None:
        """End the children whose processes died before they could, and adopt those that reached MLflow first."""
        for child in self.client.search_runs([self.experiment_id], f"tags.`{PARENT_TOKEN_TAG}` = '{token}'"):
            if child.data.tags.get(PARENT_TAG) != run_id:
                self.client.set_tag(child.info.run_id, PARENT_TAG, run_id)
            if child.info.status == "RUNNING":
                self.client.set_terminated(child.info.run_id, "KILLED")

    def log_totals(self, run_id: str, metrics: Mapping[str, float]) -> None:
        self.client.log_batch(run_id, [Metric(*point) for point in as_points(metrics)])

    def log_datasets(self, run_id: str, datasets: Sequence[Mapping[str, Any]]) -> None:
        self.client.log_inputs(run_id, [dataset_input(dataset) for dataset in datasets])

    def log_path(self, run_id: str, path: Path) -> None:
        if path.is_dir():
            self.client.log_artifacts(run_id, str(path), path.name)
        elif path.exists():
            self.client.log_artifact(run_id, str(path))

    def _experiment(self) -> str:
        experiment = self.client.get_experiment_by_name(self.name)
        if experiment is None:
            # A server has its own artifact store. Otherwise MLflow would choose ./mlruns.
            served = self.workspace.tracking_uri.startswith(("http", "databricks"))
            location = None if served else self.workspace.state("mlflow", "artifacts", self.name).as_uri()
            try:
                return str(self.client.create_experiment(self.name, location, TRAINING_EXPERIMENT))
            except MlflowException:  # another run may have been quicker
                if (experiment := self.client.get_experiment_by_name(self.name)) is None:
                    raise
        if experiment.lifecycle_stage != "active":
            raise InputError(f"MLflow's experiment {self.name!r} is deleted. Restore it or set tracking.model_name.")
        return str(experiment.experiment_id)


def run_link(experiment_id: str, run_id: str) -> str:
    """An address within the MLflow UI, for Markdown that it shows."""
    return f"#/experiments/{experiment_id}/runs/{run_id}"


def server_is_away(workspace: Workspace) -> bool:
    """Answers within seconds, where any other call would retry for minutes."""
    if not workspace.tracking_uri.startswith("http"):
        return False
    try:
        server = get_default_host_creds(workspace.tracking_uri)
        http_request(server, "/health", "GET", max_retries=0, timeout=PROBE_SECONDS)
    except MlflowException:
        return True
    return False


def _create_database(path: Path) -> None:
    """MLflow makes its tables in many transactions, and cannot use a file in which it was interrupted."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            MlflowClient(f"{SQLITE}{scratch}/draft.db")
            rename_durably(Path(scratch, "draft.db"), path)
