"""Tells from a dataset's golds what kind of task it is, and so which grader fits, and lists its labels."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import chain, islice
from statistics import fmean
from typing import Any, Literal

from nudgeflow.config.data import GoldGrader
from nudgeflow.data.layouts.cells import unpack
from nudgeflow.data.records import UnusableRowError
from nudgeflow.rewards.labels import label_key, split_labels
from nudgeflow.rewards.math_grader import LATEX_WORDS

Shape = Literal["math", "json", "sql", "text"]

MAX_LABELS = 100_000
MAX_RARE_LABELS = 1000  # in a column that is named as labels, but whose values do not recur
ROWS_PER_LABEL = 3  # values recur if they have this many rows each, on average
MAX_EXACT_WORDS = 4  # longer golds are free text, which can be right in other words
MAX_LABEL_CHARACTERS = 100
SHAPE_ROWS = 100
SQL = re.compile(r"\(?\s*(?:select\b.+\bfrom\b|with\b.+\bas\s*\(.*\bselect\b)", re.IGNORECASE | re.DOTALL)
DATE = re.compile(r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}")
CODE = re.compile(r"[A-Z]+[-_#]?\d[\w-]*|[A-Za-z]{3,}[-_#]?\d[\w-]*|\d+(?:-\d+){2,}|\S+@\S+|\w+://\S+")  # P1, ORD-17
FUNCTION = re.compile(rf"{LATEX_WORDS.pattern}|sqrt|pi|log|ln|exp|sin|cos|tan")
WORD = re.compile(r"[^\W\d_]{3,}")
MAX_UNIT_WORDS = 3
# A word, or a pair of characters in a script that has no spaces.
SPOKEN = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]{1,2}|[^\s\u0e00-\u0e7f\u3040-\u9fff]*[^\W\d_]\S*")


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


def count_words(text: str) -> int:
    return len(SPOKEN.findall(text[:1000]))


def labels_in(gold: Any) -> list[str]:
    """The labels of a cell that may have several: a list, or text with separators."""
    if isinstance(listed := as_structure(gold), list):
        return [label_text(label) for label in listed if label not in (None, "")]
    return list(split_labels(label_text(gold)))


@dataclass(frozen=True)
class Task:
    """A dataset's grader and, if its golds are labels, each one's commonest spelling by its key."""

    grader: GoldGrader
    spellings: Mapping[str, str] = field(default_factory=dict)
    labels: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, grader: GoldGrader, golds: Iterable[Any]) -> "Task":
        """The golds are read only if they are labels."""
        if grader not in ("choice", "labels"):
            return cls(grader)
        filled = (gold for gold in golds if gold not in (None, ""))
        if grader == "labels":
            texts = Counter(chain.from_iterable(map(labels_in, filled)))
        else:
            texts = Counter(label_text(gold) for gold in filled if not isinstance(gold, dict | list))
        spellings: dict[str, str] = {}
        for text in sorted(texts, key=lambda text: (-texts[text], text)):
            spellings.setdefault(label_key(text), text)
        return cls(grader, spellings, sorted(spellings.values()))


def infer_grader(golds: Iterable[Any], named_as_labels: bool = False) -> GoldGrader:
    """Reads on for as long as the golds may be labels, since a file may be sorted by them."""
    filled = (gold for gold in golds if gold not in (None, ""))
    first = list(islice(filled, SHAPE_ROWS))
    shapes = Counter(map(shape_of, first))
    if shapes["sql"] > len(first) / 2:
        return "sql"
    short = _short_golds(chain(first, filled))
    if short and _are_sets(short, named_as_labels):
        return "labels"
    if shapes["json"] > len(first) / 2:
        return "json"
    if short and _are_classes(short, named_as_labels):
        return "choice"
    return "chrf" if first and fmean(count_words(label_text(gold)) for gold in first) > MAX_EXACT_WORDS else "exact"


def _short_golds(golds: Iterable[Any]) -> Counter[str] | None:
    """The rows of each gold, or None if they are too long or too many to be labels."""
    found, long = Counter[str](), 0
    for rows, gold in enumerate(golds, 1):
        text = label_text(gold)
        if isinstance(gold, dict) or "\n" in text or (len(text) > MAX_LABEL_CHARACTERS and not text.startswith("[")):
            long += 1
        else:
            found[text] += 1
        if len(found) > MAX_LABELS or (rows >= SHAPE_ROWS and long > rows / 10):
            return None
    return None if long > (found.total() + long) / 10 else found


def _are_classes(golds: Counter[str], named_as_labels: bool) -> bool:
    keys = set(map(label_key, golds))
    recur = len(keys) > 1 and golds.total() >= ROWS_PER_LABEL * len(keys)
    are_letters = all(re.fullmatch(r"[a-j]", key) for key in keys)
    return recur or are_letters or (named_as_labels and len(keys) <= MAX_RARE_LABELS)


def _are_sets(golds: Counter[str], named_as_labels: bool) -> bool:
    """Whether rows have several labels. A list of steps or numbers is no set, nor is a label that has a comma."""
    structures = {text: found for text in golds if (found := as_structure(text)) is not None}
    if not all(isinstance(each, list) and _are_words(each, named_as_labels) for each in structures.values()):
        return False
    sets = {text: list(map(label_key, labels_in(text))) for text in golds}
    if any(len(set(labels)) < len(labels) for labels in sets.values()):
        return False
    uses = Counter(label for labels in sets.values() for label in labels)  # in how many different golds each occurs
    if structures:
        rows = sum(golds[text] * len(labels) for text, labels in sets.items())
        is_ordering = len(set(map(frozenset, sets.values()))) == 1
        return named_as_labels or (rows >= ROWS_PER_LABEL * len(uses) > 0 and not is_ordering)
    compound = [labels for labels in sets.values() if len(labels) > 1]
    recombined = [labels for labels in compound if all(uses[label] > 1 for label in labels)]
    alone = {labels[0] for labels in sets.values() if len(labels) == 1}
    also_alone = any(alone.intersection(labels) for labels in recombined)
    are_words = _are_words(list(uses), named_as_labels) and golds.total() >= ROWS_PER_LABEL * len(uses)
    return are_words and also_alone and len(recombined) >= 0.8 * len(compound)


def _are_words(items: list[Any], may_be_numbers: bool) -> bool:
    kinds = (str, int) if may_be_numbers else str
    return all(isinstance(item, kinds) and (may_be_numbers or shape_of(item) == "text") for item in items)
