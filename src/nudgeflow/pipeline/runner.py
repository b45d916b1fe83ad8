"""Runs one stage in this process, unless its key is finished."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, suppress
from importlib import import_module
from typing import Any

from nudgeflow.pipeline.context import Context
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.progress import Progress
from nudgeflow.pipeline.runs import StageRun, deliver_late
from nudgeflow.pipeline.stage import Stage
from nudgeflow.pipeline.store import CacheEntry, Manifest
from nudgeflow.redaction import redact
from nudgeflow.system.files import digest_file, digest_files
from nudgeflow.tracking.record import numbers_in
from nudgeflow.tracking.tracker import PARENT_TOKEN_TAG


def execute_stage(
    pipeline: Pipeline, stage: Stage, tags: dict[str, str] | None, beat: Callable[[], None] = lambda: None
) -> Manifest:
    """`tags` go on the stage's MLflow run. If they are None, the first pipeline run to use the output logs that run.

    `beat` is the heartbeat. It is called on progress, and while waiting for another run that has the same key.
    """
    if PARENT_TOKEN_TAG not in (tags or {}):  # under a flow they are checked already, and a worker lacks some
        pipeline.check_sources()
    pipeline.pin_state(stage)
    key_inputs = pipeline.key_inputs(stage, here=True)
    entry = pipeline.entry(stage, key_inputs)
    with _lock(entry, beat):
        manifest = entry.manifest() or _compute(pipeline, stage, entry, key_inputs, tags, beat)
    pipeline.finished[stage.name] = manifest
    return manifest


def _lock(entry: CacheEntry, beat: Callable[[], None]) -> AbstractContextManager[Any]:
    lock = entry.workspace.lock(entry.key)
    with suppress(TimeoutError):
        return lock.acquire(timeout=0)
    print(f"{entry.stage}: waiting for another run that is computing it", file=sys.stderr, flush=True)
    while True:
        beat()
        with suppress(TimeoutError):
            return lock.acquire(timeout=0.2)


def _compute(
    pipeline: Pipeline,
    stage: Stage,
    entry: CacheEntry,
    key_inputs: dict[str, Any],
    tags: dict[str, str] | None,
    beat: Callable[[], None],
) -> Manifest:
    module, earlier = import_module(stage.module), pipeline.outputs_before(stage)
    plugins = {path: pipeline.keys.plugin(path) for path in stage.plugins}
    imported = [each for code in plugins.values() for each in code.modules if each != code.main]
    plugin_files = {path: digest_file(code.main.file) for path, code in plugins.items()}
    plugin_modules = {each.name: digest_file(each.file) for each in imported}
    output, started, image = entry.begin(), time.monotonic(), os.environ.get("NUDGEFLOW_IMAGE")
    is_deferred = tags is None
    tags = (tags or {}) | {"nudgeflow.stage": stage.name, "nudgeflow.key": entry.key}
    tags |= {"nudgeflow.image": image} if image else {}
    run = StageRun(entry, pipeline.settings.tracking.model_name, tags, key_inputs["settings"], is_deferred)
    with run, closing(Progress(stage.name, beat)) as progress:
        if stage.links_to_runs:
            for each in earlier.values():
                deliver_late(run.tracker, each.manifest)
        context = Context(
            pipeline.workspace,
            pipeline.params,
            pipeline.settings,
            earlier,
            stage,
            entry,
            key_inputs,
            output,
            run,
            progress,
        )
        result = module.run(context)
        run.record.datasets.extend(pipeline.datasets)
        # Totals get a prefix where they could be taken for a point on a curve of the same name.
        metrics = numbers_in({"total": result} if run.has_curves else result)
        run.log_metrics(metrics, step=0)
    files = digest_files(output)
    manifest = Manifest(
        stage=stage.name,
        key=entry.key,
        ingredients=key_inputs,
        files=files,
        sizes={name: (output / name).stat().st_size for name in files},
        result=result,
        metrics=metrics,
        curve=run.curve(stage.curve),
        notes=[redact(note) for note in context.notes],
        parent_token=tags.get(PARENT_TOKEN_TAG),
        image=image,
        seconds=round(time.monotonic() - started, 2),
        plugin_files=plugin_files,
        plugin_modules=plugin_modules,
        **run.stored,
    )
    entry.commit(output, manifest)
    return manifest
