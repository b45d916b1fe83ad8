"""The one route from a problem to a graded episode. Training, validation, evaluation and `compare` all take it."""

import asyncio
import itertools
import math
import zlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace

from nudgeflow.envs import Action, EnvFactory, Step
from nudgeflow.explore.episode import Episode, Group, Turn
from nudgeflow.models.chat import Chat
from nudgeflow.models.world import World
from nudgeflow.problem import Problem
from nudgeflow.rewards.earning import Truncation, forfeit, settle
from nudgeflow.sampling.responses import Response, problem_seed
from nudgeflow.sampling.sampler import Sampler
from nudgeflow.system.batching import run_together

# Lets the policy continue a turn's action: by at most so many tokens, or to its end.
Continue = Callable[[Turn, int | None], Awaitable[Turn]]
# Writes a turn's whole action. This is where a judge, a stored prefix or a mentor takes part.
Actor = Callable[[Turn, Continue], Awaitable[Turn]]


async def act_alone(turn: Turn, write: Continue) -> Turn:
    return await write(turn, None)


@dataclass(frozen=True)
class Attempt:
    """An episode that is yet to run."""

    problem: Problem
    act: Actor = act_alone
    assisted: bool = False
    seed: int = 0  # of its sampling
    env_seed: int = 0

    @classmethod
    def keyed(cls, problem: Problem, seed: int = 0, member: int = 0) -> "Attempt":
        """For scoring a model: seeded by its problem alone."""
        return cls(problem, seed=problem_seed(problem, seed, member), env_seed=zlib.crc32(problem.id.encode()))


# Gives a round of groups. It is told how many were planned before.
Planner = Callable[[int], Sequence[Sequence[Attempt]]]


@dataclass(frozen=True)
class Collector:
    """Runs each episode as a coroutine between a sampler and an environment."""

    sampler: Sampler
    env: EnvFactory
    chat: Chat
    max_new_tokens: int  # of one action
    temperature: float
    truncated: Truncation
    world: World = field(default_factory=World)
    ranks_per_engine: int = 1  # of which the first runs episodes
    streaming: bool = False  # no episode waits for another: the grader and the judge work while sampling goes on

    def collect(self, groups: Sequence[Sequence[Attempt]]) -> list[Group]:
        """Each engine's rank runs a portion of the episodes. Rank 0 gets them all, and the others none."""
        attempts = [attempt for group in groups for attempt in group]
        engine, place = divmod(self.world.rank, self.ranks_per_engine)
        own = [] if place else World(engine, -(-self.world.size // self.ranks_per_engine)).portion(attempts)
        parts = self.world.to_main(run_together([self._run(each) for each in own], self.streaming))
        episodes = itertools.chain.from_iterable(parts)
        return [[_episode(each, next(episodes)) for each in group] for group in groups] if parts else []

    def collect_until(self, plan: Planner, rounds: int, wanted: int, counts: Callable[[Group], bool]) -> list[Group]:
        """The groups of as many rounds as it takes until `wanted` of them count."""
        if self.streaming and self.world.size == 1:
            return run_together([self._refill_early(plan, rounds, wanted, counts)], eager=True)[0]
        groups, planned = list[Group](), 0
        for _ in range(rounds):
            groups += self.collect(attempts := plan(planned))
            planned += len(attempts)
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

    async def _run_group(self, attempts: Sequence[Attempt]) -> Group:
        return list(map(_episode, attempts, await asyncio.gather(*map(self._run, attempts))))

    async def _run(self, attempt: Attempt) -> tuple[Turn, ...]:
        env, turns = self.env(self.chat), []
        prompt = tuple(await env.reset(attempt.problem, attempt.env_seed))
        for index in itertools.count():
            limit = self.chat.room(len(prompt), self.max_new_tokens)
            blank = Turn(prompt, limit, self.sampler.version, seed=attempt.seed + (index << 32))
            turn = await attempt.act(blank, self._write)
            response = Response.of(self.chat, prompt, turn.tokens, turn.finished)
            if lost := forfeit(response, self.truncated):
                step = Step(lost, truncated=response.truncated)
            else:
                step = await env.step(Action(turn.tokens, response.text))
            prompt = tuple(step.observation or ())
            truncated = step.truncated or len(prompt) >= (self.chat.context_length or math.inf)
            turns.append(replace(turn, response=response, grade=settle(step.grade), truncated=truncated))
            if truncated or not prompt or step.grade.excused:
                break
        return tuple(turns)

    async def _write(self, turn: Turn, at_most: int | None) -> Turn:
        return turn.extend(await self.sampler.sample(turn.request(at_most), self.temperature)) if turn.room else turn


def _episode(attempt: Attempt, turns: tuple[Turn, ...]) -> Episode:
    return Episode(attempt.problem, turns, attempt.assisted)
