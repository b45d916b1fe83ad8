"""Simulates the gate: how often it promotes an equal model, finds a gain of 5 points, and errs on a reused holdout.

Some of the problems are open: a model solves each of those at random. On the rest, all models agree.
gate_hazards.py adds failing graders, truncation and partial credit.
"""

import argparse
import json
from bisect import bisect_left
from functools import cache
from typing import Any

import gate_hazards
import numpy as np

from nudgeflow.cli.tables import print_table
from nudgeflow.config.pipeline import GateSettings
from nudgeflow.evaluation.gate import decide

HOLDOUT_SIZES = (30, 100, 200, 500, 1000, 2000)
DISAGREEMENTS = (0.05, 0.2, 0.4)  # the share of problems that just one of two models solves
GAIN = 0.05
NIGHTS = (1, 30, 365)
NIGHTLY_SIZE, NIGHTLY_DISAGREEMENT = 1000, 0.2
NIGHTLY_POLICIES = (("new", 0.95), ("reused", 0.95), ("reused", 0.99), ("reused", 0.999))


@cache  # the gate's verdict depends on nothing but these counts
def is_promoted(confidence: float, problems: int, gained: int, lost: int) -> bool:
    candidate = {str(row): float(not gained <= row < gained + lost) for row in range(problems)}
    incumbent = {str(row): float(row >= gained) for row in range(problems)}
    decision = decide(GateSettings(confidence=confidence), {"candidate": candidate, "incumbent": incumbent}, {})
    return decision["decision"] == "promoted"


@cache
def wins_needed(confidence: float, lost: int) -> int:
    """The fewest gains that the gate accepts. Searching for it spares the nightly simulation most of its time."""
    choices = range(NIGHTLY_SIZE - lost + 1)
    return bisect_left(choices, True, lo=lost, key=lambda gained: is_promoted(confidence, NIGHTLY_SIZE, gained, lost))


class Holdouts:
    """Many independent holdouts of one size, each with its champion's answers."""

    def __init__(self, rng: np.random.Generator, trials: int, problems: int, disagreement: float) -> None:
        self.rng, self.open_share = rng, 2 * disagreement
        self.open = rng.binomial(problems, self.open_share, trials)
        self.solved = rng.binomial(self.open, 0.5)

    def challenge(self, gain: float) -> tuple[np.ndarray, np.ndarray]:
        """On each, the problems gained and lost by a model that is truly better by `gain`."""
        chance = 0.5 + gain / self.open_share
        return self.rng.binomial(self.open - self.solved, chance), self.rng.binomial(self.solved, 1 - chance)


def promotion_rates(rng: np.random.Generator, trials: int, gain: float) -> dict[int, dict[float, float]]:
    def rate(size: int, disagreement: float) -> float:
        duels = zip(*Holdouts(rng, trials, size, disagreement).challenge(gain), strict=True)
        return sum(is_promoted(GateSettings().confidence, size, *map(int, duel)) for duel in duels) / trials

    return {size: {share: rate(size, share) for share in DISAGREEMENTS} for size in HOLDOUT_SIZES}


def nightly(rng: np.random.Generator, trials: int, holdout: str, confidence: float) -> list[dict[str, Any]]:
    """Every night, a candidate that is exactly as good as the champion."""

    def passes(gained: np.ndarray, lost: np.ndarray) -> np.ndarray:
        return gained >= [wins_needed(confidence, count) for count in lost.tolist()]

    rows, promotions, holdouts = [], np.zeros(trials), None
    for night in range(1, max(NIGHTS) + 1):
        if holdouts is None or holdout == "new":
            holdouts = Holdouts(rng, trials, NIGHTLY_SIZE, NIGHTLY_DISAGREEMENT)
        gained, lost = holdouts.challenge(0.0)
        promoted = passes(gained, lost)
        promotions += promoted
        holdouts.solved += promoted * (gained - lost)
        if night in NIGHTS:
            figures = {
                "any_false_promotion": float(np.mean(promotions > 0)),
                "false_promotions": float(promotions.mean()),
                "champion_overrated_by": float(np.mean(holdouts.solved - holdouts.open / 2) / NIGHTLY_SIZE),
                "power": float(passes(*holdouts.challenge(GAIN)).mean()),
            }
            rows.append({"holdout": holdout, "confidence": confidence, "nights": night, **figures})
    return rows


def simulate(trials: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    false = promotion_rates(rng, trials, 0.0)
    rates = [rate for row in false.values() for rate in row.values()]
    return {
        "false_promotion_rate": float(np.mean(rates)),
        "worst_false_promotion_rate": max(rates),
        "decisions": trials * len(rates),
        "distinct_decisions": is_promoted.cache_info().currsize,
        "false_promotions": false,
        "power": promotion_rates(rng, trials, GAIN),
        "nightly": [row for policy in NIGHTLY_POLICIES for row in nightly(rng, trials, *policy)],
        "hazards": gate_hazards.false_promotions(rng, trials),
    }


def print_result(result: dict[str, Any]) -> None:
    print(f"An equal model was promoted in {result['false_promotion_rate']:.1%} of {result['decisions']} decisions.\n")
    for title, key in (("An equal model", "false_promotions"), ("A model 5 points better", "power")):
        print(f"{title} is promoted, by the share of problems on which the two disagree:")
        rows = [[str(size), *(f"{rate:.1%}" for rate in rates.values())] for size, rates in result[key].items()]
        print_table(["holdout", *(f"{share:.0%}" for share in DISAGREEMENTS)], rows)
    print(f"An equal model every night, on {NIGHTLY_SIZE} problems with {NIGHTLY_DISAGREEMENT:.0%} disagreement:")
    formats = {"any_false_promotion": ".1%", "false_promotions": ".2f", "champion_overrated_by": "+.1%", "power": ".0%"}
    rows = [[format(value, formats.get(key, "")) for key, value in row.items()] for row in result["nightly"]]
    print_table([key.replace("_", " ") for key in result["nightly"][0]], rows)
    print(f"An equal model is promoted, on {gate_hazards.SIZE} problems, when:")
    rows = [[name, f"{rates['gate']:.1%}", f"{rates['naive']:.1%}"] for name, rates in result["hazards"].items()]
    print_table(["hazard", "by the gate", "by a naive gate"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--trials", type=int, default=1000, help="simulations for each cell of a table")
    arguments = parser.parse_args()
    result = simulate(arguments.trials)
    if arguments.json:
        print(json.dumps(result))
    else:
        print_result(result)


if __name__ == "__main__":
    main()
