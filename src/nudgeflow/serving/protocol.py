"""OpenAI's chat completions: the options that are honoured, and the shape of a reply."""

import json
import secrets
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from nudgeflow.data.layouts.messages import as_messages
from nudgeflow.data.records import UnusableRowError
from nudgeflow.problem import Message
from nudgeflow.sampling.vllm.client import MAX_TEMPERATURE, MIN_TEMPERATURE
from nudgeflow.serving.model import ANY_OBJECT, BROKEN, Choice, OptionError, Prompt, Question

MAX_CHOICES = 16
MAX_MESSAGES = 2048
ROLES = ("system", "developer", "user", "assistant", "tool")
# Options that are not implemented, with the values that ask for nothing.
NEUTRAL: dict[str, list[Any]] = {
    "presence_penalty": [0],
    "frequency_penalty": [0],
    "repetition_penalty": [1],
    "top_logprobs": [0],
    "logit_bias": [{}],
    "store": [False],
    "modalities": [["text"]],
    "service_tier": ["auto", "default"],
}
ABSTENTION = "The model is not sure enough to answer."

Limit = Annotated[int, Field(ge=1)] | None


class _Options(BaseModel, extra="forbid"):
    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


class _StreamOptions(_Options):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class _JsonSchema(_Options):
    name: str = ""
    description: str = ""
    strict: bool = True  # it always is
    body: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(_Options):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("the type json_schema, and no other, needs the key json_schema")
        return self

    @property
    def wanted(self) -> dict[str, Any] | None:
        return self.json_schema.body if self.json_schema else ANY_OBJECT if self.type == "json_object" else None


class ChatRequest(_Options, extra="allow"):
    """`question` refuses any option that is not listed here, unless its value is neutral."""

    model: str | None = None
    messages: list[dict[str, Any]] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_tokens: Limit = None
    max_completion_tokens: Limit = None
    temperature: float = Field(default=0, ge=0, le=MAX_TEMPERATURE)
    top_p: float = Field(default=1, ge=0, le=1)
    seed: int = Field(default_factory=lambda: secrets.randbits(63))
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    stop: list[Annotated[str, Field(min_length=1, max_length=1000)]] = Field(default=[], max_length=16)
    logprobs: bool = False
    response_format: _ResponseFormat = _ResponseFormat()
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    # These describe the caller, and change no answer.
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    metadata: dict[str, Any] = {}

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("messages", "tools", "response_format", "user", "safety_identifier", "metadata", mode="before")
    @classmethod
    def _is_unicode(cls, value: Any) -> Any:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # JSON can spell half of a character
        return value

    def question(self) -> Question:
        for name, value in (self.model_extra or {}).items():
            if value not in NEUTRAL.get(name, ()):
                raise OptionError(name, "this server does not support it. Leave it out.")
        temperature = self.temperature if self.temperature >= MIN_TEMPERATURE else 0.0
        if temperature and self.top_p != 1:
            raise OptionError("top_p", "this server samples from all tokens. Leave it out.")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise OptionError("max_tokens", "it differs from max_completion_tokens. Give one of the two.")
        for tool in self.tools:
            _check_tool(tool)
        return Question(
            list(map(_message, self.messages)),
            self.tools,
            max_calls=0 if self.tool_choice == "none" else None if self.parallel_tool_calls else 1,
            schema=self.response_format.wanted,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            temperature=temperature,
            seed=self.seed,
            stop=self.stop,
            spells_tokens=self.logprobs,
            user=self.user or self.safety_identifier,
            conversation=str(self.metadata.get("conversation_id") or ""),
        )


def _check_tool(tool: dict[str, Any]) -> None:
    function = tool.get("function")
    if tool.get("type") != "function" or not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise OptionError("tools", "give each the type `function`, and a `function` with a `name`.")
    if function.get("strict"):
        raise OptionError("tools", "this server does not hold arguments to their schema. Leave `strict` out.")


def _message(given: dict[str, Any]) -> Message:
    """Read as a training row's is, but plain text stays exactly as it was sent."""
    if given.get("role") not in ROLES:
        raise OptionError("messages", f"give each one of the roles {', '.join(ROLES)}.")
    if given.get("content") is None and given["role"] != "assistant":
        raise OptionError("messages", f"one with the role {given['role']} has no `content`.")
    try:
        [message] = as_messages([given]) or []
    except UnusableRowError as error:
        raise OptionError("messages", f"{error.reason}: {error.detail}.") from error
    if isinstance(given.get("content"), str):
        message["content"] = given["content"]
    return message


def whole_choice(index: int, prompt: Prompt, choice: Choice) -> dict[str, Any]:
    return {"index": index, "message": _turn(choice), **_ending(prompt, choice)}


def choice_delta(index: int, prompt: Prompt, choice: Choice, sent: str) -> dict[str, Any]:
    """What is new since the text that was `sent`."""
    delta: dict[str, Any] = _turn(choice) | {"content": choice.content and choice.content[len(sent) :]}
    if sent:  # some clients join every string of the deltas
        del delta["role"]
    if choice.calls:
        delta["tool_calls"] = [{"index": place, **call} for place, call in enumerate(delta["tool_calls"])]
    return {"index": index, "delta": delta, **(_ending(prompt, choice) if choice.finish_reason else _UNFINISHED)}


_UNFINISHED = {"finish_reason": None, "logprobs": None}


def _turn(choice: Choice) -> dict[str, Any]:
    parts = {
        "refusal": choice.abstained and ABSTENTION,
        "reasoning_content": choice.reasoning,
        "tool_calls": list(map(_call, choice.calls)),
    }
    return {"role": "assistant", "content": choice.content} | {name: part for name, part in parts.items() if part}


def _call(call: dict[str, Any]) -> dict[str, Any]:
    function = {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}  # Mistral's templates want nine


def _ending(prompt: Prompt, choice: Choice) -> dict[str, Any]:
    tokens = [
        {"token": text, "logprob": logprob, "bytes": None if BROKEN in text else [*text.encode()], "top_logprobs": []}
        for text, logprob in choice.spelt
    ]
    ending = {
        "finish_reason": choice.finish_reason,
        "logprobs": {"content": tokens} if prompt.question.spells_tokens else None,
    }
    return ending | ({"confidence": choice.confidence, "abstained": choice.abstained} if prompt.classifies else {})


def error_body(status: int, message: str, option: str | None = None, code: str | None = None) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": option, "code": code}}
