"""What a model has won and lost by class, and whether it has forgotten what the champion knows."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from nudgeflow.evaluation.intervals import Scores, format_difference, paired_difference
from nudgeflow.problem import Problem
from nudgeflow.rewards.labels import label_key

LEARNT_FROM = 3  # rows. A label with fewer may be a typing error
FALSE_ALARMS = 0.05  # shared by all classes
NOTABLE_CHANGE = 0.1  # of a class's rows
NOTABLE_LOSS = 0.02  # of all rows. New classes always take a few rows from the old ones
NAMED = 8
KEEP_OLD_ROWS = "Keep the old rows, and add new ones with `nudgeflow data add NAME FILE --append`"
REHEARSE_MORE = "Check the newest rows for wrong golds, raise sft.old_rows, or set model.start_from to base"


class ClassChanges(NamedTuple):
    won: list[str]
    lost: list[str]


def class_changes(problems: Iterable[Problem], candidate: Scores, incumbent: Scores) -> ClassChanges:
    classes: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for problem in problems:
        if problem.label and problem.id in candidate and problem.id in incumbent:
            classes[problem.label].append((candidate[problem.id], incumbent[problem.id]))
    error = FALSE_ALARMS / max(len(classes), 1)
    return ClassChanges(
        won=sorted(label for label, scores in classes.items() if _is_ahead(scores, error)),
        lost=sorted(label for label, scores in classes.items() if _is_ahead([each[::-1] for each in scores], error)),
    )


def _is_ahead(scores: Sequence[tuple[float, float]], error: float) -> bool:
    """Whether the first model alone knows the class, or leads on it by more than a sign test puts down to chance."""
    wins, losses = sum(one > other for one, other in scores), sum(one < other for one, other in scores)
    if wins >= LEARNT_FROM and not any(other for _, other in scores):
        return True
    chance = sum(math.comb(wins + losses, count) for count in range(losses + 1)) / 2 ** (wins + losses)
    return wins - losses >= NOTABLE_CHANGE * len(scores) and chance <= error


def labels_missing(known: Mapping[str, int], other: Iterable[str]) -> list[str]:
    """Of the labels that a model had enough training rows for, those that are not among the others."""
    present = set(map(label_key, other))
    return sorted(label for label, rows in known.items() if rows >= LEARNT_FROM and label_key(label) not in present)


def object_to_lost_labels(missing: Sequence[str], lost: Sequence[str]) -> str | None:
    """`missing` are those that the model had no training rows for."""
    retiring = "To drop a label on purpose, list it in gate.retired_labels"
    remedy = KEEP_OLD_ROWS if missing else REHEARSE_MORE
    return f"it has forgotten {listed(lost)}. {remedy}. {retiring}" if lost else None


def object_to_lost_rows(
    judged: Sequence[Problem], candidate: Scores, incumbent: Scores, confidence: float, are_gone: bool
) -> str | None:
    """`judged` are the rows that the champion was judged on. They `are_gone` if the data no longer has them all."""
    ours = {problem.id: candidate[problem.id] for problem in judged if problem.id in candidate}
    change = paired_difference(ours, incumbent, confidence)
    if change["delta"] > -NOTABLE_LOSS or change["interval"][1] >= 0:
        return None
    remedy = f"{KEEP_OLD_ROWS}. For another task, set another tracking.model_name" if are_gone else REHEARSE_MORE
    return (
        f"it has forgotten: it scores {format_difference(change)} points on the {change['problems']} rows of "
        f"{listed(sorted({problem.dataset for problem in judged}))} that the champion was judged on. {remedy}"
    )


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - NAMED:,} more" if len(names) > NAMED else ""
    return ", ".join(repr(name[:60]) for name in names[:NAMED]) + more
