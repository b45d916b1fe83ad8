"""All that a worker needs for one stage: packed from the flow's workspace, and unpacked into an empty one."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from nudgeflow.errors import FatalError
from nudgeflow.executors.base import Attempt
from nudgeflow.executors.pool.storage import Storage, files_in, stays_inside, stored_output
from nudgeflow.pipeline.kept_splits import kept_splits_files
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.request import Reply, StageRequest
from nudgeflow.pipeline.stage import LOCAL_INPUTS, Stage
from nudgeflow.pipeline.store import MANIFEST, CacheEntry, Manifest
from nudgeflow.system.files import digest_file, digest_value, write_json, write_text
from nudgeflow.workspace.datasets import local_names, track_dataset
from nudgeflow.workspace.repository import Workspace
from nudgeflow.workspace.revision import fetched_folder, fetched_pointer

# The files of an attempt's stored folder. The flow writes the first two, and the worker the others.
JOB, STOP, HEARTBEAT, RESULT = "job.json", "stop.json", "heartbeat.json", "result.json"
WHY_KEYS_DIFFER = {
    "code": "The worker has another version of nudgeflow. Install the flow's version there, or rebuild its image.",
    "plugins": "The worker has another version of a plugin. Install the flow's version there.",
    "models": "The worker sees another version of a model. Set its `revision`, or put its folder in the workspace.",
}


class JobSpec(BaseModel):
    """What job.json holds: the stage that a worker is to run, and where the storage has its inputs."""

    stage: str
    request: StageRequest
    key_inputs: dict[str, Any]
    inputs: list[Manifest]  # each one's `sizes` lists only the files that the worker is to fetch
    sources: dict[str, dict[str, str]]  # for each stored folder, files by their path in the workspace
    registry_id: str


class Result(BaseModel):
    status: int
    reply: Reply | None
    last_lines: list[str] = []  # of what the stage printed


def pack(attempt: Attempt, key_inputs: dict[str, Any], storage: Storage, folder: str) -> None:
    """Store the job in the attempt's folder, after whatever it needs that the storage lacks."""
    pipeline, stage, root = attempt.pipeline, attempt.stage, attempt.pipeline.workspace.root
    inputs = [_without_unread_weights(pipeline.finished[earlier.name], stage) for earlier in pipeline.before(stage)]
    for each in inputs:
        storage.upload(pipeline.folder(each.stage), _listed_files(each), stored_output(each.stage, each.key))
    keyed_on = [stage, *(each for each in pipeline.stages if stage.kind == "start" and each.kind in ("sft", "rl"))]
    paths = [*_plugin_paths(pipeline, keyed_on), *_dataset_paths(pipeline, stage)]
    paths += kept_splits_files(pipeline.workspace) if stage.kind == "prepare" else []
    paths += [pipeline.workspace.state("teacher")] if stage.kind == "distil" else []
    sources = {f"{folder}/files": _digests(root, paths)}
    for model in _model_folders(root, keyed_on):
        files = _digests(root, [model])
        sources[f"models/{digest_value(files)}"] = files  # kept, so that it is uploaded once
    for stored, files in sources.items():
        storage.upload(root, files, stored)
    job = JobSpec(
        stage=stage.name,
        request=StageRequest.model_validate_json(attempt.request.read_bytes()),
        key_inputs=key_inputs,
        inputs=inputs,
        sources=sources,
        registry_id=pipeline.workspace.registry_id(),
    )
    storage.write(f"{folder}/{JOB}", job.model_dump(mode="json"))


def unpack(job: JobSpec, storage: Storage, workspace: Workspace) -> Pipeline:
    """The workspace must be the current folder."""
    write_json(workspace.params, job.request.params)
    write_text(workspace.root / ".dvc" / "config", "[core]\n    no_scm = True\n    analytics = False\n")
    write_text(workspace.registry_id_override, job.registry_id)
    for stored, files in job.sources.items():
        storage.download(stored, files, workspace.root)
    pipeline = Pipeline(workspace, job.request.whole_params())
    for manifest in job.inputs:
        folder = CacheEntry(workspace, manifest.stage, manifest.key).folder
        storage.download(stored_output(manifest.stage, manifest.key), _listed_files(manifest), folder)
        write_json(folder / MANIFEST, manifest.model_dump())
        pipeline.finished[manifest.stage] = manifest
    pipeline.restore_state(pipeline.stage(job.stage), job.key_inputs)
    ours = pipeline.key_inputs(pipeline.stage(job.stage), here=True)
    _check_same_key(ours, job.key_inputs)
    job.key_inputs = ours  # the output's key has this worker's libraries
    return pipeline


def _check_same_key(ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    """Under any other key, the flow would not find the output, and would compute it again every night."""
    parts = (ours.keys() | theirs.keys()) - set(LOCAL_INPUTS)
    if differing := sorted(part for part in parts if ours.get(part) != theirs.get(part)):
        if differing == ["datasets"]:
            raise RuntimeError("A dataset changed while it was being sent.")
        raise FatalError(WHY_KEYS_DIFFER.get(differing[0], WHY_KEYS_DIFFER["code"]))


def _without_unread_weights(manifest: Manifest, reader: Stage) -> Manifest:
    """The manifest without the weights that the reader does not use. The other files are small."""
    parts = reader.inputs.get(manifest.stage)

    def is_read(name: str) -> bool:
        return parts is not None and (not parts or any(Path(name).is_relative_to(part) for part in parts))

    sizes = {name: size for name, size in manifest.sizes.items() if is_read(name) or not name.endswith(".safetensors")}
    return manifest.model_copy(update={"sizes": sizes})


def _listed_files(manifest: Manifest) -> dict[str, str]:
    return {name: manifest.files[name] for name in manifest.sizes}


def _model_folders(root: Path, stages: list[Stage]) -> list[Path]:
    """Those inside the workspace. A worker must have any other under the same path."""
    paths = {Path(name) for stage in stages for name, _ in stage.models}
    return [root / path for path in paths if stays_inside(path) and path.is_dir()]


def _plugin_paths(pipeline: Pipeline, stages: list[Stage]) -> Iterator[Path]:
    """Each plugin's whole package, whatever it imports from the workspace, and the modules at the root."""
    root = pipeline.workspace.root
    for plugin in {plugin for stage in stages for plugin in stage.plugins}:
        code = pipeline.keys.plugin(plugin)
        yield root / code.main.package
        yield from root.glob("*.py")
        for module in (module for module in code.modules if module.is_in_workspace):
            # A package may read files of its own. A bare folder, such as data/, may hold anything.
            is_package = (module.top / "__init__.py").exists()
            yield root / (module.top if is_package else module.file).relative_to(module.top.parent)


def _dataset_paths(pipeline: Pipeline, stage: Stage) -> Iterator[Path]:
    """The flow has fetched the datasets, so workers need no access to git or to the DVC remote."""
    workspace, commit = pipeline.workspace, pipeline.settings.schedule.commit
    names = {"ingest": local_names(pipeline.settings), "ratings": [str(pipeline.settings.feedback.dataset)]}
    for name in names.get(stage.kind, []):
        if commit and stage.kind == "ingest":
            yield from (fetched_pointer(workspace, commit, name), fetched_folder(workspace, commit, name))
        else:
            track_dataset(workspace, name)  # so that the hash which the worker reports can be restored from here
            yield from (workspace.dataset(name), workspace.root / ".dvcignore")


def _digests(root: Path, paths: Iterable[Path]) -> dict[str, str]:
    names = {file.relative_to(root) for file in files_in(paths)}
    return {name.as_posix(): digest_file(root / name) for name in names if "__pycache__" not in name.parts}
