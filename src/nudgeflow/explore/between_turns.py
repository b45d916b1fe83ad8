"""Intervention and replay in an environment, where they take whole turns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, groupby
from pathlib import Path

import numpy as np
from torch import Tensor

from nudgeflow.envs.tools.episode import opening_of
from nudgeflow.explore.collector import Continue, PlannedEpisode, act_alone
from nudgeflow.explore.episode import Episode, Group, Review, Turn
from nudgeflow.explore.intervention import Intervention
from nudgeflow.explore.judges import Case
from nudgeflow.explore.replay import Replay
from nudgeflow.models.chat import Tokens
from nudgeflow.models.sample import Author
from nudgeflow.models.targets import target
from nudgeflow.models.tool_calls import tool_calls_of
from nudgeflow.problem import Problem

END_OF_TURN = -1  # in a stored prefix


class TurnReplay(Replay):
    """A prefix is the first actions of an episode. Repeating them from the same start leads to the same state."""

    def load_previous(self, previous_output: Path) -> None:
        """Loads nothing: the prefixes that a judge accepted are parts of one turn, not whole turns."""

    def candidates(self, groups: Sequence[Group], step: int) -> list[Group]:
        return self._failures(groups, step)

    async def _act_after(self, prefix: Sequence[int], turn: Turn, write: Continue) -> Turn:
        actions = [tuple(run) for is_end, run in groupby(prefix, END_OF_TURN.__eq__) if not is_end]
        if len(turn.history) >= len(actions):
            return await write(turn, None)
        return replace(turn.insert(actions[len(turn.history)], Author.REPLAY), finished=True)

    def _replayed(self, episode: Episode) -> Tokens:
        return _joined([turn for turn in episode.turns if turn.replayed])

    def _best_prefix(
        self, episode: Episode, values: Mapping[Episode, Tensor], rng: np.random.Generator
    ) -> tuple[float, Tokens]:
        if not (longest := int(self.settings.max_prefix_share * len(episode.turns))):
            return -math.inf, ()
        starts = list(accumulate(len(turn.tokens) for turn in episode.turns[:longest]))
        scores = values[episode][starts].numpy() if self.needs_values else rng.random(longest)
        return float(scores.max()), _joined(episode.turns[: 1 + int(scores.argmax())])


class TurnIntervention(Intervention):
    """The judge sees each finished turn before the environment does, and may write another in its place."""

    _act_unreviewed = staticmethod(act_alone)

    def retry(self, problem: Problem, failed: Turn) -> PlannedEpisode:
        """A new episode, as the judge must see each turn before the environment does."""
        return PlannedEpisode(problem, partial(self._act_reviewed, problem), assisted=True)

    async def _act_reviewed(self, problem: Problem, turn: Turn, write: Continue) -> Turn:
        turn, index = await write(turn, None), len(turn.history)
        if index >= self.settings.reviews:
            return turn
        if self.settings.judge.kind == "reference":
            correction, parsed = self._demonstrated_call(problem, turn), True
        else:
            verdict = await self._review(
                Case(problem, (*turn.history, self.chat.text(turn.tokens)), index, complete=False)
            )
            correction = self.chat.response(verdict.correction.strip()) if verdict.bad_step == index else None
            parsed = verdict.parsed and verdict.bad_step in (None, index)
        if correction is None:
            return replace(turn, reviews=(Review(index, unparsable=not parsed),))
        written = correction[: self.settings.correction_tokens]
        corrected = turn.cut(0).insert(written, Author.CORRECTOR)
        corrected = replace(corrected, finished=corrected.tokens == correction, reviews=(Review(index, accepted=()),))
        return await write(corrected, None)

    def _demonstrated_call(self, problem: Problem, turn: Turn) -> Tokens | None:
        """The tool call that the row's transcript makes at this turn. None if it makes none, or the policy made it."""
        opening = opening_of(problem)
        shown = [each for each in problem.messages[len(opening) :] if each["role"] == "assistant"]
        if len(turn.history) >= len(shown) or "tool_calls" not in (wanted := shown[len(turn.history)]):
            return None
        try:
            made = tool_calls_of(self.chat).read(turn.prompt, turn.tokens).get("tool_calls", [])
        except ValueError:
            made = []
        if [call["function"] for call in made] == [call["function"] for call in wanted["tool_calls"]]:
            return None
        return target(self.chat, opening, self.chat.prompts([opening])[0], wanted, [])


def _joined(turns: Sequence[Turn]) -> Tokens:
    return tuple(token for turn in turns for token in (*turn.tokens, END_OF_TURN))
