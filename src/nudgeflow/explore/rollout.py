"""A rollout is token ids with provenance. Sampled text is never encoded again."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from torch import Tensor

from nudgeflow.models.chat import Chat, Tokens
from nudgeflow.models.packing import Span
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade
from nudgeflow.sampling.base import Completion, Request


class Source(StrEnum):
    """Who wrote a token of the response."""

    POLICY = "policy"
    CORRECTOR = "corrector"
    REPLAY = "replay"
    MIXTURE = "mixture"  # of policy and teacher


@dataclass(eq=False)
class Rollout:
    problem: Problem
    prompt: Tokens
    limit: int  # the longest response
    policy_version: int  # the number of steps behind the weights that sampled it
    assisted: bool = False  # it may get help, so it is no control
    tokens: list[int] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # the sampler's; NaN for tokens that were not sampled
    finished: bool = False
    cuts: list[tuple[int, list[int]]] = field(default_factory=list)  # where a judge cut, and what it removed
    grade: Grade | None = None
    values_T: Tensor | None = None  # the critic's, before each trained token

    @property
    def room(self) -> int:
        return 0 if self.finished else self.limit - len(self.tokens)

    @property
    def replayed(self) -> int:
        return self.sources.count(Source.REPLAY)

    @property
    def span(self) -> Span:
        """What is trained on. A replayed prefix counts as prompt."""
        return Span((*self.prompt, *self.tokens), len(self.prompt) + self.replayed)

    @property
    def reward(self) -> float:
        assert self.grade is not None and self.grade.reward is not None
        return self.grade.reward

    @property
    def correct(self) -> bool:
        return self.grade is not None and self.grade.verdict == "correct"

    def request(self, seed: int, at_most: int | None = None) -> Request:
        return Request(self.prompt, min(self.room, at_most or self.room), seed, tuple(self.tokens))

    def extend(self, completion: Completion, source: Source = Source.POLICY) -> None:
        self.tokens += completion.tokens
        self.sources += [source] * len(completion.tokens)
        self.logprobs += completion.logprobs
        self.finished = completion.finished

    def insert(self, tokens: Sequence[int], source: Source) -> None:
        fitting = list(tokens[: self.room])
        self.extend(Completion(fitting, [math.nan] * len(fitting)), source)

    def cut(self, length: int) -> None:
        self.cuts = [cut for cut in self.cuts if cut[0] <= length] + [(length, self.tokens[length:])]
        del self.tokens[length:], self.sources[length:], self.logprobs[length:]
        self.finished = False

    def describe(self, chat: Chat) -> dict[str, Any]:
        """For people: the response as runs of text by author, with what a judge removed marked `cut`."""
        labelled: list[tuple[str, int]] = list(zip(self.sources, self.tokens, strict=True))
        for position, removed in reversed(self.cuts):
            labelled[position:position] = [("cut", token) for token in removed]
        return {
            "policy_version": self.policy_version,
            "problem": self.problem.id,
            "prompt": self.problem.text,
            "answer": self.problem.answer,
            "segments": [
                {"source": str(source), "text": chat.text([token for _, token in run])}
                for source, run in itertools.groupby(labelled, key=lambda pair: pair[0])
            ],
            "reward": self.reward,
            "correct": self.correct,
        }


Group = list[Rollout]


def graded(groups: Sequence[Group]) -> list[Group]:
    """Without the rollouts that are masked or excused, and the groups that this leaves with no control."""
    kept = [[each for each in group if each.grade and each.grade.reward is not None] for group in groups]
    return [group for group in kept if any(not rollout.assisted for rollout in group)]


def rewards_differ(group: Group) -> bool:
    return len({rollout.reward for rollout in group}) > 1
