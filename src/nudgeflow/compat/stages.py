"""What took the whole `Pipeline`, and now takes only the parts that it reads; and the old import patterns."""

import re
from pathlib import Path
from typing import Any

from nudgeflow.pipeline import context, provenance
from nudgeflow.pipeline.graph import Stage
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.progress import Progress
from nudgeflow.pipeline.stage_run import StageRun
from nudgeflow.pipeline.store import CacheEntry
from nudgeflow.pipeline.summary import gather_notes
from nudgeflow.problem import Problem, read_problems

FROM_IMPORT = re.compile(r"from nudgeflow([\w.]*) import (\([^)]*\)|.*)")
DOTTED_NAME = re.compile(r"\bnudgeflow\.([\w.]+)")
SIBLING_FILE = re.compile(r'with_name\("(\w+\.py)"\)')


class Context(context.Context):
    settings: Any = None  # it was a property, which the class itself had

    def __init__(
        self,
        pipeline: Pipeline,
        stage: Stage,
        entry: CacheEntry,
        ingredients: dict[str, Any],
        output: Path,
        run: StageRun,
        progress: Progress,
        notes: list[str] | None = None,
    ) -> None:
        parts = pipeline.workspace, pipeline.params, pipeline.settings, pipeline.outputs_before(stage)
        super().__init__(*parts, stage, entry, ingredients, output, run, progress, [] if notes is None else notes)
        self.pipeline = pipeline

    def problems(self, split: str) -> list[Problem]:
        return list(read_problems(self.pipeline.folder("prepare") / f"{split}.jsonl"))


def trace(pipeline: Pipeline, run: StageRun, key: str) -> dict[str, Any]:
    stage, entry = pipeline.stage("register"), CacheEntry(pipeline.workspace, "register", key)
    return provenance.trace(Context(pipeline, stage, entry, {}, entry.output, run, Progress(stage.name)))


def run_notes(pipeline: Pipeline) -> list[str]:
    return gather_notes(pipeline.settings, pipeline.finished.values())
