"""Reads each dataset once, and records which version of it was read."""

from itertools import islice
from pathlib import Path
from typing import Any

from nudgeflow.data.ingest import ingest
from nudgeflow.data.readers.folders import describe_unread
from nudgeflow.data.remote import fetch
from nudgeflow.pipeline.context import Context
from nudgeflow.redaction import without_credentials
from nudgeflow.report.dataset_page import PAGES, dataset_page, demonstration_contents, problem_contents, render_dataset
from nudgeflow.system.files import write_text
from nudgeflow.tracking.record import as_datasets
from nudgeflow.workspace.datasets import dataset_digests, track_dataset
from nudgeflow.workspace.revision import fetched_folder

LISTED_FILES = 10  # in MLflow's own view of a dataset. The page has all


def run(context: Context) -> dict[str, Any]:
    workspace, settings = context.workspace, context.settings
    locations, datasets = {}, []
    for name in settings.data.names:
        source = settings.data.source(name)
        if source.is_remote:
            locations[name] = context.scratch / name
            origin = without_credentials(source.hub or source.repo or "generated")
            datasets.append({"name": name, "dvc_hash": None, "uri": origin, "revision": fetch(source, locations[name])})
        elif commit := settings.schedule.commit:
            locations[name] = fetched_folder(workspace, commit, name)
            dvc_hash = context.key_inputs["datasets"][name]
            datasets.append({"name": name, "dvc_hash": dvc_hash, "uri": f"data/{name}", "revision": commit})
        else:
            locations[name] = workspace.dataset(name)
            dvc_hash = track_dataset(workspace, name)
            datasets.append({"name": name, "dvc_hash": dvc_hash, "uri": f"data/{name}", "revision": None})
    if settings.gym:
        from nudgeflow.data.demonstrations.ingest import ingest_demonstrations

        counts = ingest_demonstrations(locations, context.output)
    else:
        counts = ingest(settings.data, locations, context.output, settings.model.prompt, settings.is_maths)
    if dataset_digests(workspace, settings) != context.key_inputs["datasets"]:
        raise RuntimeError("A dataset changed while it was being read.")
    for name, count in counts["datasets"].items():
        if "unread" in count:
            context.notes.append(describe_unread(f"the dataset {name}", count["unread"]))
    details = {name: _describe(context, name, locations[name], count) for name, count in counts["datasets"].items()}
    context.run.attach(context.output / PAGES)
    result = {"datasets": datasets, "counts": counts["datasets"], "details": details}
    context.run.record.datasets.extend(as_datasets(result))
    return result


def _describe(context: Context, name: str, location: Path, count: dict[str, Any]) -> dict[str, Any]:
    """Writes the dataset's page. Returns what MLflow shows of it, as text, since a number would become a metric."""
    read = demonstration_contents if context.settings.gym else problem_contents
    contents = read(context.output, name, location)
    write_text(context.output / dataset_page(name), render_dataset(name, contents, count))
    files = {file: f"{rows:,}" for file, rows in islice(contents.rows_by_file.items(), LISTED_FILES)}
    source = context.settings.data.source(name)
    return {
        "rows": f"{count['rows']:,}",
        "files": f"{len(contents.rows_by_file):,}",
        "rows_by_file": files,
        "columns": contents.columns,
        "hub": source.hub,
        "path": source.path,
    }
