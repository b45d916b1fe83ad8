"""RRL's episodes: some groups continue a stored prefix that the critic found promising."""

import json
import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TypedDict

import numpy as np
from torch import Tensor

from nudgeflow.config.parts import ReplayExplore
from nudgeflow.config.training import Phase
from nudgeflow.explore.collector import Continue, PlannedEpisode
from nudgeflow.explore.context import PhaseContext
from nudgeflow.explore.episode import Episode, Group, Turn, graded
from nudgeflow.explore.exploration import Exploration
from nudgeflow.explore.intervention import ACCEPTED_PREFIXES
from nudgeflow.explore.metrics import means
from nudgeflow.explore.steps import answer_start, states_answer
from nudgeflow.models.chat import Chat, Tokens
from nudgeflow.models.sample import Author
from nudgeflow.models.targets import target
from nudgeflow.problem import Problem
from nudgeflow.sampling import Engine

TIE = 1e-6  # values that are closer count as equal


class StoredPrefix(TypedDict):
    tokens: list[int]
    tries: int


class ReplayBuffer:
    """A few prefixes for each problem, each with a count of its replays."""

    def __init__(self, entries: dict[str, list[StoredPrefix]], size: int) -> None:
        self.entries = entries  # by problem id, oldest first
        self.size = size

    def add(self, problem: str, tokens: Sequence[int]) -> None:
        """A full buffer evicts the prefix that failed most often; among equals, the oldest."""
        entries = self.entries.setdefault(problem, [])
        if any(entry["tokens"] == list(tokens) for entry in entries):
            return
        if len(entries) >= self.size:
            entries.remove(max(entries, key=lambda entry: entry["tries"]))
        entries.append({"tokens": list(tokens), "tries": 0})

    def draw(self, problem: str, least_tried: bool, rng: np.random.Generator) -> list[int]:
        entries = self.entries[problem]
        if least_tried:
            fewest = min(entry["tries"] for entry in entries)
            entries = [entry for entry in entries if entry["tries"] == fewest]
        entry = entries[rng.integers(len(entries))]
        entry["tries"] += 1
        return entry["tokens"]

    def retire(self, problem: str, tokens: Sequence[int]) -> None:
        """Removes a prefix from which the problem has been solved: RRL's exit rule."""
        remaining = [entry for entry in self.entries.pop(problem, []) if entry["tokens"] != list(tokens)]
        if remaining:
            self.entries[problem] = remaining

    def __contains__(self, problem: str) -> bool:
        return problem in self.entries

    def __len__(self) -> int:
        return sum(map(len, self.entries.values()))


