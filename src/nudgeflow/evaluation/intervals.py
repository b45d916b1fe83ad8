"""Estimates with intervals over problems."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import TypedDict

import numpy as np

RESAMPLES = 10_000
DRAWS_IN_A_TAIL = 50  # at the least
MAX_CELLS = 2**22  # drawn at once: with partial credit, every value may be distinct

Scores = Mapping[str, float]  # by problem id


class Difference(TypedDict):
    delta: float
    interval: list[float]
    problems: int


def wilson_interval(mean: float, count: int, confidence: float = 0.95) -> list[float]:
    """For a share of successes. Unlike a bootstrap, it does not collapse to a point at 0% or 100%.

    Partial credit varies less than successes of the same mean, so for that it errs on the wide side.
    """
    z_squared = NormalDist().inv_cdf((1 + confidence) / 2) ** 2
    centre = mean * count + z_squared / 2
    spread = math.sqrt(z_squared * (mean * (1 - mean) * count + z_squared / 4))
    return [max(0.0, (centre - spread) / (count + z_squared)), min(1.0, (centre + spread) / (count + z_squared))]


def bootstrap_interval(values: Sequence[float], confidence: float = 0.95, limits: Sequence[float] = ()) -> list[float]:
    """The percentile interval of the mean. The same values, in any order, always give the same interval.

    Half a problem is added at each of the `limits` that a value can take. A plain bootstrap holds impossible what
    it has not seen, so a few wins and no loss would pass for certainty.
    """
    # Resampling problems is a multinomial draw over the few distinct values, whatever the number of problems.
    distinct, counts = np.unique([*values, *values, *limits], return_counts=True)
    tail = (1 - confidence) / 2
    resamples = max(RESAMPLES, round(DRAWS_IN_A_TAIL / tail))
    rng, chunk = np.random.default_rng(0), max(1, MAX_CELLS // len(distinct))
    sums = [
        rng.multinomial(len(values), counts / counts.sum(), size=min(chunk, resamples - done)) @ distinct
        for done in range(0, resamples, chunk)
    ]
    return np.quantile(np.concatenate(sums) / len(values), [tail, 1 - tail]).tolist()


def paired_difference(candidate: Scores, other: Scores, confidence: float = 0.95) -> Difference:
    """The candidate's mean gain on the problems that both have a score for."""
    return mean_gain([score - other[problem] for problem, score in candidate.items() if problem in other], confidence)


def mean_gain(gains: Sequence[float], confidence: float) -> Difference:
    if not gains:
        return {"delta": 0.0, "interval": [-1.0, 1.0], "problems": 0}
    interval = bootstrap_interval(gains, confidence, limits=(-1, 1))
    return {"delta": sum(gains) / len(gains), "interval": interval, "problems": len(gains)}


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a correct one: an unbiased estimate."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def format_difference(difference: Difference) -> str:
    """In points, as in `+4.2 [+1.0, +7.5]`."""
    low, high = difference["interval"]
    return f"{100 * difference['delta']:+.1f} [{100 * low:+.1f}, {100 * high:+.1f}]"
