"""A test that may be looked at any number of times: betting on each row that a model beats its rival.

If the model is no better, its wealth is expected to shrink. So the chance that the wealth ever grows by a factor of
1 / p is at most p, however the looks are timed (Ville's inequality).
"""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

# The wealth is spread evenly over these shares to bet. Small ones find small gains, and large ones decide on few rows.
BETS = np.array([0.1, 0.2, 0.3, 0.4, 0.6, 0.9])


class Wealth(BaseModel, frozen=True):
    """What the rows so far have made of a wealth of 1."""

    rows: int = 0
    total_gain: float = 0.0
    log_by_bet: tuple[float, ...] = (0.0,) * len(BETS)

    def after(self, gains: Sequence[float], margin: float) -> "Wealth":
        """`gains` are independent differences of scores, from -1 to 1. The bet is that their mean exceeds `margin`."""
        payoffs = (np.array(gains) - margin) / max(1 + margin, 1e-9)  # a loss costs at most what was bet
        logs = np.array(self.log_by_bet) + np.log1p(np.outer(BETS, payoffs)).sum(axis=1)
        return Wealth(rows=self.rows + len(gains), total_gain=self.total_gain + sum(gains), log_by_bet=logs.tolist())

    @property
    def log(self) -> float:
        return float(np.logaddexp.reduce(self.log_by_bet) - np.log(len(BETS)))

    def rules_out_chance(self, error: float) -> bool:
        return self.log >= -np.log(error)


def error_share(confidence: float, attempt: int) -> float:
    """What the n-th model that tries to replace one champion may spend. All the shares add up to 1 - confidence."""
    return (1 - confidence) / (attempt * (attempt + 1))
