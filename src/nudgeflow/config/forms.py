"""The form that a model's answers are held to, and what turns a label's probability into a confidence."""

import math
import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

from pydantic import BaseModel

from nudgeflow.problem import Message

SUREST = 1e-5  # a probability nearer than this to 0 or 1 is mostly rounding


class Form(BaseModel, frozen=True):
    """One of `choices`, the letter of one of the prompt's options, or JSON that fits `json_schema`."""

    choices: list[str] = []
    lettered: bool = False
    json_schema: dict[str, Any] | None = None
    # The rest is for one model's tokenizer and chat template.
    grammars: list[str] = []  # in llguidance's Lark: just one, or one for each number of options from 2 on
    opening_tokens: int = 0  # how many the template puts before an answer, such as empty thinking

    @property
    def classifies(self) -> bool:
        return self.json_schema is None

    def grammar(self, messages: Sequence[Message]) -> str | None:
        """None for a prompt that should have options, and has none."""
        if not self.lettered:
            return self.grammars[0]
        shown = set(re.findall(r"\b([A-Z])[.):]", messages[-1]["content"]))
        options = next((count for count, letter in enumerate(ascii_uppercase) if letter not in shown), 26)
        return self.grammars[options - 2] if options >= 2 else None


class Calibration(BaseModel, frozen=True):
    """Platt scaling: a line from the log-odds that the model gives its label to those of its being right."""

    slope: float = 1.0
    intercept: float = 0.0

    def confidence(self, probability: float) -> float:
        return 1 / (1 + math.exp(-self.slope * log_odds(probability) - self.intercept))


def log_odds(probability: float) -> float:
    bounded = min(max(probability, SUREST), 1 - SUREST)
    return math.log(bounded / (1 - bounded))
