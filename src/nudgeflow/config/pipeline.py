"""Settings of the stages after training, of how they are recorded, and of whom to tell."""

from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from nudgeflow.config.base import Section
from nudgeflow.config.rewards import GradersByDataset, RewardModelSettings

SAMPLE_DATASET = "sample"
SPLITS = ("validation", "holdout")

Event = Literal["failed", "promoted", "awaiting", "kept"]


class SampleDataSettings(Section):
    """The generated dataset `sample`. Once you edit or replace data/sample, it is no longer generated."""

    style: Literal["words", "reworded", "sums", "products", "gridworld"] = "words"
    """Word problems, all or only some of them worked; bare sums; products for a calculator; gridworld episodes."""
    rows: PositiveInt = 2000
    """How many problems, or episodes, to generate."""
    seed: NonNegativeInt = 0
    """The generator's own seed, so that changing the run's `seed` keeps the data."""


class ExportSettings(Section):
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The model is exported, scored and served in this. `auto` is bfloat16 from a billion parameters on."""
    ship: Literal["best", "last"] = "best"
    """Whose weights are exported: the best of SFT and the RL phases on validation, or the last of them."""


class SamplingSettings(Section):
    """Sampled answers, for Avg@k and pass@k. They are reported beside greedy accuracy, and the gate ignores them."""

    k: int = Field(default=8, ge=2)
    """Answers for each problem."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature."""


class EvaluationSettings(Section):
    max_new_tokens: PositiveInt = 256
    """An answer is cut at this length, and counted as truncated."""
    truncated: Literal["zero", "grade"] = "zero"
    """A truncated answer earns nothing, or is graded as it stands. It is never left out, as that would hide it."""
    constrain: bool = True
    """Where SFT teaches only a label, a letter or JSON, the new model and the base model can answer nothing else."""
    abstain_below: float | None = Field(default=None, gt=0, lt=1)
    """The new classifier abstains when its confidence is lower. Its score and the gate still count every answer."""
    pass_mark: float | None = Field(default=None, gt=0, le=1)
    """An answer scores 1 if its reward reaches this, and otherwise 0. By default its score is its reward."""
    graders: GradersByDataset = Field(default_factory=dict)
    """Like `rewards.graders`, and in its place wherever models are scored. Training does not learn from these."""
    reward_model: RewardModelSettings | None = None
    """A reward model for scoring, in place of the one that RL optimises."""
    max_problems: PositiveInt | dict[str, PositiveInt] | None = None
    """Score at most this many problems of each set, or of each set named. Every run picks the same ones."""
    phases: Literal["none", "validation", "all"] = "validation"
    """The sets on which the RL phases are reported. Choosing the stage to ship does not depend on it."""
    sampling: SamplingSettings | None = None
    """Also sample several answers for each problem."""
    out_of_distribution: list[str] = []
    """The benchmarks to report as unlike the training data. All other sets count as in distribution."""
    slice_by: list[str] | None = None
    """The columns to break results down by, beside the prompt's length. By default, those with a few values."""

    def cap(self, set_name: str) -> int | None:
        """The most problems of a set that are scored."""
        return self.max_problems.get(set_name) if isinstance(self.max_problems, dict) else self.max_problems

    @model_validator(mode="after")
    def _reward_model_is_trained(self) -> Self:
        if self.reward_model and self.reward_model.train:
            raise ValueError("only rewards.reward_model can be trained; name a trained model here, and remove `train`")
        return self


class GateSettings(Section):
    confidence: float = Field(default=0.95, ge=0.5, le=0.999)
    """The chance, at least, that a champion is never replaced by a model that is no better, however many try."""
    min_gain: float = Field(default=0.0, ge=-1, lt=1)
    """A model must be ahead by more than this, beyond chance. 0.01 is one point."""
    min_problems: int = Field(default=30, ge=2)
    """With fewer usable problems, nothing is promoted."""
    retired_labels: list[str] = []
    """Labels that a new model may forget."""
    guards: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    """Benchmarks that must not regress, each with the largest drop allowed."""
    require_approval: bool = False
    """A model that passes is not promoted until a person runs `nudgeflow approve`."""

    @field_validator("retired_labels", mode="before", json_schema_input_type=list[str | int | bool])
    @classmethod
    def _as_text(cls, labels: Any) -> Any:
        """YAML reads the labels `3` and `true` as other types."""
        if not isinstance(labels, list):
            return labels
        return [str(label).lower() if isinstance(label, int) else label for label in labels]


class RetentionSettings(Section):
    """It never touches the champion, its predecessor, what they started from, or a version with an alias."""

    versions: PositiveInt = 7
    """This many of the newest versions keep their weights in the registry. Older ones keep only their records."""
    outputs: NonNegativeInt = 1
    """This many of the newest versions also keep their stages' outputs in the workspace."""


class TrackingSettings(Section):
    model_name: str = Field(default="nudgeflow", pattern=r"^\w[\w.-]*$")
    """The name in the MLflow Model Registry, and of the MLflow experiment."""


class NotifySettings(Section):
    webhook_variable: str = "NUDGEFLOW_WEBHOOK_URL"
    """The environment variable that holds the webhook's URL, which is a secret. While it is unset, nobody is told."""
    events: list[Event] = ["failed", "promoted", "awaiting"]
    """What is worth a message. `awaiting` is a model that passed the gate and waits for approval."""
