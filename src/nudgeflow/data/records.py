"""A row as a file holds it, before any layout is applied."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

Record = dict[str, Any]

# Reasons to drop a row that are no fault of the file.
SKIPPED = "skipped by its annotator"
UNANSWERED = "no whole reply in the log"


class UnusableRowError(Exception):
    """One row cannot be used. Rows are counted by `reason`; `detail` says what to change."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail


@dataclass(slots=True)
class RawRow:
    position: str  # "line 3" or "row 3"
    record: Record  # keyed by `column_name`; of a row that did not parse, its text under "source"
    fault: UnusableRowError | None = None


@lru_cache(maxsize=4096)
def column_name(header: str) -> str:
    """The one spelling of " Final Answer ", "final-answer" and "finalAnswer"."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", header.replace("\ufeff", "").strip().rstrip(":*").strip())
    return re.sub(r"[\s-]+", "_", words).casefold()


def to_row(position: str, value: object) -> RawRow:
    if not isinstance(value, dict):
        fault = UnusableRowError("not an object", 'write each row as an object, such as {"question": …, "answer": …}')
        return RawRow(position, {"source": value}, fault)
    record = {column_name(key): cell for key, cell in value.items()}
    if len(record) < len(value):
        return RawRow(position, value, UnusableRowError("repeated column", "two keys differ only in case; rename one"))
    return RawRow(position, record)
