import numpy as np
import pytest
from seeds import seed

from nudgeflow.evaluation.calibration import calibration_error, fit_calibration


def overconfident(rng, rows):
    odds = rng.normal(2, 3, rows)
    return 1 / (1 + np.exp(-odds)), rng.random(rows) < 1 / (1 + np.exp(1 - 0.5 * odds))


def test_the_error_weighs_each_bin_by_its_answers():
    assert calibration_error([1.0, 0.9, 0.95, 0.25], [1, 1, 0, 1]) == pytest.approx((0.85 + 0.75) / 4)


def test_a_few_hundred_rows_calibrate_an_overconfident_model():
    rng = np.random.default_rng(seed(0))
    probabilities, right = overconfident(rng, 5000)
    fits = [fit_calibration(*overconfident(rng, 300)) for _ in range(20)]
    errors = [calibration_error(list(map(fit.confidence, probabilities)), right * 1.0) for fit in fits]
    assert np.mean(errors) < 0.05 < calibration_error(probabilities, right * 1.0)


def test_a_fit_stays_modest_where_the_rows_say_little():
    assert 0.75 < fit_calibration([], []).confidence(0.9) < 0.9
    all_right = fit_calibration([0.99] * 75, [1] * 75)
    assert 0.98 < all_right.confidence(0.99) < 1
    assert all_right.confidence(0.3) < 0.5
    all_wrong = fit_calibration([1.0] * 75, [0] * 75)
    assert all_wrong.confidence(0) < all_wrong.confidence(1) < 0.5
