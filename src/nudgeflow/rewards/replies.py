"""Finds the answer in a response that dresses it up: after thinking, in a code fence, in bold, after `Answer:`."""

import re

FENCE = re.compile(r"```[ \t]*(?:([\w+-]*)[ \t]*\n)?(.*?)```", re.DOTALL)
WRAPPED = re.compile(
    r"\*\*(.+)\*\*|`(.+)`|\"(.+)\"|'(.+)'|\u201c(.+)\u201d|\$(.+)\$|<answer>(.+)</answer>"
    r"|\\(?:boxed|text|textbf|mathrm|mathbf)\{(.+)\}",
    re.DOTALL,
)
MAX_WRAPPERS = 6
ANNOUNCEMENT = re.compile(
    r"(?:\b(?:answer|label|category|class|intent|sentiment|classification|option|choice|prediction)\b[*\"' ]{0,4}"
    r"(?:[:=]|\b(?:is|would be|should be)\b[* ]{0,3}:?)|####|答案[是为:\uff1a]+)[*\s]*(?P<said>[^\n]*)"
    r"|\\boxed\{(?P<boxed>(?:[^{}]|\{[^{}]*\})*)\}|<answer>(?P<tagged>[^<]*)</answer>",
    re.IGNORECASE,
)


def after_thinking(response: str) -> str:
    return response.rpartition("</think>")[2].partition("<think>")[0].strip()


def last_fenced(reply: str, language: str = "") -> str | None:
    """The last code block in this language, or else the last of any."""
    blocks = FENCE.findall(reply)
    found = [code for marked, code in blocks if marked.lower() == language] or [code for _, code in blocks]
    return found[-1].strip() if found else None


def unwrappings(text: str) -> list[str]:
    """The text, and what is left as each pair of quotes, stars or the like and a full stop come off."""
    layers = [text.strip()]
    for _ in range(MAX_WRAPPERS):
        text = layers[-1]
        if fenced := FENCE.fullmatch(text):
            layers.append(fenced[2].strip())
        elif wrapped := WRAPPED.fullmatch(text):
            layers.append(wrapped[wrapped.lastindex or 0].strip())
        elif text.endswith((".", "。")):
            layers.append(text[:-1].strip())
    return layers


def announced(reply: str) -> str | None:
    """What the last `Answer:`, box or the like gives."""
    found = [each[each.lastgroup or 0] for each in ANNOUNCEMENT.finditer(reply)]
    return next((said for said in reversed(found) if said.strip()), None)
