"""Makes None of an empty cell in every format: a missing key, null, NaN, blank text, or a program's word for it."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain, islice
from typing import Any

from nudgeflow.data.records import RawRow

# Only programs write these. `None`, `NA`, `N/A` and `null` are left alone, since people type them as classes.
MARKERS = frozenset({"nan", "NaN", "-nan", "-NaN", "NaT", "<NA>", "#N/A", "#NA", "#N/A N/A", "\\N"})
COLUMN_ROWS = 100  # a file's columns are the keys that most of this many rows have
SAMPLE_ROWS = 5000
SENTENCE_WORDS = 3

Read = Callable[[], Iterator[RawRow]]  # a file's rows, from its start


def is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell or cell.isspace()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def with_empty_cells(read: Read) -> Iterator[RawRow]:
    rows, text_columns = read(), cache(lambda: _text_columns(read()))
    head = list(islice(rows, COLUMN_ROWS))
    records = [row.record for row in head if not row.fault]
    uses = Counter(column for record in records for column in record)
    # A file may mix kinds of row, and the keys of a rare kind must not make the others look like it.
    columns = dict.fromkeys(column for column, count in uses.items() if count > len(records) / 2)
    for row in chain(head, rows):
        if not row.fault:
            row.record = columns | row.record
            for column, cell in row.record.items():
                is_marker = isinstance(cell, str) and cell.strip() in MARKERS
                if is_blank(cell) or (is_marker and column not in text_columns()):
                    row.record[column] = None
        yield row


def _text_columns(rows: Iterator[RawRow]) -> set[str]:
    """Where `nan` is a word: in a column of sentences, and in the one with most different words. Not among classes."""
    filled, sentences, texts = Counter[str](), Counter[str](), defaultdict[str, set[int]](set)
    for row in islice(rows, SAMPLE_ROWS):
        for column, cell in () if row.fault else row.record.items():
            if isinstance(cell, str) and (words := cell.split(maxsplit=SENTENCE_WORDS)):
                filled[column] += 1
                sentences[column] += len(words) >= SENTENCE_WORDS
                if len(words) > 1 or not any(map(str.isdigit, cell)):  # not a number or an id
                    texts[column].add(hash(cell))
    varied = [column for column, seen in texts.items() if len(seen) > filled[column] / 2]
    most_varied = sorted(varied, key=lambda column: -len(texts[column]))[:1]
    return {*most_varied, *(column for column in varied if sentences[column] > filled[column] / 2)}
