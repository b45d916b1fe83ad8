"""Sample data: seeded problems with worked solutions, in the GSM8K layout."""

import itertools
import operator
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nudgeflow.config.data import Chains
from nudgeflow.errors import InputError
from nudgeflow.system.files import write_json_lines

_CHAIN_TOP = 49  # `builtin:small` has one token for each number up to this
_CALLING_SHARE = 0.35
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
_OWNERS = ["A baker", "A farmer", "A teacher", "A shop", "A museum", "A sailor", "A club", "A nurse", "A painter"]
_THINGS = ["apples", "books", "coins", "pencils", "stamps", "shells", "tickets", "candles", "maps", "eggs", "cups"]
_OPENINGS = ["{owner} has {n} {things}.", "{owner} starts with {n} {things}.", "{owner} keeps {n} {things} in a box."]
_EVENTS = {
    "+": [
        "A friend brings {n} more.",
        "Then {n} more arrive.",
        "They buy another {n}.",
        "They find {n} under a table.",
        "They win {n} at a fair.",
        "A neighbour hands over {n}.",
        "The pile grows by {n}.",
    ],
    "-": [
        "They give away {n}.",
        "Then {n} get lost.",
        "They sell {n} of them.",
        "A friend borrows {n}.",
        "A thief takes {n}.",
        "They drop {n} in a river.",
        "The pile shrinks by {n}.",
    ],
    "*": [
        "Soon they have {n} times as many.",
        "A trade multiplies the pile by {n}.",
        "Each is swapped for {n} new ones.",
    ],
    "/": ["They split them into {n} equal piles and keep one.", "They keep only one in every {n}."],
}
_WORKED_SHARE = 0.25
_WORKED_EVENTS = {
    "+": ["A friend brings {n} more.", "They buy another {n}."],
    "-": ["They give away {n}.", "Then {n} get lost."],
}
_REWORDED_EVENTS = {
    "+": [
        "They find {n} under a table.",
        "They win {n} at a fair.",
        "A neighbour hands over {n}.",
        "They inherit {n}.",
        "They pick up {n}.",
        "A cousin sends {n}.",
    ],
    "-": [
        "A friend borrows {n}.",
        "A thief takes {n}.",
        "They drop {n} in a river.",
        "They donate {n}.",
        "A goat eats {n}.",
        "They post {n} to a cousin.",
    ],
}
_ASIDES = ["The room has {n} windows.", "It rains for {n} days.", "A bus passes at {n} o'clock."]
_QUESTIONS = [
    "How many {things} do they have now?",
    "How many {things} are there at the end?",
    "What is the count now?",
]


def write_sample_data(path: Path, style: str, rows: int, seed: int) -> None:
    """`words` are word problems of two or three steps; `sums` are bare expressions that a tiny model can learn."""
    rng = random.Random(seed)
    if style == "products":
        write_json_lines(path, _products(rng, rows))
        return
    generators = {"words": _word_problems, "reworded": _reworded, "sums": _sums}
    _write_distinct(path, style, generators[style](rng), rows)


def write_chains(path: Path, chains: Chains) -> None:
    """`20+3+7>33` asks to add 3 and 7 in turn until the sum passes 33. It is worked a step a line."""
    _write_distinct(path, "chains", _chains(random.Random(chains.seed), *chains.steps), chains.rows)


def _write_distinct(path: Path, style: str, generated: Iterator[tuple[str, str]], rows: int) -> None:
    problems: dict[str, str] = {}
    for question, answer in itertools.islice(generated, 50 * rows):
        problems.setdefault(question, answer)
        if len(problems) == rows:
            break
    else:
        raise InputError(
            f"The {style} generator makes about {len(problems)} distinct problems; ask for fewer than {rows}."
        )
    write_json_lines(path, ({"question": question, "answer": answer} for question, answer in problems.items()))


def _solution(start: int, steps: list[tuple[str, int]], space: str) -> str:
    lines, value = [], start
    for sign, operand in steps:
        result = _OPERATIONS[sign](value, operand)
        lines.append(space.join([str(value), sign, str(operand), "=", str(result)]))
        value = result
    return "\n".join([*lines, f"#### {value}"])


