"""Workspaces that get new rows and a new candidate every week, judged by the product's own gate.

Only the answers are simulated. The splits, the choice of new rows, the verdicts and the ledger are the product's.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nudgeflow.config.data import DataSettings
from nudgeflow.config.pipeline import GateSettings
from nudgeflow.data.prepare import split_of
from nudgeflow.evaluation.sets import HOLDOUT, NEW_ROWS, unmet_rows
from nudgeflow.evaluation.succession import Contender, Ledger, ScoredSets, judge_round
from nudgeflow.problem import Problem

FIRST_ROWS, WEEKLY_ROWS = 500, 200
DISAGREEMENT = 0.15  # the share of rows that just one of a candidate and the champion gets right
CHAMPION_SCORE = 0.75
DATA, GATE = DataSettings(), GateSettings()


@dataclass
class Model:
    """It answers each row once, and then always the same way."""

    name: str
    gain: float
    met: set[str]  # the rows that the workspace had when it was trained
    answers: dict[str, float]

    @property
    def contender(self) -> Contender:
        return Contender(self.name, self.name, judged=self.met)

    def answer(self, rng: np.random.Generator, rows: Sequence[Problem], champion: "Model") -> list[Any]:
        unasked = [row.id for row in rows if row.id not in self.answers]
        mends = (DISAGREEMENT + self.gain) / 2 / (1 - CHAMPION_SCORE)
        breaks = (DISAGREEMENT - self.gain) / 2 / CHAMPION_SCORE
        for row, draw in zip(unasked, rng.random(len(unasked)).tolist(), strict=True):
            self.answers[row] = float(draw >= breaks if champion.answers[row] else draw < mends)
        return [{"id": row.id, "score": self.answers[row.id]} for row in rows]


def first_promotion(rng: np.random.Generator, gain_in: Callable[[int], float], weeks: int) -> tuple[int, float] | None:
    """The week in which the champion is first replaced, and the true gain of the model that replaces it."""
    champion, ledger, challenger = Model("champion", 0.0, set(), {}), Ledger(), None
    holdout, others = list[Problem](), list[Problem]()
    for week in range(weeks + 1):
        for row in _rows(rng, WEEKLY_ROWS if week else FIRST_ROWS):
            champion.answers[row.id] = float(rng.random() < CHAMPION_SCORE)
            (holdout if split_of(row.id, DATA) == HOLDOUT else others).append(row)
        champion.met = champion.met or set(champion.answers)
        candidate = Model(f"week {week}", gain_in(week), set(champion.answers), {})
        sets, sitting = {HOLDOUT: holdout}, {HOLDOUT: [champion, candidate]}
        if challenger and ledger.challenge:
            sets[NEW_ROWS] = unmet_rows(others, challenger.met.union(ledger.challenge.counted))
            sitting = {HOLDOUT: [champion, candidate, challenger], NEW_ROWS: [champion, challenger]}
        results = {name: {each.name: each.answer(rng, sets[name], champion) for each in sitting[name]} for name in sets}
        challengers = [challenger.contender] if challenger else []
        held = judge_round(
            GATE, ScoredSets(sets, results), ledger, champion.contender, challengers, candidate.contender
        )
        models, ledger = {each.name: each for each in sitting[HOLDOUT]}, held.ledger
        if ledger.champion != champion.name:
            return week, models[held.winner.name if held.winner else ledger.champion].gain
        challenger = models[ledger.challenge.model] if ledger.challenge else None
    return None


def _rows(rng: np.random.Generator, count: int) -> Iterator[Problem]:
    return (Problem(f"{number:016x}", "") for number in rng.integers(2**64, size=count, dtype=np.uint64).tolist())
