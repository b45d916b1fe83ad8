"""Reads each dataset once, and records which version of it was read."""

from typing import Any

from nudgeflow.data.ingest import ingest
from nudgeflow.data.readers.folders import describe_unread
from nudgeflow.data.remote import fetch
from nudgeflow.pipeline.context import Context
from nudgeflow.system.redaction import without_credentials
from nudgeflow.workspace.datasets import dataset_digests, track_dataset
from nudgeflow.workspace.revision import fetched_folder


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
            dvc_hash = context.ingredients["datasets"][name]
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
    if dataset_digests(workspace, settings) != context.ingredients["datasets"]:
        raise RuntimeError("A dataset changed while it was being read.")
    for name, count in counts["datasets"].items():
        if "unread" in count:
            context.notes.append(describe_unread(f"the dataset {name}", count["unread"]))
        context.notes += [
            f"Warning: {name}: {each.replace('.NAME.', f'.{name}.')}" for each in count.get("warnings", ())
        ]
    return {"datasets": datasets, "counts": counts["datasets"]}
