"""The seeds of the numerical tests. NUDGEFLOW_TEST_SEED moves them all, to find a test that rests on one draw."""

import os

OFFSET = int(os.environ.get("NUDGEFLOW_TEST_SEED") or 0)


def seed(number=0):
    """A test's seed of that number. No two offsets share one."""
    assert 0 <= number < 1000
    return 1000 * OFFSET + number