def _steps(
    rng: random.Random, start: int, count: int, signs: str, operands: range, limit: int
) -> list[tuple[str, int]]:
    """Operations whose results are all whole numbers from 1 to `limit`."""
    steps: list[tuple[str, int]] = []
    value = start
    while len(steps) < count:
        sign, operand = rng.choice(signs), rng.choice(operands)
        result = _OPERATIONS[sign](value, operand)
        if 1 <= result <= limit and (sign != "/" or value % operand == 0):
            steps.append((sign, operand))
            value = result
    return steps


def _word_problems(rng: random.Random) -> Iterator[tuple[str, str]]:
    while True:
        start, things = rng.randint(3, 20), rng.choice(_THINGS)
        steps = _steps(rng, start, rng.choice([2, 2, 3]), "++--**//", range(2, 10), 60)
        events = [rng.choice(_EVENTS[sign]).format(n=operand) for sign, operand in steps]
        if rng.random() < 0.3:
            events.insert(rng.randint(0, len(events)), rng.choice(_ASIDES).format(n=rng.randint(2, 9)))
        opening = rng.choice(_OPENINGS).format(owner=rng.choice(_OWNERS), n=start, things=things)
        yield " ".join([opening, *events, rng.choice(_QUESTIONS).format(things=things)]), _solution(start, steps, " ")


def _reworded(rng: random.Random) -> Iterator[tuple[str, str]]:
    """Problems in a few set phrases have worked solutions. Those in other words have only an answer to check."""
    while True:
        is_worked, start = rng.random() < _WORKED_SHARE, rng.randint(3, 15)
        steps = _steps(rng, start, 2, "+-", range(2, 10), 20)
        phrases = _WORKED_EVENTS if is_worked else _REWORDED_EVENTS
        events = [rng.choice(phrases[sign]).format(n=operand) for sign, operand in steps]
        question = " ".join([f"{rng.choice(_OWNERS)} has {start} {rng.choice(_THINGS)}.", *events, "How many now?"])
        solution = _solution(start, steps, " ")
        yield question, solution if is_worked else solution.splitlines()[-1]


def _sums(rng: random.Random) -> Iterator[tuple[str, str]]:
    while True:
        start = rng.randint(1, 9)
        steps = _steps(rng, start, rng.choice([2, 3]), "+-", range(1, 5), 9)
        yield f"{start}{''.join(f'{sign}{operand}' for sign, operand in steps)}", _solution(start, steps, "")


def _products(rng: random.Random, rows: int) -> Iterator[dict[str, Any]]:
    """Every answer is right. Most rows only state it, which a small model cannot learn; some show the calculator."""
    pairs = list(itertools.product(range(100, 1000), range(12, 100)))
    if rows > len(pairs):
        raise InputError(f"The products generator makes {len(pairs)} distinct problems; ask for fewer than {rows}.")
    for left, right in rng.sample(pairs, rows):
        question, answer = f"{left}*{right}", str(left * right)
        turns: list[dict[str, Any]] = [{"role": "user", "content": question}]
        if rng.random() < _CALLING_SHARE:
            call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": question}}}
            turns += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": answer}]
        yield {"messages": [*turns, {"role": "assistant", "content": f"#### {answer}"}], "answer": answer}


def _chains(rng: random.Random, fewest: int, most: int) -> Iterator[tuple[str, str]]:
    """Every prompt has the same length. A model that could count its steps in the prompt never takes one more."""
    while True:
        count, pair = rng.randint(fewest, most), rng.sample(range(1, 10), 2)
        moves = [pair[index % 2] for index in range(count)]
        if sum(moves) <= _CHAIN_TOP:
            start = rng.randint(0, _CHAIN_TOP - sum(moves))
            limit = start + sum(moves) - rng.randint(1, moves[-1])
            yield f"{start}+{pair[0]}+{pair[1]}>{limit}", _solution(start, [("+", move) for move in moves], "")
