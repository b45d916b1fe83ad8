"""Asks a model behind an OpenAI-compatible chat endpoint. Judges, the rubric grader and `evaluate` share it."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import httpx

from nudgeflow.config.rewards import EndpointSettings
from nudgeflow.errors import InputError
from nudgeflow.redaction import MASK, SHORTEST_SECRET

LONGEST_PAUSE = 60.0
# Error codes, and vLLM's and Anthropic's words, for a fault of this one text. The next may pass.
REFUSED_TEXT = (
    "content_filter",
    "content_policy",
    "invalid_prompt",
    "context_length_exceeded",
    "maximum context length",
    "prompt is too long",
)


class RefusedTextError(Exception):
    """The provider's filter or the model's context turned this text away, or the model never got past its thinking."""

    def __init__(self, message: str, tokens: int = 0, is_cut: bool = False) -> None:
        super().__init__(message)
        self.tokens, self.is_cut = tokens, is_cut  # those that were charged for, and whether more might help


class Reply(NamedTuple):
    text: str
    calls: list[Any]  # of tools
    ending: Any  # such as `stop` or `length`
    tokens: int = 0  # that were charged for, if the endpoint says
    has_thought: bool = False  # some of those were spent out of sight


class ChatEndpoint:
    def __init__(self, settings: EndpointSettings, url: str, model: str, place: str) -> None:
        """`place` is where the user finds these settings."""
        self._settings, self._url, self._model, self._place, headers = settings, url, model, place, {}
        self._key = ""
        if variable := settings.api_key_variable:
            if not (key := os.environ.get(variable, "").strip()):
                raise InputError(f"{place}.api_key_variable is {variable}, which is not set. Export it.")
            if not (key.isascii() and key.isprintable()):  # the client's own error would quote it
                raise InputError(
                    f"The key in {variable} has a line break or a character that no key has. Export it again."
                )
            headers["Authorization"], self._key = f"Bearer {key}", key
        limits = httpx.Limits(max_connections=settings.concurrency)
        base, _, query = url.partition("?")  # such as Azure's api-version, which must follow the route
        self._client = httpx.Client(
            base_url=base, params=query, headers=headers, timeout=settings.timeout_seconds, limits=limits
        )
        # Servers differ in what they take. Each difference is learnt from its first refusal.
        self._length_field, self._greedy, self._reasons = "max_tokens", True, False

    def complete(self, messages: list[dict[str, str]], max_tokens: int) -> str:
        """The reply's text. A failure that may pass is raised as an httpx.HTTPError."""
        return self.reply(messages, max_tokens).text

    def reply(self, messages: list[dict[str, Any]], max_tokens: int, tools: Sequence[Any] = ()) -> Reply:
        tokens = 0
        while True:
            extra = self._settings.reasoning_tokens if self._reasons else 0
            reply = _read(self._post(messages, max_tokens + extra, tools))
            tokens += reply.tokens
            if reply.ending == "content_filter":
                raise RefusedTextError(f"{self._url} filtered its reply", tokens)
            is_cut, is_blank = reply.ending == "length", not reply.text.strip() and not reply.calls
            still_thinking = is_cut and (is_blank or reply.text.count("<think>") > reply.text.count("</think>"))
            if extra or not self._settings.reasoning_tokens or not (still_thinking or (is_cut and reply.has_thought)):
                break
            self._reasons = True
        if still_thinking:
            cause = f"{self._model} was still thinking after {max_tokens + extra} tokens"
            raise RefusedTextError(f"{cause}; raise {self._place}.reasoning_tokens", tokens, is_cut=True)
        return reply._replace(text=self._without_key(reply.text), tokens=tokens)

    def models(self) -> list[str]:
        try:
            return [str(each["id"]) for each in self._client.get("models").raise_for_status().json()["data"]]
        except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
            cause = self._without_key(str(error)).partition("\n")[0]
            raise InputError(f"{self._url} does not list its models ({cause}). Check the address and key.") from error

    def close(self) -> None:
        self._client.close()

    def _post(self, messages: list[dict[str, Any]], length: int, tools: Sequence[Any]) -> httpx.Response:
        deadline, pause = time.monotonic() + self._settings.rate_limit_seconds, 0.5
        while True:
            body = {"model": self._model, "messages": messages, self._length_field: length}
            body |= {"temperature": 0} if self._greedy else {}
            body |= {"tools": tools} if tools else {}
            response = self._client.post("chat/completions", json=body)
            words, status = response.text.lower(), response.status_code
            if status == 400 and "max_tokens" in body and "unsupported" in words and "max_completion_tokens" in words:
                self._length_field = "max_completion_tokens"
            elif status == 400 and "temperature" in body and "temperature" in self._explanation(response).lower():
                self._greedy = False
            elif status == 400 and "limit was reached" in words and not self._reasons:  # while it was thinking
                self._reasons, length = True, length + self._settings.reasoning_tokens
            elif status == 429 and "insufficient_quota" not in words:
                if time.monotonic() + (wait := max(pause, asked_pause(response))) > deadline:
                    return response.raise_for_status()
                time.sleep(wait)
                pause = min(2 * pause, LONGEST_PAUSE)
            elif status in (400, 413) and (status == 413 or any(code in words for code in REFUSED_TEXT)):
                raise RefusedTextError(f"{self._url} refused it: {self._explanation(response)}")
            elif response.is_client_error and status not in (408, 409):
                raise InputError(
                    f"{self._url} refuses the request ({status} {response.reason_phrase}): "
                    f"{self._explanation(response)} Check url, model and api_key_variable in {self._place}."
                )
            else:
                return response.raise_for_status()

    def _explanation(self, response: httpx.Response) -> str:
        text = " ".join(response.text.split())
        with suppress(ValueError, LookupError, TypeError):
            text = str(response.json()["error"]["message"])
        return self._without_key(text)[:500]

    def _without_key(self, text: str) -> str:
        """Some servers quote the key that they were sent."""
        return text.replace(self._key, MASK) if len(self._key) >= SHORTEST_SECRET else text


def asked_pause(response: httpx.Response) -> float:
    """The seconds that the endpoint wants to be left alone for."""
    with suppress(ValueError):
        return float(response.headers.get("Retry-After", "0"))
    return 0.0


def _read(response: httpx.Response) -> Reply:
    try:
        choice = (body := response.json())["choices"][0]
        ending, usage = choice.get("finish_reason"), body.get("usage") or {}
        tokens, *parts = (int(usage.get(f"{name}_tokens") or 0) for name in ("total", "prompt", "completion"))
        if str(ending).startswith("content_filter"):  # Gemini adds its reason, and gives no message
            return Reply("", [], "content_filter", tokens)
        message = choice["message"]
        # OpenAI lists the tokens of thinking, and Gemini counts them only in the total.
        has_thought = 0 < sum(parts) < tokens or (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
        calls = list(message.get("tool_calls") or ())
        return Reply(str(message.get("content") or ""), calls, ending, tokens, bool(has_thought))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise httpx.RemoteProtocolError("the reply is no chat completion") from error
