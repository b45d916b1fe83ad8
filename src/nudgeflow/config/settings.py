"""The whole of params.yaml."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from nudgeflow.config.base import Section
from nudgeflow.config.data import DataSettings
from nudgeflow.config.distil import DistilSettings, schedule_after
from nudgeflow.config.environment import Environment, GymEnvironment
from nudgeflow.config.executor import ExecutorSettings, ScheduleSettings, runs_model, trains
from nudgeflow.config.feedback import FeedbackSettings
from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.config.pipeline import (
    SPLITS,
    EvaluationSettings,
    ExportSettings,
    GateSettings,
    NotifySettings,
    RetentionSettings,
    SampleDataSettings,
    TrackingSettings,
)
from nudgeflow.config.rewards import GENERAL_GRADERS, RewardSettings, entries_of
from nudgeflow.config.training import RlSettings, SftSettings


class Settings(Section):
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Seeds training and sampling. The splits do not depend on it."""
    model: ModelSettings = Field(default_factory=ModelSettings)
    """The base model, and whether all of it is tuned."""
    compute: ComputeSettings = Field(default_factory=ComputeSettings)
    """Device, precision and memory."""
    sample_data: SampleDataSettings | None = None
    """How to generate the dataset `sample`, if at all."""
    data: DataSettings
    """The datasets, their checks and their splits."""
    environment: Environment | None = None
    """Tools, or a Gymnasium environment, for the policy to act in."""
    rewards: RewardSettings = Field(default_factory=RewardSettings)
    """How answers are graded."""
    distil: DistilSettings | None = None
    """A teacher, which answers the rows that have no target."""
    sft: SftSettings | None = Field(default_factory=SftSettings)
    """Supervised fine-tuning on the worked solutions, or `off`."""
    rl: RlSettings = Field(default_factory=RlSettings)
    """The schedule of RL phases, or `off`."""
    feedback: FeedbackSettings = Field(default_factory=FeedbackSettings)
    """Learning from the ratings of served answers."""
    export: ExportSettings = Field(default_factory=ExportSettings)
    """The final model's format."""
    evaluation: EvaluationSettings = Field(default_factory=EvaluationSettings)
    """How models are scored."""
    gate: GateSettings = Field(default_factory=GateSettings)
    """What a new model must show to be promoted."""
    tracking: TrackingSettings = Field(default_factory=TrackingSettings)
    """Names in MLflow."""
    executor: ExecutorSettings = Field(default_factory=ExecutorSettings)
    """Where stages run, and how they are retried."""
    schedule: ScheduleSettings = Field(default_factory=ScheduleSettings)
    """What a scheduled run fetches first."""
    retention: RetentionSettings | None = None
    """Which old weights `gc` removes. Unset, it keeps those of every version."""
    notify: NotifySettings = Field(default_factory=NotifySettings)
    """The webhook that hears of failures and promotions."""

    @property
    def gym(self) -> GymEnvironment | None:
        """Set if the model is an action policy."""
        return self.environment if isinstance(self.environment, GymEnvironment) else None

    @property
    def benchmarks(self) -> list[str]:
        """The sets that are scored besides validation and holdout."""
        return list(self.gym.shifts) if self.gym else self.data.benchmarks

    @property
    def evaluation_rewards(self) -> RewardSettings:
        """The graders that score models: those of training, unless evaluation has its own."""
        graders = self.rewards.graders | self.evaluation.graders
        reward_model = self.evaluation.reward_model or self.rewards.reward_model
        return self.rewards.model_copy(update={"graders": graders, "reward_model": reward_model})

    @property
    def teaches_a_form(self) -> bool:
        """Whether the last model may be held to what SFT taught. RL from the base model may find a form of its own."""
        is_taught = bool(self.sft) and (not self.rl.phases or self.rl.start == "sft")
        is_warmed = bool(self.rl.phases and self.rl.warm_start)
        return (is_taught or is_warmed) and self.evaluation.constrain and self.environment is None

    @property
    def is_maths(self) -> dict[str, bool]:
        """Whether each dataset is maths, for those whose grader settles it, whatever their golds look like."""
        graders = self.evaluation.graders | self.rewards.graders
        named = {
            name: {entry.grader for entry in entries_of(graders[name])} for name in self.data.names if name in graders
        }
        return {name: "math" in each for name, each in named.items() if "math" in each or each <= {*GENERAL_GRADERS}}

    def gpus_used(self, stage: str) -> int:
        """The GPUs that a stage uses on each host, if there are any."""
        compute, scorer = self.compute, self.rewards.reward_model
        if not runs_model(stage) or compute.device in ("cpu", "mps"):
            return int(runs_model(stage) and scorer is not None and scorer.device.startswith("cuda"))
        if stage == "distil" and self.distil and self.distil.url:
            return 0
        engine = 1 if compute.engine.url or stage == "reward-model" else compute.engine.tensor_parallel
        return max(engine, compute.processes if trains(stage) else 1)

    @model_validator(mode="before")
    @classmethod
    def _schedule_for_a_teacher(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not isinstance(distil := given.get("distil"), dict):
            return given
        if not isinstance(rl := given.get("rl", "off"), dict) or "phases" in rl:
            return given | {"rl": rl}
        phases = schedule_after(distil)
        return given | {"rl": rl | {"phases": [{key: rl.get(key, each[key]) for key in each} for each in phases]}}

    @field_validator("rl", mode="before")
    @classmethod
    def _read_rl_off(cls, value: Any) -> Any:
        return {"phases": []} if value is False or value == "off" else value

    @field_validator("sft", mode="before")
    @classmethod
    def _read_off(cls, value: Any) -> Any:
        return None if value is False or value == "off" else value

    @model_validator(mode="after")
    def _check_the_environment(self) -> Self:
        for phase in self.rl.phases if self.environment else ():
            if reason := phase.unfit_for(acts=self.gym is not None):
                raise ValueError(f"phase {phase.name!r} {reason}")
        if self.gym and self.data.benchmarks:
            raise ValueError(
                "an action policy is scored in its environment; move data.benchmarks to environment.shifts"
            )
        if self.model.name == "builtin:vision" and not self.gym:
            raise ValueError("builtin:vision is an action policy; set an `environment` of kind gymnasium")
        return self

    @model_validator(mode="after")
    def _check_the_gpus(self) -> Self:
        """Checked early, since a late stage would otherwise fail after all the training."""
        stages = [*["sft"] * bool(self.sft), *(f"rl:{phase.name}" for phase in self.rl.phases)]
        stages += [*["feedback"] * bool(self.feedback.dataset), "export", "evaluate"]
        for stage in stages if self.executor.kind != "process" else ():
            if 0 < (given := self.executor.resources(stage).gpus or 0) < (used := self.gpus_used(stage)):
                raise ValueError(
                    f"`executor` gives {stage} {given} of the {used} GPUs that compute.processes or "
                    "compute.engine.tensor_parallel has it use. Raise its `gpus`, or lower those"
                )
        return self

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        if self.sft is None and not self.rl.phases:
            raise ValueError("sft is off and rl.phases is empty, so nothing would be trained. Turn one of them on")
        named = {"gate.guards": self.gate.guards, "evaluation.out_of_distribution": self.evaluation.out_of_distribution}
        for key, names in named.items():
            if unknown := set(names) - set(self.benchmarks):
                place = "environment.shifts" if self.gym else "data.benchmarks"
                raise ValueError(f"{key} names {unknown.pop()!r}, which is not a benchmark. Add it to {place}")
        if self.feedback.dataset in self.data.names:
            raise ValueError(
                f"{self.feedback.dataset!r} cannot be feedback.dataset and also in `data`, as disliked answers would "
                "pass for golds. Give the rated answers a dataset of their own"
            )
        if self.distil and (self.environment or not self.sft):
            raise ValueError(
                "a teacher writes single answers for SFT, so `distil` needs `sft` and no `environment`. Remove it"
            )
        if self.feedback.dataset and self.gym:
            raise ValueError("an action policy is not served, so it has no feedback. Remove feedback.dataset")
        self.evaluation_rewards.check_options()
        self.executor.check_phases([phase.name for phase in self.rl.phases])
        sets = [*SPLITS, *self.benchmarks]
        if isinstance(caps := self.evaluation.max_problems, dict) and (unknown := set(caps) - set(sets)):
            raise ValueError(f"evaluation.max_problems names {unknown.pop()!r}. The sets are: {', '.join(sets)}")
        return self
