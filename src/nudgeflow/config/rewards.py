"""The `rewards:` block: which grader scores which dataset, and under what limits."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from nudgeflow.config.base import Section
from nudgeflow.system.plugins import IMPORT_PATH_PATTERN

BUILT_IN_GRADERS = ("math", "code", "reward-model")


def _known_graders(graders: dict[str, str]) -> dict[str, str]:
    for dataset, name in graders.items():
        if name not in BUILT_IN_GRADERS and not re.match(IMPORT_PATH_PATTERN, name):
            choices = ", ".join(BUILT_IN_GRADERS)
            raise ValueError(f"{dataset}: {name!r} is no grader. Use {choices} or package.module:function.")
    return graders


GradersByDataset = Annotated[dict[str, str], AfterValidator(_known_graders)]


class CodeSettings(Section):
    sandbox: Literal["bubblewrap", "none"] = "bubblewrap"
    """`none` runs generated programs with your own rights, files and network."""
    processes: int = Field(default=16, ge=1)
    """Processes and threads that a program may have at once."""
    output_mb: int = Field(default=16, ge=1)
    """The most that a program may print, return or write to /tmp."""
    packages: tuple[str, ...] = ("numpy", "sortedcontainers")
    """Packages that a program may import beside the standard library, where they are installed."""


class RewardTrainingSettings(Section):
    epochs: int = Field(default=1, ge=1)
    """Passes over the preference pairs."""
    max_steps: int | None = Field(default=None, ge=1)
    """Stop after this many optimiser steps, even within an epoch."""
    batch_size: int = Field(default=8, ge=1)
    """Pairs in an optimiser step."""
    learning_rate: float = Field(default=2e-5, gt=0)
    """AdamW's first learning rate, which falls linearly to zero."""


class RewardModelSettings(Section):
    name: str
    """A sequence classifier, by hub name or folder. With `train`, the model to start from: any language model."""
    revision: str | None = None
    """The hub commit, tag or branch."""
    max_tokens: int = Field(default=1024, ge=8)
    """A longer conversation loses its beginning, so that the reply is always scored."""
    device: str = "auto"
    """A torch device; `auto` is the GPU where there is one."""
    train: RewardTrainingSettings | None = None
    """Set this, even to `{}`, to train the reward model on the data's preference pairs first."""


class RewardSettings(Section):
    graders: GradersByDataset = Field(default_factory=dict)
    """Dataset name to `math`, `code`, `reward-model` or `package.module:function`. Others go by their kind."""
    seconds: float = Field(default=5.0, gt=0)
    """CPU time for one answer, one stdin test, or all of a program's calls. Four times that may pass on the clock."""
    wait_seconds: float | None = Field(default=None, gt=0)
    """The longest wait for a grader of your own, such as one that asks a judge. By default, four times `seconds`."""
    memory_mb: int = Field(default=1024, ge=128)
    """Memory for each grading process."""
    workers: int | None = Field(default=None, ge=1)
    """Responses graded at once; by default, one for each usable core, up to 16."""
    max_error_rate: float = Field(default=0.05, ge=0, le=1)
    """The stage stops when a grader fails on a larger share of a phase's responses, or of one model's on one set."""
    retries: int = Field(default=3, ge=0, le=10)
    """Further tries of a response whose grader met an outage or waited too long. Then it is left out."""
    retry_delay_seconds: float = Field(default=1.0, ge=0)
    """The wait before the first of those. It doubles each time."""
    code: CodeSettings = CodeSettings()
    """The sandbox for generated programs."""
    reward_model: RewardModelSettings | None = None
    """The grader of dialogue."""

    @model_validator(mode="after")
    def _reward_model_is_named(self) -> Self:
        if "reward-model" in self.graders.values() and self.reward_model is None:
            raise ValueError("The reward-model grader needs a model. Set rewards.reward_model.name.")
        return self

    @property
    def plugins(self) -> list[str]:
        """The import paths of the user's own graders."""
        return sorted(set(self.graders.values()) - set(BUILT_IN_GRADERS))
