"""Multiple choice: the options join the prompt under letters, and the gold becomes a letter."""

import re
from string import ascii_uppercase

from nudgeflow.config.data import OptionNaming
from nudgeflow.data.layouts.cells import as_text, unpack
from nudgeflow.data.layouts.golds import label_text
from nudgeflow.data.layouts.problems import make_problem, prompt_and_reply
from nudgeflow.data.records import Record, UnusableRowError
from nudgeflow.problem import Problem
from nudgeflow.rewards.labels import label_key

LETTER = re.compile(r"\(?([A-Za-z])[.):]?")


def namings(record: Record) -> list[OptionNaming]:
    """The ways in which the row's gold could name one of its options, the likeliest first."""
    try:
        return list(_positions(record))
    except UnusableRowError:
        return []


def parse_multiple_choice(record: Record, naming: OptionNaming) -> Problem:
    options, positions = _options(record), _positions(record)
    if (position := positions.get(naming)) is None:
        raise UnusableRowError("no answer", f"name one of the {len(options)} options as the other rows do ({naming})")
    prompt, solution = prompt_and_reply(record)
    if not prompt:
        raise UnusableRowError("no prompt", "fill in the prompt, or remove the row")
    if isinstance(prompt, str):
        prompt = _listed(prompt, options)
    else:
        prompt = [*prompt[:-1], {**prompt[-1], "content": _listed(prompt[-1]["content"], options)}]
    letter = ascii_uppercase[position]
    content = {"answer": letter, "solution": solution or letter, "grader": "choice", "choices": options}
    return make_problem(record, prompt, "general", lettered=True, **content)


def _listed(question: str, options: list[str]) -> str:
    lettered = list(zip(ascii_uppercase, options, strict=False))
    if all(re.search(rf"\b{letter}[.):]\s*{re.escape(option)}", question) for letter, option in lettered):
        return question
    return "\n".join([question, "", *(f"{letter}. {option}" for letter, option in lettered)])


def _positions(record: Record) -> dict[OptionNaming, int]:
    """The option that the gold names, under each way of reading it that gives one."""
    options, cell = _options(record), record.get("answer")
    if cell in (None, "") or isinstance(cell, dict | list):
        return {}
    gold, found = label_text(cell), dict[OptionNaming, int]()
    if letter := LETTER.fullmatch(gold):
        found["letter"] = ascii_uppercase.index(letter[1].upper())
    keys = [label_key(option) for option in options]
    by_text: dict[OptionNaming, int] = {"text": keys.index(label_key(gold))} if label_key(gold) in keys else {}
    by_number: dict[OptionNaming, int] = (
        {"from-0": int(gold), "from-1": int(gold) - 1} if re.fullmatch(r"\d\d?", gold) else {}
    )
    found |= by_text | by_number if isinstance(cell, str) else by_number | by_text
    return {naming: position for naming, position in found.items() if 0 <= position < len(options)}


def _options(record: Record) -> list[str]:
    cell = unpack(record.get("choices"))
    if isinstance(cell, dict):  # {"A": …, "B": …}, or ARC's {"text": […], "label": […]}
        cell = cell.get("text") or [cell[key] for key in sorted(cell) if cell[key] is not None]
    if not isinstance(cell, list) or not 2 <= len(cell) <= len(ascii_uppercase):
        raise UnusableRowError("invalid choices", "give `choices` as a JSON list of 2 to 26 options")
    options = [as_text(option.get("text") if isinstance(option, dict) else option, "option") for option in cell]
    bare = [re.sub(rf"^\(?{ascii_uppercase[index]}[.):]\s*", "", option) for index, option in enumerate(options)]
    return bare if all(map(str.__ne__, bare, options)) else options  # they may come with their letters
