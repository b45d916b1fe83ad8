from collections import Counter

import pytest

from nudgeflow.config.training import SftSettings
from nudgeflow.problem import Problem
from nudgeflow.training.sft import mix_with_old_rows

ROWS = [Problem(str(n), "") for n in range(1000)]
SETTINGS = SftSettings(learning_rate=1e-3, epochs=3, batch_size=10, warmup_steps=30)


@pytest.mark.parametrize(
    ("new", "old_draws", "old_rows", "rate", "warmup"),
    [(20, 30, 30, 1e-4, 1), (200, 300, 300, 2e-4, 18), (900, 300, 100, 9e-4, 30), (1000, 0, 0, 1e-3, 30)],
)
def test_new_rows_get_their_epochs_among_old_ones(new, old_draws, old_rows, rate, warmup):
    new_ids = {row.id for row in ROWS[:new]}
    mixed, settings = mix_with_old_rows(ROWS, new_ids, SETTINGS, seed=0)
    draws = Counter(row.id for row in mixed)
    old = [count for row, count in draws.items() if row not in new_ids]
    assert {draws[row] for row in new_ids} == {3} and (sum(old), len(old)) == (old_draws, old_rows)
    assert (settings.epochs, settings.learning_rate, settings.warmup_steps) == (1, pytest.approx(rate), warmup)


def test_the_pass_is_finished_so_that_no_new_row_is_left_unseen():
    choosy = SftSettings(validate_every=5, patience=1)
    _, settings = mix_with_old_rows(ROWS, {"1", "2"}, choosy, seed=0)
    assert (choosy.keep, settings.keep, settings.patience, settings.validate_every) == ("best", "last", None, 5)
