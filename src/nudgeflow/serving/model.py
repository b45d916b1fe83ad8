"""One registered version, loaded: from a question to an answer, through its own task record."""

import asyncio
import zlib
from bisect import bisect_left
from collections.abc import AsyncGenerator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from nudgeflow.config.actions import CODEC_FILE
from nudgeflow.config.forms import Form
from nudgeflow.config.settings import Settings
from nudgeflow.config.task_record import TaskRecord
from nudgeflow.errors import InputError
from nudgeflow.models.chat import Chat
from nudgeflow.models.loading import export_precision, model_at
from nudgeflow.models.templates import Tools
from nudgeflow.models.tool_calls import ToolCalls
from nudgeflow.problem import Message
from nudgeflow.rewards.calls import Call, find_calls
from nudgeflow.sampling.answers import answer_of, in_form, request_for
from nudgeflow.sampling.base import Completion, Request
from nudgeflow.sampling.grammars import can_hold
from nudgeflow.serving.generators import Generator, open_generator
from nudgeflow.system.files import read_json
from nudgeflow.tracking.registry import Registry

ANY_OBJECT = {"type": "object"}
BROKEN = "\ufffd"  # what a character decodes to until all of its bytes are there


class OptionError(InputError):
    """A request's option cannot be honoured."""

    def __init__(self, option: str, reason: str) -> None:
        super().__init__(f"`{option}`: {reason}")
        self.option, self.reason = option, reason


@dataclass(frozen=True)
class Question:
    """With only `messages` and `tools`, it is asked as it would be scored."""

    messages: list[Message]
    tools: Tools = field(default_factory=list)
    max_calls: int | None = None  # with 0, the model is shown no tools
    schema: dict[str, Any] | None = None
    max_tokens: int | None = None
    temperature: float = 0.0
    seed: int = 0
    stop: Sequence[str] = ()
    spells_tokens: bool = False
    # For the log.
    user: str = ""
    conversation: str = ""


@dataclass(frozen=True)
class Prompt:
    """A question as one version's engine gets it."""

    question: Question
    task: TaskRecord  # with the question's changes
    request: Request

    @property
    def tools(self) -> Tools:
        return [] if self.question.max_calls == 0 else self.question.tools or self.task.tools

    @property
    def held_to(self) -> Form | None:
        return self.task.form if self.request.grammar else None

    @property
    def classifies(self) -> bool:
        return bool(self.held_to and self.held_to.classifies)


@dataclass(frozen=True)
class Choice:
    """An answer, or its beginning while it has no `finish_reason`."""

    content: str | None  # None where it abstains, or only calls tools
    completion: Completion
    finish_reason: Literal["stop", "length", "tool_calls"] | None = None
    calls: Sequence[Call] = ()
    reasoning: str | None = None  # before its calls
    confidence: float | None = None
    abstained: bool = False
    spelt: Sequence[tuple[str, float]] = ()  # if asked for: each token's text and log-probability


