"""A comparison's pipelines: one for the stages that all share, and one for each method and seed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveInt, field_serializer

from nudgeflow.comparison.methods import BEFORE_RL, Block, read_methods
from nudgeflow.comparison.results import Curve, Run
from nudgeflow.config.base import Section
from nudgeflow.errors import InputError
from nudgeflow.pipeline.graph import score_stage
from nudgeflow.pipeline.keys import KEY_LENGTH
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.stage import Stage
from nudgeflow.redaction import MASK, holds_secret
from nudgeflow.system.files import digest_value

RESULT = "comparison.json"
ONLY_AT_THE_ENDS = 10**9  # as `validate_every`: before the first step, and after the last


class StudyPlan(Section):
    """What `nudgeflow compare` was asked for: the parameter of its flow."""

    methods: list[str] = Field(min_length=1)
    """As on the command line. The first is the baseline."""
    seeds: list[int] = Field(min_length=1)
    """The values of `rl.seed`, and of `seed` too where the methods have their own SFT."""
    steps: PositiveInt | None = None
    """The steps of a method that gives none. By default, as many as `rl.phases` has in all."""
    validation_only: bool = False
    """Leave the benchmarks unscored, as when tuning."""
    clock: Literal["seconds", "cpu_seconds"] = "seconds"
    """The time that methods are compared by."""
    overrides: list[str] = []
    """As for `--set`."""

    @field_serializer("methods", "overrides")
    def _masked(self, texts: list[str]) -> list[str]:
        """Prefect and MLflow store and show the plan."""
        return [MASK if holds_secret(text) else text for text in texts]


@dataclass(frozen=True)
class Trial:
    """One method, trained with one seed."""

    method: str
    pipeline: Pipeline
    stages: list[Stage]  # those that follow the shared ones

    @property
    def seed(self) -> int | None:
        return self.pipeline.settings.rl.seed

    @property
    def title(self) -> str:
        return "before RL" if self.seed is None else f"{self.method}, seed {self.seed}"

    @property
    def benchmarks(self) -> dict[str, float]:
        return self.pipeline.finished["score"].result if "score" in self.pipeline.finished else {}

    def record(self) -> Run:
        manifests = [self.pipeline.finished[stage.name] for stage in self.stages]
        phases = [dict(manifest.result) for manifest in manifests if manifest.stage != "score"]
        if any(phase.get("skipped") for phase in phases):
            raise InputError("No row has a solution for SFT to train on, so its settings cannot be compared.")
        validations = [phase.pop("validation") for phase in phases]
        counts = {name for phase in phases for name, value in phase.items() if isinstance(value, int)}
        assert self.seed is not None
        return {
            "method": self.method,
            "seed": self.seed,
            "scores": {"validation": validations[-1]["score"], **self.benchmarks},
            "curve": _concatenated([validation["curve"] for validation in validations]),
            "totals": {name: sum(phase.get(name, 0) for phase in phases) for name in sorted(counts)},
            "stages": {manifest.stage: manifest.key for manifest in manifests},
        }


class Study:
    """A plan resolved against the workspace's settings: the shared stages, and the trials that follow them."""

    def __init__(self, plan: StudyPlan) -> None:
        self.plan, self.pipeline = plan, Pipeline.load([*plan.overrides, "feedback.dataset=null"])
        self.pipeline.provide_datasets()
        settings = self.pipeline.settings
        self.scored = bool(settings.benchmarks) and not plan.validation_only
        steps = plan.steps or sum(phase.steps for phase in settings.rl.phases)
        methods = read_methods(plan.methods, self._block("rl", {"phases": []}), steps)
        # If one method changes SFT, each trains its own, so that all costs count from the base model.
        self.own_kinds = ("sft", "rl") if any("sft" in block for block in methods.values()) else ("rl",)
        before_export = self.pipeline.before(self.pipeline.stage("export"))
        self.shared = [stage for stage in before_export if stage.kind not in self.own_kinds]
        # Seed by seed, so that a change in the machine's load falls on all methods alike.
        self.trials = [self._trial(name, rl | {"seed": seed}) for seed in plan.seeds for name, rl in methods.items()]
        has_sft = any(stage.name == "sft" for stage in self.shared)
        self.before_rl = self._trial(BEFORE_RL, {"phases": []}) if has_sft and self.scored else None

    @property
    def all_trials(self) -> list[Trial]:
        return [*([self.before_rl] if self.before_rl else []), *self.trials]

    @property
    def folder(self) -> Path:
        """Where the results go, once every trial has finished."""
        made = [[trial.title, *(each.key for each in trial.pipeline.finished.values())] for trial in self.all_trials]
        return self.pipeline.workspace.state("comparisons", digest_value([self.plan.clock, made])[:KEY_LENGTH])

    def share_stages(self) -> None:
        for trial in self.all_trials:
            trial.pipeline.finished |= self.pipeline.finished

    def check_sources(self) -> None:
        for trial in {trial.method: trial for trial in self.trials}.values():
            trial.pipeline.check_sources()

    def is_reported(self) -> bool:
        """Whether every stage is cached, and the results of these trials are already written."""
        if not all(map(self.pipeline.find, self.shared)):
            return False
        self.share_stages()
        cached = all(trial.pipeline.find(stage) for trial in self.all_trials for stage in trial.stages)
        return cached and (self.folder / RESULT).exists()

    def _block(self, name: str, when_off: Block) -> Block:
        block = self.pipeline.params.get(name)
        return block if isinstance(block, dict) else {} if block is None else when_off

    def _trial(self, method: str, block: Block) -> Trial:
        own: Block = {"rl": {key: value for key, value in block.items() if key != "sft"}}
        if "sft" in self.own_kinds:
            sft = self._block("sft", {}) | block.get("sft", {})
            sft |= {"validate_every": sft.get("validate_every") or ONLY_AT_THE_ENDS}
            if sft.get("select_by") == "loss":
                raise InputError(f"The method {method!r} needs SFT's score on validation. Set sft.select_by to score.")
            own |= {"sft": sft, "seed": block["seed"]}
        try:
            pipeline = Pipeline(self.pipeline.workspace, self.pipeline.params | own)
        except InputError as error:
            faults = str(error).partition("\n")[2]
            raise InputError(f"Correct the method {method!r}, whose phases stand in rl.phases:\n{faults}") from error
        if not all(phase.validate_every for phase in pipeline.settings.rl.phases):
            raise InputError(f"The method {method!r} turns validate_every off, and a comparison needs it. Remove that.")
        phases = [stage for stage in pipeline.stages if stage.kind in self.own_kinds]
        return Trial(method, pipeline, [*phases, *([score_stage(pipeline.settings)] if self.scored else [])])


def _concatenated(curves: list[dict[str, Any]]) -> Curve:
    """The phases end to end. A later phase's first point would repeat the last point of the one before."""
    joined = {name: list(values) for name, values in curves[0].items() if name != "loss"}
    for curve in curves[1:]:
        for name, values in joined.items():
            offset = 0 if name == "score" else values[-1]
            values += [offset + value for value in curve[name][1:]]
    return joined
