"""Simulates weekly retraining: how often the gate promotes a worse model, and how soon a better one."""

import argparse
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.gate import hazards
from benchmarks.gate.seasons import first_promotion
from nudgeflow.cli.tables import print_table

YEAR, SOON, LATE = 52, 5, 26  # weeks
LOSS, GAIN = -0.01, 0.05


def simulate(trials: int, seed: int) -> dict[str, Any]:
    rng = np.random.default_rng(seed)

    def promotions(gain_in: Callable[[int], float], weeks: int, workspaces: int) -> list[tuple[int, float] | None]:
        return [first_promotion(rng, gain_in, weeks) for _ in range(workspaces)]

    def share(found: list[tuple[int, float] | None], by_week: int = YEAR) -> float:
        return sum(each is not None and each[0] <= by_week for each in found) / len(found)

    better = promotions(lambda week: GAIN, SOON, 4 * trials)  # five weeks are quick to simulate
    late = promotions(lambda week: GAIN if week >= LATE else LOSS, LATE + SOON, trials // 4)
    return {
        "worse_promoted": share(promotions(lambda week: LOSS, YEAR, trials)),
        "better_promoted": share(better),
        "better_promoted_in_two_weeks": share(better, 2),
        "better_promoted_after_half_a_year": sum(each is not None and each[1] == GAIN for each in late) / len(late),
        "equal_promoted": share(promotions(lambda week: 0.0, YEAR, trials // 4)),
        "hazards": hazards.false_promotions(rng, trials),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--trials", type=int, default=200, help="workspaces that go through a year")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    result = simulate(arguments.trials, arguments.seed)
    if arguments.json:
        print(json.dumps(result))
        return
    rates = result.pop("hazards")
    print_table(["figure", "share of workspaces"], [[name, f"{share:.1%}"] for name, share in result.items()])
    rows = [[name, f"{each['gate']:.1%}", f"{each['naive']:.1%}"] for name, each in rates.items()]
    print_table(["an equal model is promoted when", "by the gate", "by a naive gate"], rows)


if __name__ == "__main__":
    main()
