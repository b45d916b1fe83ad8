"""What a stage's `run` function is given."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nudgeflow.config.pipeline import SPLITS
from nudgeflow.config.settings import Settings
from nudgeflow.pipeline.progress import Progress
from nudgeflow.pipeline.runs import StageRun
from nudgeflow.pipeline.stage import UP_TO_DATE, Stage, StageOutput
from nudgeflow.pipeline.store import CacheEntry
from nudgeflow.problem import Problem, read_problems
from nudgeflow.tracking.registry import Registry
from nudgeflow.workspace.repository import Workspace


def evaluation_file(name: str) -> str:
    """Where validation, holdout or a benchmark is in the output of `prepare`."""
    return f"{name}.jsonl" if name in SPLITS else f"benchmarks/{name}.jsonl"


@dataclass
class Context:
    """All that one attempt at a stage may read, and where it writes and reports.

    No key hashes this file, so it only says where things are. Code that shapes an output belongs elsewhere.
    """

    workspace: Workspace
    params: dict[str, Any]  # the settings as the user wrote them
    settings: Settings
    earlier: Mapping[str, StageOutput]  # every stage before, for the lineage and the report. Others read `inputs`
    stage: Stage
    entry: CacheEntry
    key_inputs: dict[str, Any]
    output: Path
    run: StageRun
    progress: Progress
    notes: list[str] = field(default_factory=list)  # sentences for the run's summary

    @property
    def inputs(self) -> dict[str, StageOutput]:
        """The outputs of the stages that this one declares, and so the only ones that its key covers."""
        return {name: self.earlier[name] for name in self.stage.inputs}

    @property
    def prepared(self) -> Path:
        """The folder of the splits."""
        return self.inputs["distil" if "distil" in self.stage.inputs else "prepare"].folder

    @property
    def checkpoints(self) -> Path:
        return self.entry.work / "checkpoints"

    @property
    def scratch(self) -> Path:
        """For files that only this attempt needs."""
        return self.entry.work / "scratch"

    @property
    def registry(self) -> Registry:
        return Registry(self.workspace, self.settings.tracking.model_name)

    @property
    def start_model(self) -> Path | None:
        """The folder of the registered version that training continues, if it continues one."""
        start = self.trained("start")
        # Relative, since a checkpoint records it and may be resumed where the workspace has another path.
        return start and (start / "model").relative_to(self.workspace.root)

    @property
    def is_up_to_date(self) -> bool:
        """Whether only feedback has something new for the version that training continues."""
        return bool((start := self.trained("start")) and (start / UP_TO_DATE).exists())

    @property
    def shipped_feedback(self) -> Path | None:
        """The output of `feedback`, if its model is the one that was exported."""
        return self.trained("feedback") if self.inputs["export"].result["shipped"] == "feedback" else None

    @property
    def evaluation_reward_model(self) -> Path | None:
        """The reward model that this run trained, if that is also the one which scores models."""
        return None if self.settings.evaluation.reward_model else self.trained("reward-model")

    def problems(self, split: str) -> list[Problem]:
        return list(read_problems(self.prepared / f"{split}.jsonl"))

    def evaluation_set(self, name: str) -> list[Problem]:
        """Every row of validation, holdout or a benchmark."""
        return list(read_problems(self.prepared / evaluation_file(name)))

    def scored_set(self, name: str) -> list[Problem]:
        """As `evaluation_set`, or one that `evaluate` derived from the champion's history."""
        if name in (*SPLITS, *self.settings.benchmarks):
            return self.evaluation_set(name)
        return list(read_problems(self.inputs["evaluate"].folder / f"{name}.jsonl"))

    def trained(self, name: str) -> Path | None:
        """The output of an input stage that trained a model. None if there is no such stage, or it was skipped."""
        made = self.inputs.get(name)
        return made.folder if made and not made.result.get("skipped") else None

    def report(self, step: int, total: int, metrics: dict[str, float]) -> None:
        self.run.log_metrics(metrics, step)
        self.progress.update(step, total, metrics)
