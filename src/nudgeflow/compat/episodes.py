"""Spans, rollouts and explorers, rebuilt on samples, episodes and explorations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from nudgeflow.config import parts
from nudgeflow.config.training import Phase
from nudgeflow.envs import graded_answers
from nudgeflow.explore.collector import Attempt, Collector
from nudgeflow.explore.episode import Episode, Turn
from nudgeflow.explore.exploration import Exploration
from nudgeflow.explore.intervention import Intervention
from nudgeflow.explore.judges import Judge
from nudgeflow.explore.mentor import Mentor, Mixer
from nudgeflow.explore.replay import Replay
from nudgeflow.models.chat import Chat, Tokens
from nudgeflow.models.sample import Author
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade
from nudgeflow.sampling import Completion, Engine, Request
from nudgeflow.sampling.sampler import BatchSampler

Appraiser = Callable[[Sequence[Any]], list[Tensor]]


@dataclass(frozen=True)
class Span:
    tokens: Sequence[int]
    start: int
    trained = property(lambda self: range(self.start, len(self.tokens)))

    def __len__(self) -> int:
        return len(self.tokens) - self.start


@dataclass(eq=False)
class Rollout:
    """An episode of one turn that is changed in place. What it lacks, it takes from that episode."""

    problem: Problem
    prompt: Tokens
    limit: int
    policy_version: int
    assisted: bool = False
    tokens: list[int] = field(default_factory=list)
    sources: list[Author] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finished: bool = False
    cuts: list[tuple[int, Any]] = field(default_factory=list)
    grade: Grade | None = None
    values_T: Tensor | None = None
    origin: Turn = field(default=Turn((), 0), init=False, repr=False)
    episode = property(lambda self: Episode(self.problem, (self.turn,), self.assisted))
    span = property(lambda self: Span((*self.prompt, *self.tokens), len(self.prompt) + self.replayed))
    room = property(lambda self: self.turn.room)
    turns, samples, length, replayed, reward, correct = (
        property(lambda self, name=name: getattr(self.episode, name))  # type: ignore[misc]
        for name in ("turns", "samples", "length", "replayed", "reward", "correct")
    )

    @classmethod
    def of(cls, episode: Episode) -> "Rollout":
        turn = episode.turns[0]
        rollout = cls(episode.problem, turn.prompt, turn.limit, turn.policy_version, episode.assisted, grade=turn.grade)
        rollout._become(turn)
        return rollout

    @property
    def turn(self) -> Turn:
        action = {"tokens": self.tokens, "authors": self.sources, "logprobs": self.logprobs, "cuts": self.cuts}
        same = {name: getattr(self, name) for name in ("prompt", "limit", "policy_version", "finished", "grade")}
        return replace(self.origin, **same, **{name: tuple(each) for name, each in action.items()})  # type: ignore[arg-type]

    def _become(self, turn: Turn) -> None:
        self.origin, self.finished, self.cuts = turn, turn.finished, [(at, list(cut)) for at, cut in turn.cuts]
        self.tokens, self.sources, self.logprobs = list(turn.tokens), list(turn.authors), list(turn.logprobs)

    def request(self, seed: int, at_most: int | None = None) -> Request:
        return replace(self.turn.request(at_most), seed=seed)

    def extend(self, completion: Completion, source: Author = Author.POLICY) -> None:
        self._become(self.turn.extend(completion, source))

    def insert(self, tokens: Sequence[int], source: Author) -> None:
        self._become(self.turn.insert(tokens, source))

    def cut(self, length: int) -> None:
        self._become(self.turn.cut(length))

    def describe(self, chat: Chat) -> dict[str, Any]:
        return dict(self.episode.describe(chat))


Group = list[Rollout]


class AsRollout:
    """Lends `Episode` what a rollout had."""

    prompt, limit, policy_version, tokens, sources, logprobs, finished, cuts, span = (
        property(lambda self, name=name: getattr(Rollout.of(self), name))  # type: ignore[misc]
        for name in ("prompt", "limit", "policy_version", "tokens", "sources", "logprobs", "finished", "cuts", "span")
    )
    start = property(lambda sample: sample.trained[0])  # for `Sample`


@dataclass
class Supervision:
    rollout: Rollout
    reviews_left: int
    settled: int = 0


class Explorer:
    """An exploration with a collector of its own, which leaves its rollouts ungraded."""

    appraise: Appraiser | None = None
    state = property(lambda self: self.exploration.state, lambda self, new: setattr(self.exploration, "state", new))

    def __init__(self, phase: Phase, engine: Engine, chat: Chat) -> None:
        self.phase, self.engine, self.chat, self.exploration = phase, engine, chat, Exploration(phase)

    def roll_out(self, problems: Sequence[Problem], step: int, rng: np.random.Generator) -> list[Group]:
        planned, sampler = self.exploration.plan(problems, step, rng), BatchSampler(self.engine)
        sampler.version, phase = step, self.phase
        seeded: list[list[Attempt]] = [[replace(a, seed=int(rng.integers(2**32))) for a in each] for each in planned]
        collector = Collector(
            sampler, graded_answers(self), self.chat, phase.max_new_tokens, phase.temperature, "grade"
        )
        return [[Rollout.of(_regraded(each, None)) for each in group] for group in collector.collect(seeded)]

    def grade(self, problems: Sequence[Problem], responses: Sequence[str]) -> list[Grade]:
        return [Grade.of("wrong")] * len(problems)

    def observe(self, groups: Sequence[Group], step: int, rng: np.random.Generator) -> dict[str, float]:
        # Any rollout that is handed in counts, also one with no grade.
        episodes = [[_regraded(each, each.grade or Grade.of("wrong")) for each in group] for group in groups]
        metrics, candidates = self.exploration.observe(episodes, step), self.exploration.candidates(episodes, step)
        valued = [each for group in candidates for each in group]
        values = self.appraise([Rollout.of(each).span for each in valued]) if self.appraise and valued else []
        return metrics | self.exploration.store(candidates, dict(zip(valued, values, strict=False)), rng)

    def hand_over(self, output: Path) -> None:
        self.exploration.hand_over(output)

    def new_groups(self, problems: Sequence[Problem], step: int, assisted: int = 0) -> list[Group]:
        size, groups = self.phase.group_size, []
        for problem, prompt in zip(problems, self.chat.prompts([each.messages for each in problems]), strict=True):
            limit = self.chat.room(len(prompt), self.phase.max_new_tokens)
            groups.append([Rollout(problem, prompt, limit, step, index >= size - assisted) for index in range(size)])
        return groups

    def sample(self, rollouts: Sequence[Rollout], rng: np.random.Generator, at_most: int | None = None) -> None:
        live = [rollout for rollout in rollouts if rollout.room]
        requests = [rollout.request(int(rng.integers(2**62)), at_most) for rollout in live]
        for rollout, completion in zip(live, self.engine.generate(requests, self.phase.temperature), strict=True):
            rollout.extend(completion)


def _regraded(episode: Any, grade: Grade | None) -> Episode:
    return Episode(episode.problem, (replace(episode.turns[0], grade=grade),), episode.assisted)


class InterventionExplorer(Explorer):
    def __init__(self, phase: Phase, engine: Engine, chat: Chat, settings: Any, judge: Judge) -> None:
        super().__init__(phase, engine, chat)
        self.exploration = Intervention(phase, chat, settings, judge)


class MentorExplorer(Explorer):
    def __init__(self, phase: Phase, engine: Engine, chat: Chat, settings: parts.MentorExplore, mix: Mixer) -> None:
        super().__init__(phase, engine, chat)
        self.exploration = Mentor(phase, settings, mix)


class ReplayExplorer(Explorer):
    exploration: Replay
    buffer = property(lambda self: self.exploration.buffer)

    def __init__(self, phase: Phase, engine: Engine, chat: Chat, settings: Any, problems: Any, appraise: Any) -> None:
        super().__init__(phase, engine, chat)
        self.exploration, self.appraise = Replay(phase, chat, settings, problems), appraise
        self.exploration.needs_values = appraise is not None

    def probability(self, step: int) -> float:
        return self.exploration.probability(step)

    def take_over(self, previous_output: Path) -> None:
        self.exploration.take_over(previous_output)


def explorer_of(exploration: Exploration, engine: Engine, chat: Chat, appraise: Appraiser) -> Explorer:
    kinds: dict[type, type[Explorer]] = {
        Intervention: InterventionExplorer,
        Mentor: MentorExplorer,
        Replay: ReplayExplorer,
    }
    explorer = object.__new__(kinds.get(type(exploration), Explorer))
    Explorer.__init__(explorer, exploration.phase, engine, chat)
    explorer.exploration, explorer.appraise = exploration, appraise if exploration.needs_values else None
    return explorer
