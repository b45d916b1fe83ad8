"""Multiple choice: the options join the prompt under letters, and the gold becomes a letter."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from string import ascii_lowercase, ascii_uppercase
from typing import Literal

from nudgeflow.data.layouts.cells import ANSWER_COLUMNS, as_text, first_cell, first_column, unpack, without
from nudgeflow.data.layouts.golds import label_text
from nudgeflow.data.layouts.problems import TEMPLATED, make_problem, prompt_and_reply, with_context
from nudgeflow.data.records import Record, UnusableRowError
from nudgeflow.problem import Problem
from nudgeflow.rewards.labels import label_key

# How a file names the right option. Where several fit equally many rows, the first counts.
Naming = Literal["letter", "text", "from 0", "from 1"]

LIST_COLUMNS = ("choices", "options", "endings")
OPTION_COLUMN = re.compile(r"(option|choice|op|)_?([a-j]|\d)")
GOLD_COLUMNS = (*ANSWER_COLUMNS, "answer_key", "answer_index", "correct_answer", "correct_option", "correct", "label")
LETTER = re.compile(r"\(?([A-Za-z])[.):]?")


def recognises(record: Record) -> bool:
    try:
        return bool(_positions(record))
    except UnusableRowError:
        return False


def parse_multiple_choice(record: Record, naming: Naming | None = None) -> Problem:
    options, positions = _options(record), _positions(record)
    if (position := positions.get(naming or next(iter(positions), "letter"))) is None:
        usual = f" as the other rows do ({naming})" if naming else ""
        raise UnusableRowError("no answer", f"name one of the {len(options)} options{usual}")
    record = without(record, first_column(record, GOLD_COLUMNS), *LIST_COLUMNS, *_option_columns(record))
    prompt, solution = prompt_and_reply(record)
    if not prompt:
        raise UnusableRowError("no prompt", "fill in the prompt, or remove the row")
    if isinstance(prompt, str):
        prompt = _listed(with_context(record, prompt), options)
    else:
        prompt = [*prompt[:-1], {**prompt[-1], "content": _listed(prompt[-1]["content"], options)}]
    letter = ascii_uppercase[position]
    content = {"answer": letter, "solution": solution or letter, "grader": "choice", "choices": options}
    return make_problem(record | {TEMPLATED: ()}, prompt, "general", lettered=True, **content)


def parser_for(records: Iterable[Record]) -> Callable[[Record], Problem]:
    """One row cannot tell whether its `2` is the second option, the third, or the one that says 2. A file can."""
    fitting = Counter[Naming]()
    for record in records:
        with suppress(UnusableRowError):
            fitting.update(list(_positions(record)))
    return partial(parse_multiple_choice, naming=fitting.most_common(1)[0][0] if fitting else None)


def _listed(question: str, options: list[str]) -> str:
    lettered = list(zip(ascii_uppercase, options, strict=False))
    if all(re.search(rf"\b{letter}[.):]\s*{re.escape(option)}", question) for letter, option in lettered):
        return question
    return "\n".join([question, "", *(f"{letter}. {option}" for letter, option in lettered)])


def _positions(record: Record) -> dict[Naming, int]:
    """The option that the gold names, under each way of reading it that gives one."""
    options, cell = _options(record), first_cell(record, GOLD_COLUMNS)
    if cell is None or isinstance(cell, dict | list):
        return {}
    gold, found = label_text(cell), dict[Naming, int]()
    if letter := LETTER.fullmatch(gold):
        found["letter"] = ascii_uppercase.index(letter[1].upper())
    if _option_columns(record)[:1] == ["a"] and not found:
        return {}  # a, b and c are a sum's numbers
    keys = [label_key(option) for option in options]
    by_text: dict[Naming, int] = {"text": keys.index(label_key(gold))} if label_key(gold) in keys else {}
    by_number: dict[Naming, int] = (
        {"from 0": int(gold), "from 1": int(gold) - 1} if re.fullmatch(r"\d\d?", gold) else {}
    )
    found |= by_text | by_number if isinstance(cell, str) else by_number | by_text
    return {naming: position for naming, position in found.items() if 0 <= position < len(options)}


def _options(record: Record) -> list[str]:
    cell = unpack(first_cell(record, LIST_COLUMNS))
    if isinstance(cell, dict):  # {"A": …, "B": …}, or ARC's {"text": […], "label": […]}
        cell = cell.get("text") or [cell[key] for key in sorted(cell) if cell[key] is not None]
    if cell is None:
        cell = [record[column] for column in _option_columns(record)]
        while cell and cell[-1] in (None, ""):
            cell.pop()
    if not isinstance(cell, list) or not 2 <= len(cell) <= len(ascii_uppercase):
        raise UnusableRowError("invalid choices", "give `choices` as a JSON list of 2 to 26 options")
    options = [as_text(option.get("text") if isinstance(option, dict) else option, "option") for option in cell]
    bare = [re.sub(rf"^\(?{ascii_uppercase[index]}[.):]\s*", "", option) for index, option in enumerate(options)]
    return bare if all(map(str.__ne__, bare, options)) else options  # they may come with their letters


def _option_columns(record: Record) -> list[str]:
    """Such as A, B, C, or option_1, option_2. A column that is only a number is none."""
    found = sorted(name for name in record if OPTION_COLUMN.fullmatch(name) and not name.strip("_").isdigit())
    named = [name for name in found if len(name.strip("_")) > 1]
    return named or (found if "".join(found) == ascii_lowercase[: len(found)] else [])
