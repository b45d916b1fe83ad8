"""Cuts banking77's training file into six weekly exports, with what goes wrong in real ones."""

import csv
import random
from dataclasses import dataclass
from pathlib import Path

Row = tuple[str, str]  # a text and its label

EVENTS = ("history", "plain", "corrections", "broken", "intents", "plain")
NEW_INTENTS = 7
HISTORY_SHARE = 0.55  # of the other intents' rows. The rest come in five equal parts
WRONG_SHARE = 0.05  # of the history


@dataclass(frozen=True)
class Week:
    event: str
    export: list[Row]
    good_rows: list[Row]  # all that have come so far, with their true labels


def read_rows(path: Path) -> list[Row]:
    with path.open(newline="", encoding="utf-8") as file:
        return [(row["text"], row["category"]) for row in csv.DictReader(file)]


def write_rows(path: Path, rows: list[Row]) -> Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "category"), *rows])
    return path


def plan_weeks(rows: list[Row], events: list[str], seed: int) -> list[Week]:
    """The week after a broken export sends its rows again, rightly."""
    rng = random.Random(seed)
    rows, labels = rng.sample(rows, len(rows)), sorted({label for _, label in rows})
    late = set(rng.sample(labels, NEW_INTENTS))
    usual, known = [row for row in rows if row[1] not in late], [label for label in labels if label not in late]
    history, rest = usual[: int(HISTORY_SHARE * len(usual))], usual[int(HISTORY_SHARE * len(usual)) :]
    planted = history[: int(WRONG_SHARE * len(history))]
    wrong = [(text, rng.choice([other for other in known if other != label])) for text, label in planted]
    weeks, resent = [Week(events[0], [*wrong, *history[len(planted) :]], history)], list[Row]()
    for number, event in enumerate(events[1:]):
        fresh = rest[number :: len(events) - 1] + [row for row in rows if row[1] in late and event == "intents"]
        if event == "broken":  # the labels have slipped by a row
            slipped = [(text, fresh[place - 1][1]) for place, (text, _) in enumerate(fresh)]
            weeks.append(Week(event, slipped, weeks[-1].good_rows))
            resent = fresh
        else:
            export = [*resent, *fresh, *planted * (event == "corrections")]
            weeks.append(Week(event, export, [*weeks[-1].good_rows, *resent, *fresh]))
            resent = []
    return weeks
