"""Whether a reasoning model got past its thinking to an answer."""

import re
from collections.abc import Sequence
from typing import Any

# What opens and closes the thinking, in the chat templates in wide use.
TAGS = (
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("◁think▷", "◁/think▷"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis", "<|channel|>final"),
)
PROMPT_TAIL = 32  # tokens; enough for a tag that is spelt out in bytes


def ends_in_thinking(tokenizer: Any, prompt: Sequence[int], response: Sequence[int]) -> bool:
    """`response` is without its stop token. The tag may be the template's, at the end of the prompt."""
    # With the special tokens, since some tokenizers count the tags among those.
    tail, text = (tokenizer.decode(list(tokens)) for tokens in (prompt[-PROMPT_TAIL:], response))
    for opening, closing in TAGS:
        whole = opening + text if tail.rstrip().endswith(opening) else text
        _, closed, rest = whole.rpartition(closing)
        # Within a line, a tag is only spoken of.
        if re.search(rf"^[ \t]*{re.escape(opening)}", rest, re.MULTILINE) or (closed and not rest.strip()):
            return True
    return False
