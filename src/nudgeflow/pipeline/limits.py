"""Sets the limits on the lengths of prompts and answers from the rows, so that none is cut or dropped."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from nudgeflow.data.survey import Survey
from nudgeflow.workspace.params import Params

if TYPE_CHECKING:
    from nudgeflow.models.chat import Chat

PROMPT, ANSWER, ROLLOUT = "data.max_prompt_tokens", "evaluation.max_new_tokens", "rl.max_new_tokens"
RAISED = "`data add` raises it for longer ones"  # a limit without this comment is the user's own
HEADROOM = 1.25
MIN_PROMPT_TOKENS = 1024
TEMPLATE_BYTES = 200  # what a chat template may add to a prompt
UNKNOWN_ANSWER_TOKENS = 512  # where few rows show how long an answer is


class Limit(NamedTuple):
    tokens: int
    reason: str
    longest: int  # among the rows


def choose_limits(params: Params, survey: Survey, chat: "Chat") -> None:
    limit, reason, _ = _answer_limit(survey, chat)
    if 2 * survey.with_target < survey.rows and limit < UNKNOWN_ANSWER_TOKENS:
        limit, reason = min(UNKNOWN_ANSWER_TOKENS, _context(chat) // 2), f"few rows show an answer's length. {RAISED}"
    params.set(ANSWER, limit, reason)
    if any(phase.method != "dpo" for phase in params.settings().rl.phases):
        params.set(ROLLOUT, limit, reason)
    prompts = _prompt_limit(survey, chat, limit)
    params.set(PROMPT, prompts.tokens, prompts.reason)


def raise_limits(params: Params, survey: Survey) -> Iterator[str]:
    """Makes room for longer rows, in the limits that the user has not chosen. Says what it changes."""
    settings = params.settings()
    # No text has more tokens than bytes, so short rows need no tokenizer.
    prompt, answer = max(survey.longest_prompts)[0] + TEMPLATE_BYTES, max(survey.longest_answers)[0] + 1
    limits = {
        ANSWER: (settings.evaluation.max_new_tokens, answer),
        ROLLOUT: (settings.rl.max_new_tokens, answer),
        PROMPT: (settings.data.max_prompt_tokens, prompt),
    }
    unset = set() if "max_prompt_tokens" in settings.data.model_fields_set else {PROMPT}
    doubtful = [key for key, (limit, most) in limits.items() if limit < most]
    if not (ours := [key for key in doubtful if key in unset or RAISED in params.reason(key)]):
        return
    from nudgeflow.models.chat import Chat

    chat = Chat(settings.model)
    for key in ours:
        if key == PROMPT:
            limit = _prompt_limit(survey, chat, params.settings().evaluation.max_new_tokens)
        else:
            limit = _answer_limit(survey, chat)
        if limits[key][0] < min(limit.longest, limit.tokens):
            params.set(key, limit.tokens, limit.reason)
            yield f"{key} is now {limit.tokens:,}, as the longest has {limit.longest:,} tokens."


def _answer_limit(survey: Survey, chat: "Chat") -> Limit:
    from nudgeflow.data.lengths import longest_answer

    longest = longest_answer((row for *_, row in survey.longest_answers), chat)
    return _limit("answer", longest, 16 * math.ceil(HEADROOM * longest / 16 + 0.5), _context(chat) // 2)


def _prompt_limit(survey: Survey, chat: "Chat", answer_limit: int) -> Limit:
    from nudgeflow.data.lengths import longest_prompt

    longest = longest_prompt((row for *_, row in survey.longest_prompts), chat)
    wanted = max(256 * math.ceil(HEADROOM * longest / 256), MIN_PROMPT_TOKENS)
    return _limit("prompt", longest, wanted, _context(chat) - answer_limit)


def _limit(what: str, longest: int, wanted: int, room: int) -> Limit:
    fate = RAISED if longest <= room else "The model's context has room for no more"
    return Limit(min(wanted, room), f"the longest {what} has {longest:,} tokens. {fate}", longest)


def _context(chat: "Chat") -> int:
    return chat.context_length or 2**30
