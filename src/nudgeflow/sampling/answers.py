"""From messages to an engine's request, and from its completion to an answer, as a model's task record has it."""

import math
from dataclasses import dataclass

from nudgeflow.config.forms import Calibration, Form
from nudgeflow.config.task_record import TaskRecord
from nudgeflow.models.chat import Chat
from nudgeflow.models.templates import Tools
from nudgeflow.problem import Message
from nudgeflow.sampling.base import Completion, Request
from nudgeflow.sampling.grammars import with_grammars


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


def answer_of(task: TaskRecord, chat: Chat, completion: Completion, held: bool, temperature: float = 0) -> Answer:
    """`held` says whether the request had a grammar."""
    if task.form is None or not held:
        return Answer(chat.text(completion.tokens))
    text = chat.text(completion.tokens[task.form.opening_tokens :]).strip()
    # At any other temperature, the engines give other probabilities than those that were calibrated.
    if not task.form.classifies or temperature not in (0, 1):
        return Answer(text)
    confidence = task.calibration.confidence(math.exp(sum(completion.logprobs)))
    return Answer(text, confidence, confidence < (task.abstain_below or 0))


def in_form(task: TaskRecord, chat: Chat, form: Form | None) -> TaskRecord:
    """The task with another form than its own, such as a caller's schema. Its calibration does not hold for that."""
    changes = {"form": form and with_grammars(form, chat), "calibration": Calibration(), "abstain_below": None}
    return task.model_copy(update=changes)
