"""A model behind an OpenAI-compatible endpoint, asked as the workspace asks a model from the hub."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from nudgeflow.config.model import ModelSettings
from nudgeflow.config.rewards import EndpointSettings
from nudgeflow.config.settings import Settings
from nudgeflow.errors import FatalError
from nudgeflow.evaluation.outside import Answer
from nudgeflow.models.templates import arguments_as_text
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import is_outage
from nudgeflow.rewards.calls import with_calls
from nudgeflow.rewards.endpoint import ChatEndpoint, RefusedTextError

SENT_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id")


class HostedModel:
    def __init__(self, url: str, model: str, limits: EndpointSettings, settings: Settings, place: str) -> None:
        """`place` is where the user gave the URL."""
        self._url, self._settings, self._limits = url, settings, limits
        self._endpoint = ChatEndpoint(limits, url, model, place)

    def answer(self, set_name: str, problems: Sequence[Problem], notes: list[str]) -> list[Answer]:
        asked = [messages_for(problem, self._settings.model) for problem in problems]
        try:
            with ThreadPoolExecutor(self._limits.concurrency) as threads:
                return list(threads.map(self.ask, asked, (problem.tools for problem in problems)))
        except httpx.HTTPError as error:
            raise FatalError(
                f"{self._url} gave no answer to a problem of {set_name} ({error!r}), so nothing is scored. "
                "Check the address, or raise rewards.retries."
            ) from None

    def close(self) -> None:
        self._endpoint.close()

    def ask(self, messages: list[dict[str, Any]], tools: Sequence[Any] = (), resends: bool = True) -> Answer:
        """An outage that outlasts the retries is raised as an httpx.HTTPError. Unless it `resends`, so is a timeout."""
        settings = self._settings
        retrying = Retrying(
            retry=retry_if_exception(
                lambda error: is_outage(error) and (resends or type(error) is not httpx.ReadTimeout)
            ),
            stop=stop_after_attempt(1 + settings.rewards.retries),
            wait=wait_exponential(multiplier=settings.rewards.retry_delay_seconds),
            reraise=True,
        )
        try:
            reply = retrying(self._endpoint.reply, messages, settings.evaluation.max_new_tokens, tools)
        except RefusedTextError as error:
            return Answer("", error.is_cut, withheld=str(error), tokens=error.tokens)
        return Answer(with_calls(reply.text, reply.calls), truncated=reply.ending == "length", tokens=reply.tokens)


def messages_for(problem: Problem, model: ModelSettings) -> list[dict[str, Any]]:
    """With the system prompt and the template's fixed text, which a local model has in its chat template."""
    messages = [{field: value for field, value in each.items() if field in SENT_FIELDS} for each in problem.messages]
    opening, closing = (model.prompt.opening, model.prompt.closing) if model.prompt else ("", "")
    for message in messages:
        text = str(message["content"])
        if message["role"] == "user" and not (text.startswith(opening) and text.endswith(closing)):
            message["content"] = opening + text + closing
    if model.system_prompt and messages[0]["role"] not in ("system", "developer"):
        messages.insert(0, {"role": "system", "content": model.system_prompt})
    return list(map(arguments_as_text, messages))
