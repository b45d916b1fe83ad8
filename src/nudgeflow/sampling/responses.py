"""Answers problems as text, with no grading."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.models.chat import Chat
from nudgeflow.models.loading import model_at
from nudgeflow.models.targets import ends_in_thinking
from nudgeflow.problem import Problem
from nudgeflow.sampling.base import Request
from nudgeflow.sampling.offline import OfflineEngine


@dataclass(frozen=True)
class Response:
    text: str
    tokens: int
    truncated: bool
    unfinished_thinking: bool = False

    @classmethod
    def of(cls, chat: Chat, prompt: Sequence[int], tokens: Sequence[int], finished: bool) -> "Response":
        thinking = chat.thinks and ends_in_thinking(chat, prompt, tokens[:-1] if finished else tokens)
        return cls(chat.text(tokens), len(tokens), not finished, thinking)


def respond(
    model: ModelSettings,
    compute: ComputeSettings,
    folder: Path | None,
    problems: Sequence[Problem],
    *,
    max_new_tokens: int,
    samples: int = 1,
    temperature: float = 0.0,
    seed: int = 0,
    progress: Callable[[int, int], None] | None = None,
) -> list[list[Response]]:
    """`samples` responses to each problem, from the model in `folder`, or from the base model."""
    model = model_at(model, folder)
    chat = Chat(model, as_served=True)
    prompts = chat.prompts_of(problems)
    requests = [
        Request(prompt, chat.room(len(prompt), max_new_tokens), problem_seed(problem, seed, member))
        for problem, prompt in zip(problems, prompts, strict=True)
        for member in range(samples)
    ]
    report = progress and (lambda done, total: progress(done // samples, total // samples))
    completions = iter(OfflineEngine(model, compute, chat.stop_ids, report).generate(requests, temperature))
    return [
        [Response.of(chat, prompt, done.tokens, done.finished) for done in islice(completions, samples)]
        for prompt in prompts
    ]


def problem_seed(problem: Problem, seed: int, member: int) -> int:
    """So that two models meet a problem with the same random numbers."""
    return zlib.crc32(f"{seed} {problem.id} {member}".encode())
