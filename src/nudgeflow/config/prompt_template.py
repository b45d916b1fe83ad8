"""`model.prompt_template`: the user's message, with `{column}` for a cell of the row."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# Any other brace is text, so that a template can show an example of JSON. `{{name}}` is the text `{name}`.
PLACEHOLDER = re.compile(r"\{(\{\w[\w .-]*\})\}|\{(\w[\w .-]*)\}")


@dataclass(frozen=True)
class PromptTemplate:
    """`Sort this.\\n{subject}: {body}\\nTeam:` has the opening `Sort this.\\n`, and the closing `\\nTeam:`.

    The part between is filled when a row is read, and identifies the row. The model's chat template adds the other two,
    so they go wherever the model goes, and rewording them moves no row to another split.
    """

    opening: str
    body: str
    closing: str

    @classmethod
    def parse(cls, text: str) -> "PromptTemplate":
        cells = [found for found in PLACEHOLDER.finditer(text) if found[2]]
        if not cells:
            raise ValueError("it has no place for the row. Add {prompt}, or the name of a column in single braces")
        start, end = cells[0].start(), cells[-1].end()
        return cls(PLACEHOLDER.sub(r"\1", text[:start]), text[start:end], PLACEHOLDER.sub(r"\1", text[end:]))

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(found[2] for found in PLACEHOLDER.finditer(self.body) if found[2]))

    def fill(self, cells: Mapping[str, Any]) -> str:
        """The body, with a cell for each of `columns`."""
        return PLACEHOLDER.sub(lambda found: found[1] or cell_text(cells[found[2]]), self.body)


def cell_text(cell: Any) -> str:
    if cell is None or isinstance(cell, str):
        return (cell or "").replace("\r\n", "\n").strip()
    return json.dumps(cell, ensure_ascii=False, default=str)
