"""Where a judge's model runs: in an engine of ours, or behind an OpenAI-compatible endpoint."""

import math
import os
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
from nudgeflow.sampling.base import Engine, Request
from nudgeflow.system.errors import InputError

_LONGEST_PAUSE = 60.0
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
        headers = {}
        if variable := settings.api_key_variable:
            if not os.environ.get(variable, "").strip():
                raise InputError(f"The judge's api_key_variable is {variable}, which is not set. Export it.")
            headers["Authorization"] = f"Bearer {os.environ[variable].strip()}"
        self.client = httpx.Client(
            base_url=settings.url or "",
            headers=headers,
            timeout=settings.timeout_seconds,
            limits=httpx.Limits(max_connections=settings.concurrency),
        )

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
        self.client.close()

    def _post(self, question: str, max_tokens: int) -> str:
        question = break_up(question, _CONTROL_TOKENS)
        body = {"model": self.settings.model, "messages": [{"role": "user", "content": question}]}
        response = self.client.post("chat/completions", json=body | {"max_tokens": max_tokens, "temperature": 0})
        if response.is_client_error and response.status_code not in (408, 409, 429):
            raise InputError(
                f"The judge at {self.settings.url} refuses the request ({response.status_code} "
                f"{response.reason_phrase}). Check the judge's url, model and api_key_variable, and that the "
                "model's context holds a problem with its response."
            )
        response.raise_for_status()
        try:
            return str(response.json()["choices"][0]["message"]["content"] or "")
        except (ValueError, LookupError, TypeError) as error:
            raise httpx.DecodingError("the reply is no chat completion") from error


def _pause(state: tenacity.RetryCallState) -> float:
    """Exponential backoff, or longer if the endpoint asks for it."""
    error = state.outcome.exception() if state.outcome else None
    asked = error.response.headers.get("Retry-After", "") if isinstance(error, httpx.HTTPStatusError) else ""
    backoff = (tenacity.wait_exponential(multiplier=0.5) + tenacity.wait_random(0, 0.25))(state)
    return min(max(backoff, float(asked) if asked.isdecimal() else 0), _LONGEST_PAUSE)
