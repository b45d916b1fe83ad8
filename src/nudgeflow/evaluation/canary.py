"""Compares a challenger's live ratings with the champion's, by betting, as the gate does on rows.

A coin chose the version of each conversation. If the two are rated alike, a rating says nothing about the coin, so no
bet on the coin can be expected to gain. This holds for ratings that come late, and for traffic that drifts.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from pydantic import BaseModel

# The wealth is spread over bets that each suit one size of difference.
ON_GAINS = dict.fromkeys((0.0, 0.01, 0.02, 0.05, 0.1, 0.2), 1 / 6)
ON_LOSSES = {0.02: 0.1, 0.05: 0.8, 0.15: 0.1}
LARGEST_BET = 0.9
MOSTLY_COMPLAINTS = 0.1  # a mean score
WRONG_WITHDRAWALS = 0.1  # the chance, at most, that a challenger which is as good is ever withdrawn

Ratings = Sequence[tuple[bool, float, float]]  # whether the challenger answered, its chance of that, and the score


class LiveEvidence(BaseModel, frozen=True):
    conversations: tuple[int, int] = (0, 0)  # that were rated: the champion's, and the challenger's
    scores: tuple[float, float] = (0.0, 0.0)  # their means
    log_wealth: float = 0.0  # of the bet that the challenger is better
    is_worse: bool = False  # once it is, it stays so

    @classmethod
    def of(cls, ratings: Ratings, min_gain: float = 0.0) -> "LiveEvidence":
        if not len(table := np.asarray(ratings, dtype=float)):
            return cls()
        champion, challenger = (table[table[:, 0] == side, 2] for side in (False, True))
        against = _log_wealth(table, ON_LOSSES, min(min_gain, 0), sign=-1)
        return cls(
            conversations=(len(champion), len(challenger)),
            scores=(champion.sum() / max(len(champion), 1), challenger.sum() / max(len(challenger), 1)),
            log_wealth=_log_wealth(table, ON_GAINS, min_gain, sign=1)[-1],
            is_worse=against.max() >= -np.log(WRONG_WITHDRAWALS),
        )

    @property
    def rows(self) -> int:
        return min(self.conversations)

    @property
    def total_gain(self) -> float:
        """On the scale of paired rows."""
        return self.rows * (self.scores[1] - self.scores[0])

    def describe(self) -> str:
        (theirs, ours), (their_score, our_score) = self.conversations, self.scores
        return (
            f"as the canary it was rated {our_score:.1%} in {ours:,} conversations, "
            f"and the champion {their_score:.1%} in {theirs:,}"
        )


def _log_wealth(ratings: np.ndarray, spread: Mapping[float, float], margin: float, sign: int) -> np.ndarray:
    """After each rating, for bets that the challenger's gain is above the margin or, with a sign of -1, below it."""
    is_challenger, share, score = ratings.T
    # A bet may use only the ratings before its own. They start from one rating of a half.
    seen = np.arange(1, len(score) + 1)
    mean = (0.5 + np.cumsum(score) - score) / seen
    # Where users give only one kind of thumb, scores do not differ. Then the bet is on who gets more of them.
    earlier = (np.cumsum(score) - score) / np.maximum(seen - 1, 1)
    mean = np.where((earlier < MOSTLY_COMPLAINTS) | (earlier == 1), 0.5, mean)
    squares = (score - mean) ** 2
    variance = (0.25 + np.cumsum(squares) - squares) / seen
    surprise = is_challenger - share
    payoffs = sign * surprise * (score - mean - margin * surprise)
    bets = np.minimum(np.outer(list(spread), 1 / variance), LARGEST_BET / (1 + abs(margin)))  # Kelly's
    by_bet = np.cumsum(np.log1p(bets * payoffs), axis=1)
    return np.logaddexp.reduce(by_bet + np.log(list(spread.values()))[:, None], axis=0)
