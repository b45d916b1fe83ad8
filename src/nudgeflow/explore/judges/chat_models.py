"""Where a judge's model runs: in an engine of ours, or behind an OpenAI-compatible endpoint."""

import math
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import httpx
import tenacity

from nudgeflow.config.parts import LlmJudgeSettings
from nudgeflow.explore.judges.language_model import Question
from nudgeflow.models.chat import Chat
from nudgeflow.models.control_tokens import break_up
from nudgeflow.models.packing import shared_length
from nudgeflow.rewards.endpoint import LONGEST_PAUSE, ChatEndpoint, RefusedTextError, asked_pause
from nudgeflow.sampling.base import Engine, Request
from nudgeflow.system.errors import InputError

MOST_UNANSWERED = 64  # more than the rollouts of one problem, which a filter may refuse together
# An endpoint tokenizes the question itself, with a tokenizer that we cannot see. These are the usual spellings.
_CONTROL_TOKENS = re.compile(r"<[|\uff5c][^\s<>]+>|<\w+\|>|<(?:/?s|[be]os|(?:start|end)_of_turn)>|\[/?INST\]")


class LocalChat:
    def __init__(self, engine: Engine, chat: Chat) -> None:
        self.engine, self.chat = engine, chat

    def ask(self, questions: Sequence[Question], max_tokens: int) -> list[str]:
        """Greedy replies; an empty one where the question does not fit the model's context."""
        prompts = self.chat.prompts([[{"role": "user", "content": question.text}] for question in questions])
        families: dict[str, list[tuple[int, ...]]] = {}
        for question, prompt in zip(questions, prompts, strict=True):
            if len(prompt) + max_tokens <= (self.chat.context_length or math.inf):
                families.setdefault(question.topic, []).append(prompt)
        # Calling the opening that they share their prompt has it computed once.
        requests: dict[tuple[int, ...], Request] = {}
        for family in families.values():
            shared = shared_length(min(family), max(family))
            requests |= {prompt: Request(prompt[:shared], max_tokens, 0, prompt[shared:]) for prompt in family}
        if not requests:
            return [""] * len(questions)
        replies = dict(zip(requests, self.engine.generate(list(requests.values()), temperature=0), strict=True))
        self.engine.rest()
        return [self.chat.text(replies[prompt].tokens) if prompt in replies else "" for prompt in prompts]

    def close(self) -> None:
        self.engine.close()


class JudgeUnavailableError(Exception):
    """The endpoint stayed away. The stage fails, and may be retried, rather than train without its judge."""


class EndpointChat:
    def __init__(self, settings: LlmJudgeSettings) -> None:
        self.settings = settings
        self._endpoint = ChatEndpoint(settings, settings.url or "", settings.model or "", "explore.judge")
        self._unanswered = 0  # in a row

    def ask(self, questions: Sequence[Question], max_tokens: int) -> list[str]:
        retrying = tenacity.Retrying(
            stop=tenacity.stop_after_attempt(self.settings.attempts),
            wait=_pause,
            retry=tenacity.retry_if_exception_type(httpx.HTTPError),
            reraise=True,
        )
        try:
            with ThreadPoolExecutor(self.settings.concurrency) as pool:
                return list(
                    pool.map(lambda question: retrying.copy()(self._post, question.text, max_tokens), questions)
                )
        except httpx.HTTPError as error:
            raise JudgeUnavailableError(
                f"The judge at {self.settings.url} failed {self.settings.attempts} times in a row: {error!r}"
            ) from error

    def close(self) -> None:
        self._endpoint.close()

    def _post(self, question: str, max_tokens: int) -> str:
        """Empty where there is no answer, which leaves the rollout as it is."""
        messages, reply, cause = [{"role": "user", "content": break_up(question, _CONTROL_TOKENS)}], "", "it was empty"
        try:
            reply = self._endpoint.complete(messages, max_tokens)
        except RefusedTextError as error:
            cause = str(error)
        self._unanswered = 0 if reply.strip() else self._unanswered + 1
        if self._unanswered >= MOST_UNANSWERED:
            raise InputError(
                f"The judge at {self.settings.url} left {MOST_UNANSWERED} questions in a row unanswered, so it would "
                f"never intervene. The last: {cause.rstrip('.')}. Mend that, or choose another model."
            )
        return reply


def _pause(state: tenacity.RetryCallState) -> float:
    """Exponential backoff, or longer if the endpoint asks for it."""
    error = state.outcome.exception() if state.outcome else None
    asked = asked_pause(error.response) if isinstance(error, httpx.HTTPStatusError) else 0
    backoff = (tenacity.wait_exponential(multiplier=0.5) + tenacity.wait_random(0, 0.25))(state)
    return min(max(backoff, asked), LONGEST_PAUSE)