class Replay(Exploration):
    repeats_starts = True  # or a stored prefix would not lead to its state

    def __init__(self, phase: Phase, chat: Chat, settings: ReplayExplore, problems: Sequence[Problem]) -> None:
        super().__init__(phase)
        self.chat, self.settings, self.needs_values = chat, settings, settings.select == "value"
        self.problems = {problem.id: problem for problem in problems}
        epoch = math.ceil(len(problems) / phase.prompts_per_step)
        self.ramp_steps = epoch if settings.ramp_steps is None else settings.ramp_steps
        self.warmup_steps = phase.steps // 10 if settings.warmup_steps is None else settings.warmup_steps

    @classmethod
    def build(cls, context: PhaseContext, engine: Engine) -> Exploration:
        assert isinstance(context.phase.explore, ReplayExplore)
        replay = cls(context.phase, context.chat, context.phase.explore, context.problems)
        if context.previous_output:
            replay.load_previous(context.previous_output)
        return replay

    @property
    def buffer(self) -> ReplayBuffer:
        return ReplayBuffer(self.state, self.settings.buffer_size)

    def probability(self, step: int) -> float:
        return self.settings.probability * (step / self.ramp_steps if step < self.ramp_steps else 1)

    def load_previous(self, previous_output: Path) -> None:
        """Store the prefixes that the judge of the phase before accepted."""
        path = previous_output / ACCEPTED_PREFIXES
        accepted = json.loads(path.read_text()) if self.settings.seed_from_judge and path.exists() else {}
        for problem, tokens in accepted.items():
            short = len(tokens) <= self.settings.max_prefix_share * self.phase.max_new_tokens
            if problem in self.problems and short and not states_answer(self.chat.text(tokens)):
                self.buffer.add(problem, tokens)

    def plan(self, problems: Sequence[Problem], step: int, rng: np.random.Generator) -> list[list[PlannedEpisode]]:
        buffer, groups = self.buffer, []
        for problem in problems:
            replay = rng.random() < self.probability(step)
            if replay and self.settings.revisit and problem.id not in buffer and buffer.entries:
                problem = self.problems[sorted(buffer.entries)[rng.integers(len(buffer.entries))]]
            least_tried = self.settings.draw == "least-tried"
            prefix = buffer.draw(problem.id, least_tried, rng) if replay and problem.id in buffer else []
            groups.append([PlannedEpisode(problem, partial(self._act_after, prefix))] * self.phase.group_size)
        return groups

    def observe(self, groups: Sequence[Group], step: int) -> dict[str, float]:
        groups = graded(groups)
        replays = [group for group in groups if group[0].replayed]
        for group in replays:
            if any(episode.correct for episode in group):
                self.buffer.retire(group[0].problem.id, self._replayed(group[0]))
        return means(
            replay_accuracy=[episode.correct for group in replays for episode in group],
            scratch_accuracy=[episode.correct for group in groups for episode in group if not episode.replayed],
        ) | {"replays": len(replays), "replay_probability": self.probability(step)}

    def candidates(self, groups: Sequence[Group], step: int) -> list[Group]:
        """For each problem that failed from scratch: its failed episodes, and its worked solution."""
        failures = self._failures(groups, step)
        solutions = [[self._canonical(failed[0])] for failed in failures if failed[0].problem.solution]
        return {"generated": failures, "canonical": solutions, "both": failures + solutions}[self.settings.states]

    def store(
        self, candidates: Sequence[Group], values: Mapping[Episode, Tensor], rng: np.random.Generator
    ) -> dict[str, float]:
        """Keep the best prefix of each group of candidates."""
        for group in candidates:
            _, prefix = max(self._best_prefix(episode, values, rng) for episode in group)
            if prefix:
                self.buffer.add(group[0].problem.id, prefix)
        return {"stored_prefixes": len(self.buffer)}

    def _failures(self, groups: Sequence[Group], step: int) -> list[Group]:
        fresh = [group for group in graded(groups) if not group[0].replayed and step >= self.warmup_steps]
        return [failed for group in fresh if (failed := [episode for episode in group if not episode.correct])]

    async def _act_after(self, prefix: Sequence[int], turn: Turn, write: Continue) -> Turn:
        return await write(turn.insert(prefix[: turn.limit - 1], Author.REPLAY), None)

    def _replayed(self, episode: Episode) -> Sequence[int]:
        return episode.turns[0].tokens[: episode.replayed]

    def _canonical(self, like: Episode) -> Episode:
        problem, blank = like.problem, Turn(like.turns[0].prompt, like.turns[0].limit)
        turn = problem.reply or {"role": "assistant", "content": problem.solution or ""}
        solution = target(self.chat, problem.messages, blank.prompt, turn, problem.tools)
        return Episode(problem, (blank.insert(solution, Author.CORRECTOR),))

    def _best_prefix(
        self, episode: Episode, values: Mapping[Episode, Tensor], rng: np.random.Generator
    ) -> tuple[float, Tokens]:
        tokens = episode.turns[0].tokens
        longest = int(self.settings.max_prefix_share * len(tokens))
        if episode.problem.kind == "math":  # a prefix that reached the answer would earn its reward for nothing
            longest = min(longest, answer_start(tokens, self.chat))
        if not longest:
            return -math.inf, ()
        # Chance also breaks ties. A critic that has seen no reward values all alike, and the first token is no help.
        scores = TIE * rng.random(longest) + (values[episode][1 : longest + 1].numpy() if self.needs_values else 0)
        return float(scores.max()), tokens[: 1 + int(scores.argmax())]
