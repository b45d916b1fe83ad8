"""An episode is token ids with provenance. Its records never change: each method returns a new one."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import GetPydanticSchema
from pydantic_core.core_schema import any_schema

from nudgeflow.envs import Observation
from nudgeflow.models.chat import Chat, Tokens
from nudgeflow.models.frame import Frame
from nudgeflow.models.prefix_tree import shared_length
from nudgeflow.models.sample import Author, Sample
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade
from nudgeflow.sampling import Completion, Request, Response

# Checkpoints save queued turns through pydantic, which cannot describe images. Queued turns never have one.
_OPAQUE = GetPydanticSchema(lambda *_: any_schema())


class Review(NamedTuple):
    """What came of showing an action in progress to a judge."""

    chunk: int  # how many chunks the policy had written
    unparsable: bool = False
    accepted: Tokens | None = None  # if the judge intervened, the tokens that it kept


@dataclass(frozen=True)
class Turn:
    """One observation, the action that answers it, and the grade that the action earned."""

    prompt: Tokens  # the observation: all that the policy sees
    limit: int  # the longest action
    policy_version: int = 0  # the number of steps behind the weights that sample it
    seed: int = 0  # of its next request
    tokens: Tokens = ()
    authors: tuple[Author, ...] = ()
    logprobs: tuple[float, ...] = ()  # the sampler's; NaN for tokens that were not sampled
    finished: bool = False  # the action ends in a stop token
    cuts: tuple[tuple[int, Tokens], ...] = ()  # where a judge cut, and what it removed
    reviews: tuple[Review, ...] = ()
    entropies: Sequence[float] = ()  # the policy's, where a mentor measured them
    response: Response | None = None  # the action as text
    grade: Grade | None = None
    truncated: bool = False  # a limit ended the episode here, and not the task
    frame: Annotated[Frame | None, _OPAQUE] = None  # the image in the prompt
    history: tuple[str, ...] = ()  # each earlier turn with its feedback, as text
    feedback: str = ""  # what the environment answered
    last_seen: Annotated[Observation | None, _OPAQUE] = None  # after an episode's last action

    @property
    def room(self) -> int:
        return 0 if self.finished else self.limit - len(self.tokens)

    @property
    def replayed(self) -> int:
        return self.authors.count(Author.REPLAY)

    def as_history(self) -> str:
        text = self.response.text if self.response else ""
        return f"{text}\n→ {self.feedback}\n" if self.feedback else f"{text} " if self.frame else text

    def request(self, at_most: int | None = None, grammar: str | None = None) -> Request:
        return Request(self.prompt, min(self.room, at_most or self.room), self.seed, self.tokens, self.frame, grammar)

    def extend(self, completion: Completion, author: Author = Author.POLICY) -> "Turn":
        return replace(
            self,
            seed=self.seed + 1,
            tokens=(*self.tokens, *completion.tokens),
            authors=self.authors + (author,) * len(completion.tokens),
            logprobs=(*self.logprobs, *completion.logprobs),
            finished=completion.finished,
        )

    def insert(self, tokens: Sequence[int], author: Author) -> "Turn":
        fitting = list(tokens[: self.room])
        return self.extend(Completion(fitting, [math.nan] * len(fitting)), author)

    def cut(self, length: int) -> "Turn":
        cuts = (*(cut for cut in self.cuts if cut[0] <= length), (length, self.tokens[length:]))
        tokens, authors, logprobs = self.tokens[:length], self.authors[:length], self.logprobs[:length]
        return replace(self, tokens=tokens, authors=authors, logprobs=logprobs, cuts=cuts, finished=False)

    def replaced_paths(self) -> Iterator[Tokens]:
        """For each correction, all tokens up to the first that it changed, and what the policy had written there."""
        for start, removed in dict(self.cuts).items():
            kept = shared_length(self.tokens[start:], removed)
            if kept < len(removed) and self.authors[start + kept :][:1] == (Author.CORRECTOR,):
                yield (*self.prompt, *self.tokens[:start], *removed[: kept + 1])


@dataclass(frozen=True, eq=False)
class Episode:
    """One attempt at a problem. A graded answer is an episode of one turn."""

    problem: Problem
    turns: tuple[Turn, ...]
    assisted: bool = False  # it could get help, so it does not count towards a baseline

    @cached_property
    def grade(self) -> Grade | None:
        """The last turn's, with the rewards of all turns added up."""
        last = self.turns[-1].grade
        if last is None or last.reward is None:
            return last
        return replace(last, reward=sum(turn.grade.reward or 0.0 for turn in self.turns if turn.grade))

    @property
    def earned(self) -> float | None:
        """The reward; None if the episode is masked or excused."""
        return self.grade.reward if self.grade else None

    @property
    def reward(self) -> float:
        assert self.earned is not None
        return self.earned

    @property
    def correct(self) -> bool:
        return self.grade is not None and self.grade.verdict == "correct"

    @property
    def replayed(self) -> int:
        return self.turns[0].replayed

    @property
    def length(self) -> int:
        """The number of tokens that are trained on. A replayed prefix counts as prompt."""
        return sum(len(turn.tokens) - turn.replayed for turn in self.turns)

    @cached_property
    def samples(self) -> list[Sample]:
        """With advantages of zero. A turn that continues the one before joins its sample.

        The turns `[P] → a`, `[P a T] → b`, `[Q] → c` give two samples: `[P a T b]`, trained at a and b, and `[Q c]`.
        """
        runs: list[list[Turn]] = []
        for turn in self.turns:
            so_far = runs[-1][-1].prompt + runs[-1][-1].tokens if runs else None
            if so_far is None or turn.frame or turn.prompt[: len(so_far)] != so_far:
                runs.append([])
            runs[-1].append(turn)
        samples = [_merge(turns) for turns in runs]
        return [each for each in samples if len(each)] or samples[-1:]  # a turn that was replayed whole trains nothing

    @property
    def transcript(self) -> str:
        """All turns as text, each with the environment's answer."""
        return "".join((*self.turns[-1].history, self.turns[-1].as_history())).rstrip("\n")

    def describe(self, chat: Chat) -> dict[str, Any]:
        """For people: the actions as runs of text by author, with what a judge removed marked `cut`."""
        segments = []
        for turn in self.turns:
            labelled: list[tuple[str, int]] = list(zip(turn.authors, turn.tokens, strict=True))
            for position, removed in reversed(turn.cuts):
                labelled[position:position] = [("cut", token) for token in removed]
            segments += [
                {"source": str(author), "text": chat.text([token for _, token in run])}
                for author, run in itertools.groupby(labelled, key=lambda pair: pair[0])
            ]
            if turn.feedback or turn.frame:
                segments.append({"source": "environment", "text": f"\n→ {turn.feedback}\n" if turn.feedback else " "})
        return {
            "policy_version": self.turns[0].policy_version,
            "problem": self.problem.id,
            "prompt": frame.instruction if (frame := self.turns[0].frame) else self.problem.text,
            "answer": self.problem.gold_text or None,
            "segments": segments,
            "reward": self.reward,
            "correct": self.correct,
        }


def _merge(turns: list[Turn]) -> Sample:
    trained: list[int] = []
    authors: list[Author] = []
    logprobs: list[float] = []
    for turn in turns:
        trained += range(len(turn.prompt) + turn.replayed, len(turn.prompt) + len(turn.tokens))
        authors += turn.authors[turn.replayed :]
        logprobs += turn.logprobs[turn.replayed :]
    tokens = turns[-1].prompt + turns[-1].tokens
    return Sample(tokens, trained, authors, torch.tensor(logprobs), torch.zeros(len(trained)), frame=turns[0].frame)


Group = list[Episode]  # the episodes of one problem in one step


def graded(groups: Sequence[Group]) -> list[Group]:
    """Without the episodes that are masked or excused, and the groups that then have no unassisted one."""
    kept = [[each for each in group if each.grade and each.grade.reward is not None] for group in groups]
    return [group for group in kept if any(not episode.assisted for episode in group)]


def rewards_differ(group: Group) -> bool:
    return len({episode.reward for episode in group}) > 1
