"""Simulates the gate: how often it promotes an equal model, and how often it finds a gain of 5 points."""

import argparse
import json

import numpy as np

from nudgeflow.config.pipeline import GateSettings
from nudgeflow.evaluation.gate import decide

HOLDOUT_SIZES = (30, 100, 200, 500, 1000, 2000)
DISAGREEMENTS = (0.05, 0.2, 0.4)  # the share of problems that just one of the two models solves
GAIN = 0.05


def promotion_rate(rng: np.random.Generator, problems: int, disagreement: float, gain: float, trials: int) -> float:
    chances = [(disagreement + gain) / 2, (disagreement - gain) / 2, 1 - disagreement]
    ids = [str(index) for index in range(problems)]
    promoted = 0
    for _ in range(trials):
        outcomes = rng.choice(3, problems, p=chances)  # only the candidate is right, only the incumbent, or both
        candidate, incumbent = (dict(zip(ids, (outcomes != loss) * 1.0, strict=True)) for loss in (1, 0))
        promoted += (
            decide(GateSettings(), {"candidate": candidate, "incumbent": incumbent}, {})["decision"] == "promoted"
        )
    return promoted / trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--trials", type=int, default=400, help="decisions for each cell of the table")
    arguments = parser.parse_args()
    rng, trials = np.random.default_rng(0), arguments.trials
    false = {n: {d: promotion_rate(rng, n, d, 0.0, trials) for d in DISAGREEMENTS} for n in HOLDOUT_SIZES}
    power = {n: promotion_rate(rng, n, 0.2, GAIN, trials) for n in HOLDOUT_SIZES}
    rates = [rate for row in false.values() for rate in row.values()]
    result = {
        "false_promotion_rate": float(np.mean(rates)),
        "worst_false_promotion_rate": max(rates),
        "decisions": trials * len(rates),
        "false_promotions": false,
        "power": power,
    }
    if arguments.json:
        print(json.dumps(result))
        return
    print(f"An equal model was promoted in {result['false_promotion_rate']:.1%} of {result['decisions']} decisions.")
    print("holdout  equal, disagreeing on 5%, 20%, 40%  5 points better, disagreeing on 20%")
    for size in HOLDOUT_SIZES:
        print(f"{size:>7}  {'  '.join(f'{rate:>10.1%}' for rate in false[size].values())}  {power[size]:>10.0%}")


if __name__ == "__main__":
    main()
