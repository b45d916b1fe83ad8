"""The one route from a problem to a graded episode. Training, validation, evaluation and `compare` all take it."""

import asyncio
import inspect
import itertools
import math
import zlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from nudgeflow.envs import Action, Env, EnvFactory, Observation, Step
from nudgeflow.explore.episode import Episode, Group, Turn
from nudgeflow.models.chat import Chat, Tokens
from nudgeflow.models.world import World
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Truncation, forfeit, settle
from nudgeflow.sampling.engines import BatchSampler
from nudgeflow.sampling.responses import Response, problem_seed
from nudgeflow.system.batching import run_together

# Lets the policy continue a turn's action: by at most so many tokens, or to its end.
Continue = Callable[[Turn, int | None], Awaitable[Turn]]
# Writes a turn's whole action. This is where a judge, a stored prefix or a mentor takes part.
Actor = Callable[[Turn, Continue], Awaitable[Turn]]


async def act_alone(turn: Turn, write: Continue) -> Turn:
    return await write(turn, None)


@dataclass(frozen=True)
class PlannedEpisode:
    """An episode that is yet to run."""

    problem: Problem
    act: Actor = act_alone
    assisted: bool = False
    seed: int = 0  # for sampling
    env_seed: int = 0

    @classmethod
    def keyed(cls, problem: Problem, seed: int = 0, member: int = 0) -> "PlannedEpisode":
        """For scoring a model: seeded by its problem alone."""
        return cls(problem, seed=problem_seed(problem, seed, member), env_seed=zlib.crc32(problem.id.encode()))


# Gives a round of groups. It is told how many were planned before.
Planner = Callable[[int], Sequence[Sequence[PlannedEpisode]]]


@dataclass(frozen=True)
class Collector:
    """Runs each episode as a coroutine between a sampler and an environment."""

    sampler: BatchSampler
    env: EnvFactory
    chat: Chat
    max_new_tokens: int  # of one action
    temperature: float
    truncated: Truncation
    world: World = field(default_factory=World)
    ranks_per_engine: int = 1  # only the first rank of each engine runs episodes
    streaming: bool = False  # no episode waits for another: the grader and the judge work while sampling goes on
    grammar: Callable[[Problem], str | None] = lambda _: None  # what answers are held to. Training's never are

    def collect(self, groups: Sequence[Sequence[PlannedEpisode]]) -> list[Group]:
        """Each engine's rank runs a portion of the episodes. Rank 0 gets them all, and the others none."""
        planned = [each for group in groups for each in group]
        engine, place = divmod(self.world.rank, self.ranks_per_engine)
        engines = math.ceil(self.world.size / self.ranks_per_engine)
        own = [] if place else planned[len(planned) * engine // engines : len(planned) * (engine + 1) // engines]
        size = getattr(self.env, "concurrency", None) or len(own) or 1
        waves = (own[start : start + size] for start in range(0, len(own), size))
        played = [turns for wave in waves for turns in run_together(list(map(self._run, wave)), self.streaming)]
        episodes = iter(self.world.concatenate(played))
        return [[_episode(each, next(episodes)) for each in group] for group in groups] if self.world.is_main else []

    def collect_until(self, plan: Planner, rounds: int, wanted: int, counts: Callable[[Group], bool]) -> list[Group]:
        """Samples up to `rounds` rounds of groups, and stops once `counts` accepts `wanted` of them."""
        if self.streaming and self.world.size == 1 and not hasattr(self.env, "concurrency"):
            return run_together([self._refill_early(plan, rounds, wanted, counts)], eager=True)[0]
        groups, planned = list[Group](), 0
        for _ in range(rounds):
            groups += self.collect(this_round := plan(planned))
            planned += len(this_round)
            if self.world.from_main(sum(map(counts, groups)) >= wanted):
                break
        return groups

    async def _refill_early(
        self, plan: Planner, rounds: int, wanted: int, counts: Callable[[Group], bool]
    ) -> list[Group]:
        """The same groups, but a round starts as soon as it is certain to be needed."""
        tasks, running, kept = list[asyncio.Task[Group]](), set[asyncio.Task[Group]](), 0
        for _ in range(rounds):
            tasks += (started := [asyncio.create_task(self._run_group(group)) for group in plan(len(tasks))])
            running.update(started)
            while running and kept + len(running) >= wanted:
                ended, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                kept += sum(counts(task.result()) for task in ended)
            if kept >= wanted:
                break
        return await asyncio.gather(*tasks)

    async def _run_group(self, group: Sequence[PlannedEpisode]) -> Group:
        return list(map(_episode, group, await asyncio.gather(*map(self._run, group))))

    async def _run(self, planned: PlannedEpisode) -> tuple[Turn, ...]:
        env = self.env(self.chat)
        try:
            return await self._take_turns(planned, env)
        finally:
            if hasattr(env, "close") and inspect.isawaitable(closing := env.close()):
                await closing

    async def _take_turns(self, planned: PlannedEpisode, env: Env) -> tuple[Turn, ...]:
        turns, history = list[Turn](), tuple[str, ...]()
        seen = _observation(await env.reset(planned.problem, planned.env_seed))
        for index in itertools.count():
            limit, seed = self.chat.room(len(seen.tokens), self.max_new_tokens), planned.seed + (index << 32)
            blank = Turn(seen.tokens, limit, self.sampler.version, seed, frame=seen.frame, history=history)
            turn = await planned.act(blank, partial(self._write, self.grammar(planned.problem)))
            response = Response.of(self.chat, seen.tokens, turn.tokens, turn.finished)
            if lost := forfeit(response, self.truncated):
                step = Step(lost, truncated=response.truncated)
            else:
                step = await env.step(Action(turn.tokens, response.text))
            seen = _observation(step.observation)
            truncated = step.truncated or len(seen.tokens) >= (self.chat.context_length or math.inf)
            is_over = truncated or step.ended or not seen.tokens or step.grade.excused
            outcome: dict[str, Any] = {"grade": settle(step.grade), "truncated": truncated, "feedback": step.feedback}
            turns.append(
                replace(turn, response=response, last_seen=seen if is_over and seen.frame else None, **outcome)
            )
            if is_over:
                break
            history += (turns[-1].as_history(),)
        return tuple(turns)

    async def _write(self, grammar: str | None, turn: Turn, at_most: int | None) -> Turn:
        if not turn.room:
            return turn
        return turn.extend(await self.sampler.sample(turn.request(at_most, grammar), self.temperature))


def _observation(given: Tokens | Observation | None) -> Observation:
    return given if isinstance(given, Observation) else Observation(tuple(given or ()))


def _episode(planned: PlannedEpisode, turns: tuple[Turn, ...]) -> Episode:
    return Episode(planned.problem, turns, planned.assisted)
