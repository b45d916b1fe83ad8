"""What SFT trains on when it continues a model: the rows that are new to it, among old ones that it must not forget."""

import math
import random
from collections.abc import Sequence, Set
from itertools import cycle, islice

from nudgeflow.config.training import SftSettings
from nudgeflow.problem import Problem

LEAST_RATE_SHARE = 0.1
WARMUP_SHARE = 0.2  # at most, since a week may bring only a few steps


def mix_with_old_rows(
    problems: Sequence[Problem], new_ids: Set[str], settings: SftSettings, seed: int
) -> tuple[list[Problem], SftSettings]:
    """Every row to train on, as often as it is to be seen, and the settings for one pass over them.

    The new rows get their full epochs. An old row is drawn again only when all have been drawn. The rate is scaled
    by the new rows' share: at the full rate, a short run undoes more than it has the steps to learn again.

    The pass is finished, and its last weights are kept: the version will count as having learnt every new row.
    """
    new = [problem for problem in problems if problem.id in new_ids]
    old = [problem for problem in problems if problem.id not in new_ids]
    rng = random.Random(seed)
    for rows in (new, old):
        rng.shuffle(rows)
    new = new[: settings.max_rows]
    new_draws = math.ceil(len(new) * settings.epochs)
    old_draws = math.ceil(min(len(new) * settings.old_rows, len(old)) * settings.epochs)
    mixed = [*islice(cycle(new), new_draws), *islice(cycle(old), old_draws)]
    warmup = min(settings.warmup_steps, int(WARMUP_SHARE * len(mixed) / settings.batch_size))
    rate = settings.learning_rate * max(1 - len(old) / len(problems), LEAST_RATE_SHARE)
    one_pass = {"epochs": 1, "max_rows": None, "warmup_steps": warmup, "learning_rate": rate}
    return mixed, settings.model_copy(update=one_pass | {"keep": "last", "patience": None})
