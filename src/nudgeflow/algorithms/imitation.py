"""Turns worked solutions and conversations into samples, for SFT, DataBC and DPO."""

import math
from collections.abc import Iterator, Sequence

from nudgeflow.models.actions import ActionChat
from nudgeflow.models.chat import Chat
from nudgeflow.models.sample import Sample
from nudgeflow.models.targets import target
from nudgeflow.problem import Message, Problem


def demonstrations(problems: Sequence[Problem], chat: Chat) -> list[Sample]:
    return [sample for problem in problems for sample in demonstrations_of(problem, chat)]


def demonstrations_of(problem: Problem, chat: Chat) -> list[Sample]:
    """Each assistant's turn after what the model would see before it. A row that outgrows the context gives none.

    Turns share a sample where the next prompt continues the last turn. It does not where a template drops the thinking
    of earlier turns.
    """
    if isinstance(chat, ActionChat):
        return [chat.demonstration(problem)]
    samples: list[Sample] = []
    for history, turn in _trained_turns(problem):
        sample = reply_sample(chat, history, turn, problem)
        if samples and sample.tokens[: len(samples[-1].tokens)] == samples[-1].tokens:
            sample = Sample(sample.tokens, [*samples.pop().trained, *sample.trained])
        samples.append(sample)
    return samples if all(fits(sample, chat) for sample in samples) else []


def reply_sample(chat: Chat, history: list[Message], turn: Message, problem: Problem) -> Sample:
    [prompt] = chat.prompts([history], [problem.tools])
    return Sample.of(prompt, target(chat, history, prompt, turn, problem.tools))


def fits(sample: Sample, chat: Chat) -> bool:
    return len(sample.tokens) <= (chat.context_length or math.inf)


def _trained_turns(problem: Problem) -> Iterator[tuple[list[Message], Message]]:
    messages = problem.messages
    # The earlier turns of a preference pair are not trained on, nor is a greeting before the user's first message.
    for index, message in enumerate([] if problem.rejected else messages):
        is_asked = any(earlier["role"] == "user" for earlier in messages[:index])
        if message["role"] == "assistant" and message.get("weight", 1) and is_asked:
            yield messages[:index], message
    if problem.reply or problem.solution:
        yield messages, problem.taught_turn
