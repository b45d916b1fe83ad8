"""Finds the steps of a response in its tokens, so that a cut never has to encode sampled text again."""

import re
from collections.abc import Sequence

from nudgeflow.models.chat import Chat

_STEP_END = {"line": re.compile(r"\S[^\n]*\n"), "paragraph": re.compile(r"\S[^\n]*\n[ \t\r]*\n|```[^\n]*\n")}
_WORD = re.compile(r" *(?:[\w\ufffd]+|.)", re.DOTALL)  # U+FFFD is the rest of a character that a cut fell in
_FINAL_ANSWER = re.compile(  # "#### Step 2" is a Markdown heading
    r"####(?!\W*(step|part|case)\b)|\\boxed|\\fbox|\banswer\W{0,3}(is\b|[:=])|^\W*A:", re.IGNORECASE | re.MULTILINE
)


def step_ends(tokens: Sequence[int], chat: Chat, unit: str, complete: bool) -> list[int]:
    """The index after each whole step. What follows the last delimiter is a step only in a complete response."""
    ends, text = [], ""
    for index, token in enumerate(tokens):
        piece = chat.piece(token)
        text += piece
        if "\n" in piece and _STEP_END[unit].search(text):
            ends.append(index + 1)
            text = ""
    if complete and (text.strip() or not ends):
        ends.append(len(tokens))
    return ends


def first_word(tokens: Sequence[int], chat: Chat) -> Sequence[int]:
    """The tokens of the first word, number or sign, with any spaces before it."""
    word = _WORD.match(chat.text(tokens))
    counts = (count for count in range(1, len(tokens)) if word and chat.text(tokens[:count]).startswith(word[0]))
    return tokens[: next(counts, len(tokens))]


def states_answer(text: str) -> bool:
    return _FINAL_ANSWER.search(text) is not None


def working_lines(solution: str) -> list[str]:
    """The lines of a worked solution that lead up to its final answer: the first one stated, or else its last line."""
    lines = [line for line in solution.splitlines() if line.strip()]
    return lines[: next((index for index, line in enumerate(lines) if states_answer(line)), -1)]


def answer_start(tokens: Sequence[int], chat: Chat) -> int:
    """The index at which the line with the final answer begins."""
    start = previous = 0
    for end in step_ends(tokens, chat, "line", complete=True):
        if states_answer(chat.text(tokens[start:end])):
            return start
        previous, start = start, end
    return previous
