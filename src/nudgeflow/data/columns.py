"""What a column holds, judged by its cells and not by its name."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from nudgeflow.config.model import cell_text
from nudgeflow.data.layouts.cells import as_json
from nudgeflow.data.layouts.golds import CODE, DATE, MAX_LABEL_CHARACTERS, ROWS_PER_LABEL, count_words, shape_of
from nudgeflow.data.records import Record

Kind = Literal["constant", "reference", "number", "label", "text", "structure", "media", "short"]

MIN_TEXT_WORDS = 3
REFERENCE = re.compile(rf"{CODE.pattern}|[\da-f-]{{16,}}|#\d+|(?:{DATE.pattern}).*|\d\d?:\d\d.*", re.IGNORECASE)
MEDIA = re.compile(r"\S[^\n]{0,300}\.(?:jpe?g|png|gif|webp|wav|mp3|flac|mp4)(?:\"\])?|data:\w+/.*|\{\"bytes\".*", re.I)
MIN_EVIDENCE = 5  # prompts, for a column to be said to tell their golds apart
MOST = 0.8


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    recurs: bool  # it has a few values, each in several rows
    example: str

    @classmethod
    def of(cls, name: str, cells: Sequence[Any]) -> "Column":
        texts = [text for cell in cells if (text := text_of(cell))]
        values = Counter(texts)
        recurs = 1 < len(values) <= len(texts) / ROWS_PER_LABEL
        if not values or (len(values) == 1 and len(texts) == len(cells) > 2):
            return cls(name, "constant", False, "")
        return cls(name, _kind([cell for cell in cells if text_of(cell)], recurs), recurs, texts[0])


def text_of(cell: Any) -> str:
    return cell_text(as_json(cell))


def columns_of(records: Sequence[Record]) -> dict[str, Column]:
    """Those that begin with `_` are a tool's own."""
    names = dict.fromkeys(name for record in records for name in record if not name.startswith("_"))
    return {name: Column.of(name, [record.get(name) for record in records]) for name in names}


def _kind(cells: Sequence[Any], recurs: bool) -> Kind:
    sample = cells[:: len(cells) // 200 + 1]
    [(kind, _)] = Counter(map(_kind_of_cell, sample)).most_common(1)
    is_brief = all(len(text_of(cell)) <= MAX_LABEL_CHARACTERS and not isinstance(cell, dict) for cell in sample)
    return "label" if recurs and is_brief and kind in ("text", "short", "structure") else kind


def _kind_of_cell(cell: Any) -> Kind:
    text = text_of(cell)
    if MEDIA.fullmatch(text[:400]):
        return "media"
    if shape_of(cell) in ("json", "sql"):
        return "structure"
    if re.fullmatch(r"[-+]?[\d.,]+", text) and not DATE.match(text):
        return "number"
    if re.fullmatch(r"[A-Za-z]\d", text):  # P1 is a priority
        return "short"
    if REFERENCE.fullmatch(text) and count_words(text) < MIN_TEXT_WORDS:
        return "reference"
    return "text" if count_words(text) >= MIN_TEXT_WORDS else "short"


def determine_each_other(records: Sequence[Record], first: str, second: str) -> bool:
    """As a label's number and its name do."""
    pairs = {(text_of(record.get(first)), text_of(record.get(second))) for record in records}
    return len(pairs) == len({one for one, _ in pairs}) == len({other for _, other in pairs})


def tells_golds_apart(prompts: Sequence[str], golds: Sequence[str], cells: Sequence[str]) -> bool:
    """Whether a prompt has one gold for each of the column's values, and several otherwise.

    An annotator's name would tell any two rows apart, so rows that agree in the column must be seen to agree.
    """
    found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for prompt, gold, cell in zip(prompts, golds, cells, strict=True):
        found[prompt][cell].append(gold)
    disputed = [
        by_cell for by_cell in found.values() if len({*(gold for each in by_cell.values() for gold in each)}) > 1
    ]
    settled = [by_cell for by_cell in disputed if all(len(set(each)) == 1 for each in by_cell.values())]
    repeats = [each for by_cell in found.values() for each in by_cell.values() if len(each) > 1]
    agreeing = [each for each in repeats if len(set(each)) == 1]
    return all(
        len(some) >= max(MIN_EVIDENCE, MOST * len(every)) for some, every in ((settled, disputed), (agreeing, repeats))
    )