class ServedModel:
    def __init__(self, number: int, task: TaskRecord, chat: Chat, generator: Generator) -> None:
        self.number, self.task, self.generator, self._chat = number, task, generator, chat
        self._longest = min(generator.longest, chat.context_length or generator.longest)
        self._reader, self._can_hold = _reader_of_calls(chat), can_hold(chat)
        # A tokenizer changes its own settings as it works, so only this thread may use it.
        self._thread = ThreadPoolExecutor(1, "tokenizer")

    async def prompt(self, question: Question) -> Prompt:
        """Raises `InputError` for what cannot be asked."""
        try:
            return await asyncio.wrap_future(self._thread.submit(self._prompt, question))
        except OptionError:
            raise
        except InputError as error:
            raise OptionError("messages", str(error).replace(self._chat.name, f"version {self.number}")) from error

    async def stream(self, prompt: Prompt, index: int = 0, stepwise: bool = False) -> AsyncGenerator[Choice, None]:
        """The answer, and before that, if `stepwise`, beginnings of it. Each `index` is another draw."""
        question = prompt.question
        request = replace(prompt.request, seed=zlib.crc32(f"{question.seed} {index}".encode()))
        # A label may yet be withheld, and text may turn out to be a call.
        stepwise = stepwise and not prompt.classifies and not prompt.tools
        completions = self.generator.stream(request, question.temperature, stepwise or bool(question.stop))
        async with aclosing(completions):
            async for completion in completions:
                choice = await asyncio.wrap_future(self._thread.submit(self._choice, prompt, completion))
                if stepwise or choice.finish_reason:
                    yield choice
                if choice.finish_reason:
                    return

    async def answer(self, question: Question) -> Choice:
        [choice] = [each async for each in self.stream(await self.prompt(question))]
        return choice

    def close(self) -> None:
        self._thread.shutdown()
        self.generator.close()

    def _prompt(self, question: Question) -> Prompt:
        task, tools = self.task, question.tools
        if question.max_calls == 0:
            task, tools = task.model_copy(update={"tools": []}), []
        if question.schema is not None:
            task = self._with_schema(task, question.schema, may_call=bool(tools or task.tools))
        if question.max_tokens:
            task = task.model_copy(update={"max_new_tokens": question.max_tokens})
        request = request_for(task, self._chat, question.messages, tools)
        if (room := self._longest - len(request.prompt)) < 1:
            reason = f"{len(request.prompt)} tokens leave no room for an answer within {self._longest}. Shorten them."
            raise OptionError("messages", reason)
        prompt = Prompt(question, task, replace(request, max_tokens=min(request.max_tokens, room)))
        if prompt.classifies and task.abstain_below and question.temperature not in (0, 1):
            raise OptionError("temperature", "this model abstains by its confidence, which it has only at 0 and 1.")
        return prompt

    def _with_schema(self, task: TaskRecord, schema: dict[str, Any], may_call: bool) -> TaskRecord:
        if may_call:
            raise OptionError("response_format", "it cannot hold while tools may be called. Set tool_choice to none.")
        if schema == ANY_OBJECT and task.form and (task.form.json_schema or {}).get("type") == "object":
            return task
        if not self._can_hold:
            raise OptionError("response_format", "this model's tokenizer cannot be held to a schema. Leave it out.")
        try:
            return in_form(task, self._chat, Form(json_schema=schema))
        except InputError as error:
            raise OptionError("response_format", str(error)) from error

    def _choice(self, prompt: Prompt, completion: Completion) -> Choice:
        stop = prompt.question.stop
        text = self._text(prompt, completion)
        is_stopped = any(each in text for each in stop)
        if is_stopped:
            completion = self._until_stop(prompt, completion)
        elif not completion.finished and len(completion.tokens) < prompt.request.max_tokens:
            certain = text.rstrip(BROKEN)
            return Choice(certain[: max(0, len(certain) - max(map(len, stop), default=1) + 1)], completion)
        choice = Choice(_before(stop, text), completion, "stop" if is_stopped or completion.finished else "length")
        if prompt.classifies:
            choice = self._with_confidence(prompt, choice, is_whole=completion.finished and not is_stopped)
        elif prompt.tools and choice.finish_reason == "stop":  # a call that was cut must not be run
            choice = self._with_calls(prompt, choice)
        if prompt.question.spells_tokens and not choice.abstained:
            start = prompt.held_to.opening_tokens if prompt.held_to else 0
            pairs = zip(map(self._chat.piece, completion.tokens[start:]), completion.logprobs[start:], strict=True)
            choice = replace(choice, spelt=[(piece, logprob) for piece, logprob in pairs if piece])
        return choice

    def _text(self, prompt: Prompt, completion: Completion) -> str:
        return answer_of(prompt.task, self._chat, completion, held=bool(prompt.held_to)).text

    def _until_stop(self, prompt: Prompt, completion: Completion) -> Completion:
        """Without the tokens that the engine wrote while the stop was being looked for."""

        def has_stop(length: int) -> bool:
            text = self._text(prompt, completion.beginning(length))
            return any(each in text for each in prompt.question.stop)

        return completion.beginning(bisect_left(range(len(completion.tokens)), True, key=has_stop))

    def _with_confidence(self, prompt: Prompt, choice: Choice, is_whole: bool) -> Choice:
        """Part of a label has none, and so is under any threshold."""
        answer = answer_of(prompt.task, self._chat, choice.completion, True, prompt.question.temperature)
        abstained = answer.abstained if is_whole else bool(prompt.task.abstain_below)
        confidence = answer.confidence if is_whole else None
        return replace(
            choice, content=None if abstained else choice.content, confidence=confidence, abstained=abstained
        )

    def _with_calls(self, prompt: Prompt, choice: Choice) -> Choice:
        turn: Message = {"role": "assistant", "content": choice.content or ""}
        with suppress(ValueError):  # a malformed call stays text
            turn = self._reader.read(prompt.request.prompt, choice.completion.tokens) if self._reader else turn
        calls, content = [each["function"] for each in turn.get("tool_calls", ())], turn["content"]
        if not calls and not prompt.task.environment:  # the graders also count bare JSON as a call
            offered = {tool["function"]["name"] for tool in prompt.tools}
            calls, content = [each for each in find_calls(content) if each["name"] in offered], ""
        if not calls:
            return choice
        return replace(
            choice,
            content=_before(prompt.question.stop, content) or None,
            finish_reason="tool_calls",
            calls=calls[: prompt.question.max_calls],
            reasoning=turn.get("reasoning_content"),
        )


def _reader_of_calls(chat: Chat) -> ToolCalls | None:
    with suppress(InputError):
        return ToolCalls(chat)
    return None


def _before(stop: Sequence[str], text: str) -> str:
    return text[: min((text.index(each) for each in stop if each in text), default=len(text))]


@contextmanager
def chat_weights(registry: Registry, number: int) -> Iterator[Path]:
    with registry.weights(number) as folder:
        if (folder / CODEC_FILE).exists():
            raise InputError(
                f"Version {number} is an action policy, which does not chat. "
                f"Load it with mlflow.pyfunc.load_model('models:/{registry.name}/{number}')."
            )
        yield folder


@contextmanager
def open_model(folder: Path, number: int, settings: Settings, copies: int = 1) -> Iterator[ServedModel]:
    """In the precision that it was scored in. It has answered once, so a version that cannot fails here."""
    task, model = TaskRecord.read(folder), model_at(settings.model, folder)
    assert task
    precision = export_precision(model, read_json(folder / "config.json")["dtype"])
    compute = settings.compute.model_copy(update={"precision": precision})
    chat = Chat(model, as_served=True)
    with closing(ServedModel(number, task, chat, open_generator(model, compute, chat.stop_ids, copies))) as served:
        asyncio.run(served.answer(Question([{"role": "user", "content": "?"}], max_tokens=1)))
        yield served
