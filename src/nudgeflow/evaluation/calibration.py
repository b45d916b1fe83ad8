"""Fits a classifier's confidence to how often it is right, and measures how far the two differ."""

from collections.abc import Sequence

import numpy as np

from nudgeflow.config.forms import Calibration, log_odds

BINS = 10
# A normal prior on the logarithm of the slope and on the intercept: a fine-tuned model is a little too sure.
# It steadies a fit to few rows, and keeps it finite when all are right.
PRIOR_MEAN, PRIOR_SPREAD = -0.25, 0.4


def fit_calibration(probabilities: Sequence[float], scores: Sequence[float]) -> Calibration:
    """The slope is positive, so the answers keep their order."""
    from scipy.optimize import minimize

    odds, right = np.array([log_odds(each) for each in probabilities]), np.array(scores, dtype=float)

    def loss(parameters: np.ndarray) -> float:
        fitted = np.exp(parameters[0]) * odds + parameters[1]
        penalty = np.sum(((parameters - PRIOR_MEAN) / PRIOR_SPREAD) ** 2) / 2
        return float(np.sum(np.logaddexp(0, fitted) - right * fitted) + penalty)

    log_slope, intercept = minimize(loss, np.zeros(2), method="L-BFGS-B", bounds=[(-5, 2), (-10, 10)]).x
    return Calibration(slope=round(np.exp(log_slope), 4), intercept=round(intercept, 4))


def calibration_error(confidences: Sequence[float], scores: Sequence[float]) -> float:
    """The expected calibration error, over bins of equal width."""
    bins = np.minimum(np.multiply(confidences, BINS).astype(int), BINS - 1)
    return float(np.abs(np.bincount(bins, np.subtract(scores, confidences))).sum() / len(scores))
