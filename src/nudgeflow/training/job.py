"""What any training run is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nudgeflow.config.executor import GRACE_SECONDS
from nudgeflow.config.forms import Form
from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.envs import EnvFactory
from nudgeflow.models.loading import model_at
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grader
from nudgeflow.rewards.metric import MEAN_REWARD, Metric

MODEL_FOLDER = "model"
Metrics = dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Job:
    """Which model is trained, on what hardware, and where its output, checkpoints and reports go."""

    model: ModelSettings  # the base model
    output: Path  # receives the trained model, in `model/`
    compute: ComputeSettings = field(default_factory=ComputeSettings)
    seed: int = 0
    checkpoints: Path | None = None  # where to checkpoint, and to resume from
    rendezvous_folder: Path | None = None  # with several hosts, a shared folder in which the others find the job
    grace_seconds: float = GRACE_SECONDS  # from SIGTERM until torchrun kills the ranks
    report: Callable[[int, int, Metrics], None] = lambda step, steps, metrics: None

    def model_of(self, earlier_output: Path | None) -> ModelSettings:
        """The model that an earlier job wrote; with none, the base model."""
        return model_at(self.model, earlier_output and earlier_output / MODEL_FOLDER)


@dataclass(frozen=True, kw_only=True)
class PhaseInputs:
    """What an RL phase, or SFT, may be given besides its problems."""

    start: Path | None = None  # the output of an earlier job; None is the base model
    reference: Path | None = None  # likewise
    demonstrations: Sequence[Problem] = ()  # what `databc` imitates
    validation: Sequence[Problem] = ()  # what `validate_every` scores
    weights: Mapping[str, float] | None = None  # each dataset's share of the draws
    metric: Metric = MEAN_REWARD  # what `validate_every` measures
    form: Form | None = None  # what the answers on validation are held to
    validation_grader: Grader | None = None  # by default, the one that rewards the episodes
    env: EnvFactory | None = None  # what the policy acts in, in place of answering once to a grader
    validation_env: EnvFactory | None = None  # the same for `validate_every`; by default `env`


FROM_BASE = PhaseInputs()
