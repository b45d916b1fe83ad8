"""From messages to an engine's request, and from its completion to an answer, as a model's task record has it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nudgeflow.config.task_record import TaskRecord
from nudgeflow.models.chat import Chat
from nudgeflow.models.templates import Tools
from nudgeflow.problem import Message
from nudgeflow.sampling.base import Completion, Request


@dataclass(frozen=True)
class Answer:
    text: str  # where it abstains, the label that it would have given
    confidence: float | None = None  # only a classifier has one
    abstained: bool = False


def request_for(
    task: TaskRecord, chat: Chat, messages: list[Message], tools: Tools | None = None, seed: int = 0
) -> Request:
    """Without `tools`, those that every training row showed. A model that may call one is held to no form."""
    tools = tools or task.tools
    [prompt] = chat.prompts([messages], [tools])
    return Request(prompt, chat.room(len(prompt), task.max_new_tokens), seed, grammar=task.grammar(messages, tools))


def answer_of(task: TaskRecord, chat: Chat, request: Request, completion: Completion, temperature: float = 0) -> Answer:
    text = chat.text(completion.tokens)
    if task.form is None or request.grammar not in task.form.grammars:
        return Answer(text)
    # At any other temperature, the engines give other probabilities than those that were calibrated.
    return held_answer(task, text, completion.logprobs if temperature in (0, 1) else None)


def held_answer(task: TaskRecord, text: str, logprobs: Sequence[float] | None) -> Answer:
    """Of a response that was held to the task's form. Its `logprobs` are among the tokens that the form allowed."""
    assert task.form
    text = text.removeprefix(task.form.opening).strip()
    if logprobs is None or not task.form.classifies:
        return Answer(text)
    confidence = task.calibration.confidence(math.exp(sum(logprobs)))
    return Answer(text, confidence, confidence < (task.abstain_below or 0))
