"""A dataset's labels, and the `labels` grader: several labels are a set, however they are written."""

import ast
import json
import re
import unicodedata
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from nudgeflow.config.model import cell_text
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade
from nudgeflow.rewards.matching import SHOWN, after_thinking, announced, last_fenced, unwrappings

SEPARATOR = re.compile(r"[\s_]+|(?<=\w)-(?=\w)")
# A label ends where a word does. Scripts without spaces have no such ends.
JOINED = r"[^\W\u0e00-\u0e7f\u3040-\u9fff\uac00-\ud7af]"
WORD = re.compile(rf"(?:(?!_){JOINED})+|(?!{SEPARATOR.pattern}).")
STARTS_A_LABEL = re.compile(rf"(?<!{JOINED})(?<![-+])(?<!\d\.)")
ENDS_A_LABEL = re.compile(rf"(?!{JOINED}|-\w|[+#]|\.\d)")
DELIMITER = re.compile(r"([,;|\n\uff0c\uff1b\u3001])")
BULLET = re.compile(r"\s*(?:[-*\u2022]|\d+[.)])\s+")
CONJUNCTION = re.compile(r"(?:^|\s)(?:and|&)\s", re.IGNORECASE)
HEADING = re.compile(r"\b(?:labels|tags|categories|classes|intents|topics)\b[* ]*(?::|are\b:?)[*\s]*", re.IGNORECASE)
REFUSAL = re.compile(
    r"(?:\bcannot|\b(?:I|we)(?:['\u2019]m| \w+)? ?(?:not|n['\u2019]t)|\bunable to|\bimpossible to|\bnot able to)"
    r"(?: \w+)? (?:help|assist|answer|classify|categori[sz]e|label|say|tell|determine|decide|choose|know|sure)\b",
    re.IGNORECASE,
)
NO_LABELS = ("none", "no labels", "null", "n/a")
MAX_CHARACTERS = 20_000  # of a response's end
MAX_INDEXES = 16


class Mention(NamedTuple):
    start: int
    end: int
    label: str


@lru_cache(maxsize=2**14)
def label_key(text: str) -> str:
    """Equal for `card_arrival`, `Card arrival` and `card-arrival`, but not for `C` and `C++`."""
    return SEPARATOR.sub(" ", unicodedata.normalize("NFKC", text).casefold()).strip().removesuffix(".") or text


class LabelIndex:
    """Finds labels in a text, in a time that does not depend on how many there are."""

    def __init__(self, labels: Iterable[str]) -> None:
        self.by_key = {label_key(label): label for label in labels if label.strip()}
        self.most_delimiters = max((len(DELIMITER.findall(key)) for key in self.by_key), default=0)

    def find(self, text: str) -> str | None:
        """The label, if the text is nothing else."""
        keys = [label_key(layer) for layer in unwrappings(text)]
        keys += [keys[-1].strip("()[]:! ")]
        return next((self.by_key[key] for key in keys if key in self.by_key), None)

    def mentions(self, text: str) -> Iterator[Mention]:
        """The longest label at each place, so that `not spam` is not read as `spam`."""
        words, covered = list(WORD.finditer(text)), 0
        for at, first in enumerate(words):
            if first.start() < covered or not STARTS_A_LABEL.match(text, first.start()):
                continue
            node, longest = self._trie, None
            while at < len(words) and (node := node.get(words[at][0].casefold(), {})):
                if None in node and ENDS_A_LABEL.match(text, words[at].end()):
                    longest = Mention(first.start(), words[at].end(), node[None])
                at += 1
            if longest:
                covered = longest.end
                yield longest

    @cached_property
    def _trie(self) -> dict[str | None, Any]:
        """Word by word. A label stands under None, where its words end."""
        root: dict[str | None, Any] = {}
        for key, label in self.by_key.items():
            node = root
            for word in WORD.findall(key.rstrip("?.!") or key):
                node = node.setdefault(word, {})
            node[None] = label
        return root


