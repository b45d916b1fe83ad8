"""What a stage's `run` function is given."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nudgeflow.config.settings import Settings
from nudgeflow.pipeline.graph import Stage
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.progress import Progress
from nudgeflow.pipeline.store import Entry
from nudgeflow.problem import Problem, read_problems
from nudgeflow.tracking.registry import Registry
from nudgeflow.tracking.runs import StageRun


@dataclass
class Context:
    pipeline: Pipeline
    stage: Stage
    entry: Entry
    ingredients: dict[str, Any]
    output: Path
    run: StageRun
    progress: Progress
    notes: list[str] = field(default_factory=list)  # sentences for the run's summary

    @property
    def settings(self) -> Settings:
        return self.pipeline.settings

    @property
    def checkpoints(self) -> Path:
        return self.entry.work / "checkpoints"

    @property
    def scratch(self) -> Path:
        """For files that only this attempt needs."""
        return self.entry.work / "scratch"

    @property
    def registry(self) -> Registry:
        return Registry(self.pipeline.workspace, self.settings.tracking.model_name)

    def problems(self, split: str) -> list[Problem]:
        return list(read_problems(self.pipeline.folder("prepare") / f"{split}.jsonl"))

    def trained(self, name: str) -> Path | None:
        """The output of an input stage that trained a model. None if there is no such stage, or it was skipped."""
        if name not in self.stage.inputs or self.pipeline.finished[name].result.get("skipped"):
            return None
        return self.pipeline.folder(name)

    def report(self, step: int, total: int, metrics: dict[str, float]) -> None:
        self.run.log_metrics(metrics, step)
        self.progress.update(step, total, metrics)
