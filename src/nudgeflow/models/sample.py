"""What the trainer sees of a demonstration or an episode."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np
import torch
from torch import Tensor

from nudgeflow.models.frame import Frame


class Author(StrEnum):
    """Who wrote a token of an action."""

    POLICY = "policy"
    CORRECTOR = "corrector"
    REPLAY = "replay"
    MIXTURE = "mixture"  # of policy and teacher


@dataclass(frozen=True, eq=False)
class Sample:
    """A sequence of token ids, of which T are trained on. Prompts, replayed prefixes and later observations are not.

    For `[prompt prompt action action tool tool action]`, `trained` is `[2, 3, 6]`. The fields after it have one value
    for each trained token, and are empty in a demonstration.
    """

    tokens: Sequence[int]
    trained: Sequence[int]  # positions, ascending
    authors: Sequence[Author] = ()
    sampled_T: Tensor = field(default_factory=lambda: torch.empty(0))  # the sampler's log-probabilities; NaN if given
    advantages_T: Tensor = field(default_factory=lambda: torch.empty(0))
    old_T: Tensor | None = None  # the log-probabilities before the step; None while the weights are still those
    teacher_view: "Sample | None" = None  # the same actions, if the teacher sees them after another prompt
    frame: Frame | None = None  # the image that the placeholders among the tokens stand for
    value: tuple[float, float] | None = None  # for an action: the value head's estimate before the step, and its target
    allowed_TV: np.ndarray | None = None  # packed bits. If given, each probability is among the allowed tokens

    @classmethod
    def of(cls, prompt: Sequence[int], response: Sequence[int]) -> "Sample":
        return cls((*prompt, *response), range(len(prompt), len(prompt) + len(response)))

    @property
    def corrected(self) -> bool:
        return Author.CORRECTOR in self.authors

    def __len__(self) -> int:
        return len(self.trained)
