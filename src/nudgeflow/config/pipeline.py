"""Settings of the stages after training, and of how they are recorded."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from nudgeflow.config.base import Section

SAMPLE_DATASET = "sample"
SPLITS = ("validation", "holdout")


class SampleDataSettings(Section):
    """The generated dataset `sample`. Once you edit or replace data/sample, it is no longer generated."""

    style: Literal["words", "sums"] = "words"
    """Word problems, or bare sums that a tiny model can learn."""
    rows: PositiveInt = 2000
    """How many problems to generate."""
    seed: NonNegativeInt = 0
    """The generator's own seed, so that changing the run's `seed` keeps the data."""


class ExportSettings(Section):
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The precision of the exported weights, which are the ones evaluated and registered."""


class SamplingSettings(Section):
    """Sampled answers, for Avg@k and pass@k. They are reported beside greedy accuracy, and the gate ignores them."""

    k: int = Field(default=8, ge=2)
    """Answers for each problem."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature."""


class EvaluationSettings(Section):
    max_new_tokens: PositiveInt = 256
    """An answer is cut at this length, and counted as truncated."""
    max_problems: PositiveInt | dict[str, PositiveInt] | None = None
    """Score at most this many problems of each set, or of each set named. Every run picks the same ones."""
    phases: Literal["none", "validation", "all"] = "validation"
    """The sets on which the RL phases before the last are scored."""
    sampling: SamplingSettings | None = None
    """Also sample several answers for each problem."""
    out_of_distribution: list[str] = []
    """The benchmarks to report as unlike the training data. All other sets count as in distribution."""
    slice_by: list[str] | None = None
    """The columns to break results down by, beside the prompt's length. By default, those with a few values."""


class GateSettings(Section):
    confidence: float = Field(default=0.95, ge=0.5, le=0.999)
    """The coverage of the two-sided intervals that the gate decides on."""
    min_gain: float = Field(default=0.0, ge=-1, lt=1)
    """The interval of the gain on holdout must lie above this. 0.01 is one point."""
    min_problems: int = Field(default=30, ge=2)
    """With fewer usable holdout problems, the champion is kept."""
    guards: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    """Benchmarks that must not regress, each with the largest drop allowed."""
    require_approval: bool = False
    """A model that passes is not promoted until a person runs `nudgeflow approve`."""


class TrackingSettings(Section):
    model_name: str = Field(default="nudgeflow", pattern=r"^\w[\w.-]*$")
    """The name in the MLflow Model Registry, and of the MLflow experiment."""
