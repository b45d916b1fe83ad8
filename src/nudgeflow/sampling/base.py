"""What every engine offers: token ids go in; token ids and log-probabilities come out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from torch import Tensor

from nudgeflow.models.frame import Frame


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]  # requests with the same prompt share its computation
    max_tokens: int
    seed: int
    prefix: tuple[int, ...] = ()  # the response so far
    frame: Frame | None = None  # the image in the prompt, for an action policy
    grammar: str | None = None  # in llguidance's Lark. Only the tokens that it allows can be sampled

    @property
    def context(self) -> tuple[int, ...]:
        return self.prompt + self.prefix

    @property
    def longest(self) -> int:
        """The sequence's length if it never stops."""
        return len(self.prompt) + len(self.prefix) + self.max_tokens


@dataclass
class Completion:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # at the sampling temperature, among the allowed tokens
    finished: bool = False  # the last token is a stop token

    def add(self, token: int, logprob: float, stop_ids: frozenset[int]) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.finished = token in stop_ids

    def beginning(self, length: int | None = None) -> "Completion":
        """A copy of its first tokens; by default, of all that it has so far."""
        tokens = self.tokens[:length]
        return Completion(tokens, self.logprobs[:length], self.finished and len(tokens) == len(self.tokens))


class Weights(Protocol):
    """A policy, as an engine sees it. With several ranks, all of them must make each call."""

    def weights(self) -> Iterator[tuple[str, Tensor]]: ...

    def save(self, folder: Path, for_sampling: bool = False) -> None: ...


class Engine(Protocol):
    exact: bool  # its log-probabilities equal the trainer's, up to float32 rounding

    def generate(self, requests: Sequence[Request], temperature: float) -> list[Completion]:
        """One completion a request, in order. Temperature 0 is greedy."""
        ...

    def load_weights(self, policy: Weights) -> None:
        """Wake up, take the policy's weights, and forget what was computed with the old ones."""
        ...

    def release_memory(self) -> None:
        """A batch is over. The engine may give its memory back until it is next used."""
        ...

    def close(self) -> None: ...