_index_by_content = lru_cache(maxsize=MAX_INDEXES)(LabelIndex)
_index_by_identity: dict[tuple[int, int], tuple[Collection[str], LabelIndex]] = {}


def index_of(labels: Collection[str]) -> LabelIndex:
    """The rows of a dataset share one list. It is known by its identity, since hashing would read all of it."""
    key = id(labels), len(labels)
    if not (kept := _index_by_identity.get(key)):
        if len(_index_by_identity) >= MAX_INDEXES:
            _index_by_identity.clear()
        # Holding the list keeps its id from passing to another.
        kept = _index_by_identity[key] = labels, _index_by_content(tuple(labels))
    return kept[1]


def split_labels(text: str, known: Collection[str] = ()) -> list[str]:
    """The labels in a JSON or Python list, or between commas, semicolons, bars or line ends. Each is given once.

    One of `known` gets its spelling there, and stays whole even if it holds a comma.
    """
    index = index_of(known)
    if label := index.find(text):
        return [label]
    text = unwrappings(text)[-1]
    items = _list_items(text)
    if items is None:
        is_none = known and label_key(text) in NO_LABELS
        items = [] if is_none else list(_pieces(text[1:-1] if text[:1] + text[-1:] in ("[]", "{}") else text, index))
    labels: dict[str, str] = {}
    for item in filter(None, items):
        labels.setdefault(label_key(item), index.by_key.get(label_key(item), item))
    return list(labels.values())


def _list_items(text: str) -> list[str] | None:
    for parse in (json.loads, ast.literal_eval) if text.startswith(("[", "{", "(")) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
            warnings.simplefilter("ignore", SyntaxWarning)
            value = parse(text)
            if isinstance(value, dict) and len(value) == 1:  # such as {"labels": [...]}
                [value] = value.values()
            if isinstance(value, list | tuple | set):
                return [cell_text(item) for item in (sorted(value) if isinstance(value, set) else value)]
    return None


def _pieces(text: str, index: LabelIndex) -> Iterator[str]:
    parts, at = DELIMITER.split(text), 0  # pieces and delimiters, in turn
    while at < len(parts):
        for end in range(min(at + 2 * index.most_delimiters + 1, len(parts)), at, -2):
            piece = "".join(parts[at:end])
            piece = piece[bullet.end() :] if (bullet := BULLET.match(piece)) and not index.find(piece) else piece
            if label := index.find(piece):
                yield label
                break
        else:
            joined = [index.find(each) for each in CONJUNCTION.split(piece) if each.strip()]
            yield from filter(None, joined) if all(joined) else [unwrappings(piece)[-1]]
        at = end + 1


def grade_labels(problem: Problem, response: str) -> Grade:
    """The F1 of the two sets. Whatever else the response lists counts as a wrong label."""
    if (gold := problem.reference) is None:
        return Grade.excuse("unusable", "no gold answer")
    # Where golds are text, `choices` may hold whole cells, such as `billing, urgent`.
    golds = [cell_text(label) for label in gold] if isinstance(gold, list) else split_labels(cell_text(gold))
    known = problem.choices if isinstance(gold, list) and problem.choices else golds
    reply = after_thinking(response)[-MAX_CHARACTERS:]
    given, by_key = split_labels(reply, known), index_of(known).by_key
    if others := [label for label in given if label_key(label) not in by_key]:
        if any(map(REFUSAL.search, others)):
            return Grade.of("wrong", "it declines to answer")
        if set(map(label_key, given)) != set(map(label_key, golds)):
            given = split_labels(last_fenced(reply) or announced(reply) or HEADING.split(reply)[-1], known)
    wanted, found = (set(map(label_key, filter(None, labels))) for labels in (golds, given))
    reward = 2 * len(wanted & found) / (len(wanted) + len(found)) if wanted or found else 1.0
    return Grade("correct" if wanted == found else "wrong", reward, ", ".join(given)[:SHOWN])
