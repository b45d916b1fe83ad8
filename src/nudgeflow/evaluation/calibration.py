"""Fits a classifier's confidence to how often it is right, and measures how far the two differ."""

from collections.abc import Sequence

import numpy as np

from nudgeflow.config.forms import Calibration, log_odds

BINS = 10
# The standard deviations of a normal prior around no change, for the logarithm of the slope and for the intercept.
# With few rows the fit stays modest, and it stays finite when all are right.
PRIOR_SPREADS = np.array([0.5, 0.5])


def fit_calibration(probabilities: Sequence[float], scores: Sequence[float]) -> Calibration:
    """The slope is positive, so the answers keep their order."""
    from scipy.optimize import minimize

    odds, right = np.array([log_odds(each) for each in probabilities]), np.array(scores, dtype=float)

    def loss(parameters: np.ndarray) -> float:
        fitted = np.exp(parameters[0]) * odds + parameters[1]
        return float(np.sum(np.logaddexp(0, fitted) - right * fitted) + np.sum((parameters / PRIOR_SPREADS) ** 2) / 2)

    log_slope, intercept = minimize(loss, np.zeros(2), method="L-BFGS-B", bounds=[(-5, 2), (-10, 10)]).x
    return Calibration(slope=round(np.exp(log_slope), 4), intercept=round(intercept, 4))


def calibration_error(confidences: Sequence[float], scores: Sequence[float]) -> float:
    """The expected calibration error, over bins of equal width."""
    bins = np.minimum(np.multiply(confidences, BINS).astype(int), BINS - 1)
    return float(np.abs(np.bincount(bins, np.subtract(scores, confidences))).sum() / len(scores))
