"""Describes the datasets that ingestion read in MLflow's terms: a source, a profile and a schema for each."""

import json
from collections.abc import Mapping
from typing import Any

from mlflow.entities import Dataset, DatasetInput

from nudgeflow.system.files import digest_value

MAX_DIGEST = 36  # MLflow's limit
SHORT_HASH = 8


def as_datasets(ingested: Mapping[str, Any]) -> list[dict[str, Any]]:
    """From the result of the ingest stage, which had no details in earlier releases."""
    details = ingested.get("details", {})
    return [dataset | {"details": details.get(dataset["name"], {})} for dataset in ingested["datasets"]]


def dataset_input(dataset: Mapping[str, Any]) -> DatasetInput:
    details = dataset.get("details", {})
    kind, source = _source({name: value for name, value in dataset.items() if name != "details"}, details)
    # MLflow keeps the first description of a name and digest, and one revision of a repository has many paths.
    place = digest_value([dataset["uri"], details.get("path")])[:SHORT_HASH]
    digest = dataset["dvc_hash"] or f"{dataset['revision'][: MAX_DIGEST - SHORT_HASH - 1]}-{place}"
    shown = {"schema": _schema(details), "profile": _profile(details)} if details else {}
    return DatasetInput(Dataset(dataset["name"], digest[:MAX_DIGEST], kind, json.dumps(source), **shown))


def _source(dataset: dict[str, Any], details: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Of the types that `mlflow.data.get_source` knows, only `code` can stand for a generator or a DVC repository."""
    if dataset["dvc_hash"]:
        return "local", dataset
    if details.get("hub"):
        return "hugging_face", dataset | {"path": details["hub"], "data_files": details["path"]}
    return "code", dataset | {"tags": dataset | {"path": details.get("path")}}


def _schema(details: Mapping[str, Any]) -> str:
    columns = [{"name": name, "type": kind, "required": False} for name, kind in details["columns"].items()]
    return json.dumps({"mlflow_colspec": columns})


def _profile(details: Mapping[str, Any]) -> str:
    """MLflow shows a line for each entry. It turns the underscores of a key into spaces, so no name is a key."""
    files = (f"{file} ({rows} rows)" for file, rows in details["rows_by_file"].items())
    lines = {f"file {number}": file for number, file in enumerate(files, 1)}
    return json.dumps({"rows": details["rows"], "files": details["files"]} | lines)
