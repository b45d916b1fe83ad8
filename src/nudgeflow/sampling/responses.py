"""Answers problems as text: what evaluation needs of an engine."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.models.chat import Chat
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.models.loading import located
from nudgeflow.models.thinking import ends_in_thinking
from nudgeflow.problem import Problem
from nudgeflow.sampling.base import Request
from nudgeflow.sampling.engines import open_engine


@dataclass(frozen=True)
class Response:
    text: str
    tokens: int
    truncated: bool
    unfinished_thinking: bool = False

    @classmethod
    def of(cls, chat: Chat, prompt: Sequence[int], tokens: Sequence[int], finished: bool) -> "Response":
        thinking = ends_in_thinking(chat, prompt, tokens[:-1] if finished else tokens)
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
    model = located(model, folder)
    chat = Chat(model, as_served=True)
    prompts = chat.prompts([problem.messages for problem in problems])
    order = sorted(range(len(problems)), key=lambda index: len(prompts[index]))
    stride = max(1, (4096 if pick_hardware(compute).device.type == "cuda" else 128) // samples)
    responses: list[list[Response]] = [[] for _ in problems]
    with closing(open_engine(model, compute.without_server(), chat.stop_ids)) as engine:
        for start in range(0, len(order), stride):
            rows = [(index, sample) for index in order[start : start + stride] for sample in range(samples)]
            requests = [
                # Seeded by the problem, so that two models meet it with the same random numbers.
                Request(
                    prompts[index],
                    chat.room(len(prompts[index]), max_new_tokens),
                    zlib.crc32(f"{seed} {problems[index].id} {sample}".encode()),
                )
                for index, sample in rows
            ]
            for (index, _), done in zip(rows, engine.generate(requests, temperature), strict=True):
                responses[index].append(Response.of(chat, prompts[index], done.tokens, done.finished))
            if progress:
                progress(min(start + stride, len(order)), len(order))
    return responses
