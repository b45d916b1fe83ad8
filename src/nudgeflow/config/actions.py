"""How an environment's actions become tokens, and back."""

from collections.abc import Sequence
from typing import Any

from nudgeflow.config.base import Section
from nudgeflow.config.model import ModelSettings

CODEC_FILE = "action_codec.json"


class ActionRange(Section):
    """What demonstrations fix: the number of discrete actions, or each continuous dimension's ends."""

    discrete: int | None = None
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()

    def describe(self) -> str:
        if self.discrete:
            return f"{self.discrete} discrete actions"
        ends = (", ".join(f"{value:.4g}" for value in each) for each in (self.low, self.high))
        return "{} numbers from [{}] to [{}]".format(len(self.low), *ends)


class ActionCodec(ActionRange):
    """A choice is a discrete action, or the bin of one dimension. Each choice is one token."""

    bins: int = 256
    chunk: int = 1

    @property
    def choices(self) -> int:
        return self.discrete or self.bins

    @property
    def length(self) -> int:
        """The tokens that answer one frame."""
        return self.chunk * (len(self.low) or 1)

    def encode(self, actions: Sequence[Any]) -> list[int]:
        """Of a chunk of actions. A value outside the range falls in the nearest bin."""
        if self.discrete:
            return [int(action) for action in actions]
        return [
            min(max(int((value - low) / (high - low) * self.bins), 0), self.bins - 1) if high > low else 0
            for action in actions
            for value, low, high in zip(action, self.low, self.high, strict=True)
        ]

    def decode(self, choices: Sequence[int]) -> list[Any]:
        """A bin stands for its middle."""
        if self.discrete:
            return list(choices)
        bins = iter(choices)
        return [
            [low + (next(bins) + 0.5) / self.bins * (high - low) for low, high in zip(self.low, self.high, strict=True)]
            for _ in range(self.chunk)
        ]

    def describe(self) -> str:
        return super().describe() + f" in {self.bins} bins" * (not self.discrete) + f", {self.chunk} a frame"


class ActionModel(ModelSettings):
    """An image-text model that is an action policy."""

    codec: ActionCodec
