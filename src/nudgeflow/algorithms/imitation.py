"""Turns worked solutions into samples, for SFT and for DataBC."""

import math
from collections.abc import Sequence

from nudgeflow.models.chat import Chat
from nudgeflow.models.sample import Sample
from nudgeflow.models.thinking import awaited_tag
from nudgeflow.problem import Problem


def demonstrations(problems: Sequence[Problem], chat: Chat) -> list[Sample]:
    """Each solution after its prompt. Those that outgrow the model's context are left out, never cut."""
    prompts = chat.prompts([problem.messages for problem in problems])
    samples = [
        Sample.of(prompt, chat.response(_past_thinking(problem.solution or "", chat, prompt)))
        for problem, prompt in zip(problems, prompts, strict=True)
    ]
    return [sample for sample in samples if len(sample.tokens) <= (chat.context_length or math.inf)]


def _past_thinking(solution: str, chat: Chat, prompt: Sequence[int]) -> str:
    """A plain solution must close the thinking that the template opens, or it would teach answers that earn nothing."""
    closing = awaited_tag(chat, prompt)
    return f"{closing}\n\n{solution}" if closing and closing not in solution else solution
