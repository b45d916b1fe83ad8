"""The `task:` block: how a row becomes a prompt, in training and in serving alike."""

import json
import re
from collections.abc import Mapping
from typing import Any

from nudgeflow.config.base import Section

# Any other brace is text, so that a template can show an example of JSON.
PLACEHOLDER = re.compile(r"\{(\w[\w .-]*)\}")


class TaskSettings(Section):
    prompt_template: str | None = None
    """The user's message, with `{column}` for a cell of the row. The model keeps it, and applies it when served."""
    system_prompt: str | None = None
    """The system message of each conversation that has none. The model keeps it too."""

    @property
    def placeholders(self) -> list[str]:
        return list(dict.fromkeys(PLACEHOLDER.findall(self.prompt_template or "")))

    def fill(self, cells: Mapping[str, Any]) -> str:
        """The template with a cell for each of `placeholders`. One that is not text is written as JSON."""
        return PLACEHOLDER.sub(lambda found: as_text(cells[found[1]]), self.prompt_template or "")


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
