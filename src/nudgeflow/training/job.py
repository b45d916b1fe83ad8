"""What any training run is given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.models.loading import located

MODEL_FOLDER = "model"
Metrics = dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Job:
    model: ModelSettings  # the base model
    output: Path  # receives the trained model, in `model/`
    compute: ComputeSettings = field(default_factory=ComputeSettings)
    seed: int = 0
    checkpoints: Path | None = None  # where to checkpoint, and to resume from
    report: Callable[[int, int, Metrics], None] = lambda step, steps, metrics: None

    def model_of(self, earlier_output: Path | None) -> ModelSettings:
        """The model that an earlier job wrote; with none, the base model."""
        return located(self.model, earlier_output and earlier_output / MODEL_FOLDER)
