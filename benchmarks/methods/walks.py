"""A task made for the purpose: long walks on secret tours, and a tiny model that often takes some wrong turns."""

import random
import string
from collections.abc import Iterable, Mapping
from itertools import cycle, islice, product
from pathlib import Path

from benchmarks.methods.race import Task, pretrained
from nudgeflow.config.model import ModelSettings
from nudgeflow.config.training import SftSettings
from nudgeflow.problem import Problem

MODEL = ModelSettings(name="builtin:tiny")
PLACES, PITS, MAPS = string.printable[:44], string.printable[44:88], string.printable[88:92]
TOURS = {name: "".join(random.Random(name).sample(PLACES, len(PLACES))) for name in MAPS}
TO_PIT, FROM_PIT = str.maketrans(PLACES, PITS), str.maketrans(PITS, PLACES)
WRONG_CHANCE, SPARE_TOKENS, SCORED_WALKS = 0.7, 4, 1000
WrongTurns = Mapping[tuple[str, str], str]  # by map and place


def next_place(name: str, place: str, steps: int = 1) -> str:
    """A walker who has fallen goes on along the pits, of which one lies under each place."""
    ahead = TOURS[name][(TOURS[name].index(place.translate(FROM_PIT)) + steps) % len(PLACES)]
    return ahead if place in PLACES else ahead.translate(TO_PIT)


def wrong_turns(every: int, into_pits: bool) -> WrongTurns:
    """Each skips a few places, or falls into a pit."""
    rng, stretches = random.Random(0), product(MAPS, range(0, len(PLACES) - every + 1, every))
    forks = [(name, TOURS[name][first + rng.randrange(every)]) for name, first in stretches]
    return {at: next_place(*at).translate(TO_PIT) if into_pits else next_place(*at, rng.randint(2, 3)) for at in forks}


def walk(name: str, start: str, length: int, wrong: WrongTurns, rng: random.Random) -> Problem:
    """As `_ka`: on the map `_`, name each place from `a` as far as `k`."""
    path = start
    for _ in range(length):
        strays = (name, path[-1]) in wrong and rng.random() < WRONG_CHANCE
        path += wrong[name, path[-1]] if strays else next_place(name, path[-1])
    prompt = f"{name}{path[-1].translate(FROM_PIT)}{start}"
    return Problem(prompt, prompt, "general", answer=path, solution=path)


def walks(output: Path, wrong: WrongTurns, routes: Iterable[tuple[int, int]]) -> Task:
    """A route is a start's number on its tour, and a length."""
    rng, settings = random.Random(1), SftSettings(learning_rate=5e-3, warmup_steps=30, batch_size=32)

    def demonstrations() -> list[Problem]:
        drawn = (walk(rng.choice(MAPS), rng.choice(PLACES), rng.randint(1, 42), wrong, rng) for _ in range(50_000))
        return [row for row in drawn if row.answer.count(row.answer[-1]) == 1]

    start = pretrained(output, MODEL.name, settings, demonstrations)
    rows = [walk(name, TOURS[name][at], length, {}, rng) for name, (at, length) in product(MAPS, routes)]
    random.Random(2).shuffle(rows)
    limit, quarter = max(len(row.answer) for row in rows) + SPARE_TOKENS, len(rows) // 4
    validation, test = (list(islice(cycle(rows[at : at + quarter]), SCORED_WALKS)) for at in (0, quarter))
    return Task(MODEL, start, rows[2 * quarter :], validation, test, lambda row, text: text == row.answer, limit, 1.0)


def short_walks(folder: Path) -> Task:
    return walks(folder / "walks/short", wrong_turns(6, False), product(range(len(PLACES)), range(14, 22)))


def long_walks(folder: Path) -> Task:
    return walks(folder / "walks/long", wrong_turns(14, False), product(range(len(PLACES)), range(34, 42)))


def pitted_walks(folder: Path) -> Task:
    """From near a tour's start to near its end. The problems are few, so that each comes round often."""
    return walks(folder / "walks/pitted", wrong_turns(5, True), product(range(6), range(33, 39)))
