"""Tells from a dataset's golds what kind of task it is, and so which grader fits."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

from nudgeflow.data.layouts.cells import unpack
from nudgeflow.data.records import UnusableRowError
from nudgeflow.rewards.labels import label_key
from nudgeflow.rewards.math_grader import LATEX_WORDS

Shape = Literal["math", "json", "sql", "text"]

MAX_LABELS = 1000
MAX_LABEL_CHARACTERS = 100
SHAPE_ROWS = 100
SQL = re.compile(r"\(?\s*(?:select\b.+\bfrom\b|with\b.+\bas\s*\(.*\bselect\b)", re.IGNORECASE | re.DOTALL)
DATE = re.compile(r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}")
CODE = re.compile(r"[A-Z]+[-_#]?\d[\w-]*|[A-Za-z]{3,}[-_#]?\d[\w-]*|\d+(?:-\d+){2,}|\S+@\S+|\w+://\S+")  # P1, ORD-17
FUNCTION = re.compile(rf"{LATEX_WORDS.pattern}|sqrt|pi|log|ln|exp|sin|cos|tan")
WORD = re.compile(r"[^\W\d_]{3,}")
MAX_UNIT_WORDS = 3


def shape_of(gold: Any) -> Shape:
    if isinstance(gold, list) and len(gold) == 1 and shape_of(gold[0]) == "math":
        return "math"
    if isinstance(gold, dict | list):
        return "json"
    if not isinstance(gold, str):
        return "math" if isinstance(gold, int | float | Decimal) and not isinstance(gold, bool) else "text"
    text = gold.strip()
    if re.match(r"\{\s*[\"'}]|\[\s*[\"'{\]]", text):
        return "json"
    if SQL.match(text) and (text[:6].isupper() or re.search(r"[*=(;_]|\bwhere\b", text) or not text.endswith(".")):
        return "sql"
    return "math" if _is_maths(text) else "text"


def _is_maths(text: str) -> bool:
    """A number with at most a unit, or a formula."""
    if DATE.match(text) or CODE.fullmatch(text):
        return False
    words = WORD.findall(FUNCTION.sub(" ", text))
    if re.match(r"[-+$€£\u2212]?\.?\d", text) or re.search(r"\\[A-Za-z]|^\$.*\$$", text):
        return len(words) <= MAX_UNIT_WORDS
    return not words and bool(re.search(r"[\dπ∞√]|\w ?[-+*/^=<>] ?\w|\bpi\b", text)) and text.upper() != "N/A"


def label_text(gold: Any) -> str:
    """`true`, `3` and `billing`, whether the file typed them or kept them as text."""
    if isinstance(gold, bool):
        return str(gold).lower()
    return str(int(gold)) if isinstance(gold, float) and gold.is_integer() else str(gold).strip()


def as_structure(gold: Any) -> Any:
    """The object or list that a cell holds or spells; otherwise None."""
    with suppress(UnusableRowError):
        if isinstance(value := unpack(gold), dict | list):
            return value
    return None


@dataclass(frozen=True)
class Task:
    """The grader that fits a dataset's golds and, if they are classes, each one's commonest spelling by its key."""

    grader: Literal["exact", "choice", "json", "sql"] = "exact"
    spellings: Mapping[str, str] = field(default_factory=dict)
    labels: list[str] = field(default_factory=list)


def infer_task(golds: Iterable[Any], named_as_labels: bool = False) -> Task:
    """Reads on for as long as the golds may be classes, since a file may be sorted by them."""
    shapes, uses = Counter[Shape](), defaultdict[str, Counter[str]](Counter)
    rows = long = 0
    for gold in (gold for gold in golds if gold not in (None, "")):
        rows += 1
        shape = shape_of(gold) if rows <= SHAPE_ROWS else None
        shapes.update([shape] if shape else [])
        text = label_text(gold)
        if shape in ("json", "sql") or len(text) > MAX_LABEL_CHARACTERS or "\n" in text:
            long += 1
        else:
            uses[label_key(text)][text] += 1
        if len(uses) > MAX_LABELS or (rows >= SHAPE_ROWS and long > rows / 10):
            break
    for structured in ("json", "sql"):
        if shapes[structured] > shapes.total() / 2:
            return Task(structured)
    recur = len(uses) > 1 and rows >= 3 * len(uses)
    is_letter = all(re.fullmatch(r"[a-j]", key) for key in uses)
    if not uses or len(uses) > MAX_LABELS or long > rows / 10 or not (recur or named_as_labels or is_letter):
        return Task()
    spellings = {key: min(counts, key=lambda text: (-counts[text], text)) for key, counts in uses.items()}
    return Task("choice", spellings, sorted(spellings.values()))
