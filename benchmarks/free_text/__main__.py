"""How well graders that need no judge rank models of known quality.

python -m benchmarks.free_text [DATA] [--rows N] [--keep FILE] [--json]
"""

import argparse
import json
from itertools import combinations, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.free_text.answers import Answer, Answers, alpaca, gsm8k, rambling
from benchmarks.free_text.metrics import METRICS, OURS, ours
from nudgeflow.config.pipeline import GateSettings
from nudgeflow.evaluation.gate import Wealth, error_share
from nudgeflow.system.files import read_json, write_json

HOLDOUT_ROWS = 75
DRAWS = 500
RESAMPLES = 200


def scores_of(answers: list[Answer]) -> dict[str, list[float]]:
    scores = {name: [metric(each["text"], each["reference"]) for each in answers] for name, metric in METRICS.items()}
    if "likelihood" in answers[0]:
        cut = [0.0 if each["truncated"] else ours(each["text"], each["reference"]) for each in answers]
        scores |= {"ours, but 0 if cut": cut, "likelihood": [each["likelihood"] for each in answers]}
    return scores


def right_order(scores: np.ndarray, holdouts: np.ndarray) -> float:
    """How often a holdout puts a pair of models in the right order. `scores` has a row for each, the best first."""
    means = scores[:, holdouts].mean(axis=-1)
    return float(np.mean([better > worse for better, worse in combinations(means, 2)]))


def promoted(gains: np.ndarray, holdouts: np.ndarray) -> float:
    error = error_share(GateSettings().confidence, attempt=1)
    return float(np.mean([Wealth().after(gains[rows].tolist(), 0).rules_out_chance(error) for rows in holdouts]))


def rank(answers: Answers) -> dict[str, Any]:
    by_model = [scores_of(own) for own in answers.values()]
    scores = {metric: np.array([own[metric] for own in by_model]) for metric in by_model[0]}
    rng, rows = np.random.default_rng(0), scores[OURS].shape[1]
    holdouts = rng.integers(rows, size=(DRAWS, HOLDOUT_ROWS))
    other_rows = rng.integers(rows, size=(RESAMPLES, rows))  # as if the benchmark had had these
    again = {
        metric: np.array([right_order(own[:, some], holdouts) for some in other_rows]) for metric, own in scores.items()
    }
    return {
        metric: {
            "right_order": right_order(own, holdouts),
            "minus_ours": np.quantile(again[metric] - again[OURS], [0.025, 0.975]).tolist(),
            "means": dict(zip(answers, own.mean(axis=1).tolist(), strict=True)),
            "promoted_over_next": [promoted(better - worse, holdouts) for better, worse in pairwise(own)],
        }
        for metric, own in scores.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="?", type=Path, default=Path(__file__).resolve().parents[3] / "shared/data")
    parser.add_argument("--rows", type=int, default=48, help="of Alpaca")
    parser.add_argument("--keep", type=Path, help="a file that keeps the generated answers, and is read if it exists")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if not arguments.data.is_dir():
        parser.error(f"{arguments.data} is not a folder. Name the folder that holds gsm8k/ and instruction/.")
    kept = arguments.keep
    generated = read_json(kept) if kept and kept.exists() else list(alpaca(arguments.data, arguments.rows).items())
    if kept:
        write_json(kept, generated)
    replies, solutions = dict(generated), gsm8k(arguments.data)
    sets = {"alpaca": replies, "gsm8k": solutions}
    sets |= {f"{name}, rambling": rambling(next(iter(answers.values()))) for name, answers in sets.items()}
    results = {name: rank(answers) for name, answers in sets.items()}
    if arguments.json:
        print(json.dumps(results))
        return
    for name, metrics in results.items():
        print(f"\n{name}: {' > '.join(metrics[OURS]['means'])}")
        print("  pairs in the right order [minus ours]; each model's mean; how often it is promoted over the next")
        for metric, figures in metrics.items():
            order = "{:6.1%} [{:+.1%}, {:+.1%}]".format(figures["right_order"], *figures["minus_ours"])
            means = " ".join(f"{each:.3f}" for each in figures["means"].values())
            print(f"  {metric:22}{order:28}{means}  ", *(f"{each:4.0%}" for each in figures["promoted_over_next"]))


if __name__ == "__main__":
    main()
