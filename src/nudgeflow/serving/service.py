"""A request from its admission to its finished answer, and what is counted on the way."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field

import anyio
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from nudgeflow.serving.model import Choice, Prompt, Question, ServedModel
from nudgeflow.serving.versions import Versions

MAX_ANSWERS = 512  # being written, or waiting to be
SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class BusyError(Exception):
    """The queue is full."""


@dataclass
class Exchange:
    """One request, and its answers as they finish."""

    model: ServedModel
    prompt: Prompt
    count: int  # of answers
    created: float
    id: str = field(default_factory=lambda: f"chatcmpl-{uuid.uuid4().hex}")
    choices: dict[int, Choice] = field(default_factory=dict)

    @property
    def usage(self) -> dict[str, int]:
        read, written = len(self.prompt.request.prompt), sum(len(e.completion.tokens) for e in self.choices.values())
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.answers = Counter("nudgeflow_answers", "Finished answers.", ["version", "ending"], registry=registry)
        self.errors = Counter("nudgeflow_errors", "Requests that got an error.", ["status"], registry=registry)
        self.tokens = Counter("nudgeflow_tokens", "Tokens read and written.", ["version", "kind"], registry=registry)
        self.seconds = Histogram(
            "nudgeflow_request_seconds", "Time to the last token.", ["version"], buckets=SECONDS, registry=registry
        )
        self.pending = Gauge("nudgeflow_pending_answers", "Answers that run or wait.", registry=registry)
        self.version = Gauge("nudgeflow_version", "The version that new requests get.", registry=registry)
        self.stale = Gauge("nudgeflow_stale", "1 while the alias cannot be followed.", registry=registry)


class Service:
    """For one event loop."""

    def __init__(self, versions: Versions) -> None:
        self.versions, self.pending, self.metrics = versions, 0, Metrics()
        self.metrics.pending.set_function(lambda: self.pending)
        self.metrics.version.set_function(lambda: versions.number)
        self.metrics.stale.set_function(lambda: bool(versions.trouble))

    @asynccontextmanager
    async def admit(self, question: Question, count: int) -> AsyncIterator[Exchange]:
        """Holds the request's places in the queue, and its version."""
        if self.pending + count > MAX_ANSWERS:
            raise BusyError(f"{self.pending} answers are waiting already. Try again shortly.")
        created = time.time()
        self.pending += count
        try:
            with self.versions.pick() as model:
                yield Exchange(model, await model.prompt(question), count, created)
        finally:
            self.pending -= count

    async def answer(self, exchange: Exchange, stepwise: bool) -> AsyncGenerator[tuple[int, Choice], None]:
        """Each answer with its index, as it grows or once it is whole."""
        streams = [exchange.model.stream(exchange.prompt, index, stepwise) for index in range(exchange.count)]
        async with aclosing(_side_by_side(streams)) as choices:
            async for index, choice in choices:
                if choice.finish_reason:
                    exchange.choices[index] = choice
                if len(exchange.choices) == exchange.count:
                    self._finish(exchange)
                yield index, choice

    def _finish(self, exchange: Exchange) -> None:
        """Every answered request passes here once, before its caller has the end of it."""
        version, usage = exchange.model.number, exchange.usage
        for choice in exchange.choices.values():
            self.metrics.answers.labels(version, "abstained" if choice.abstained else choice.finish_reason).inc()
        for kind in ("prompt", "completion"):
            self.metrics.tokens.labels(version, kind).inc(usage[f"{kind}_tokens"])
        self.metrics.seconds.labels(version).observe(time.time() - exchange.created)


async def _side_by_side(streams: Sequence[AsyncGenerator[Choice, None]]) -> AsyncGenerator[tuple[int, Choice], None]:
    awaited = {asyncio.ensure_future(anext(stream)): index for index, stream in enumerate(streams)}
    try:
        while awaited:
            for done in (await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED))[0]:
                index, choice = awaited.pop(done), done.result()
                if not choice.finish_reason:
                    awaited[asyncio.ensure_future(anext(streams[index]))] = index
                yield index, choice
    finally:
        for task in awaited:
            task.cancel()
        with anyio.CancelScope(shield=True):
            await asyncio.gather(*awaited, return_exceptions=True)
            for stream in streams:
                await stream.aclose()
