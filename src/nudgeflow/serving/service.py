"""A request from its admission to its finished answer, and what is counted on the way."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass, field

import anyio
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from nudgeflow.config.settings import Settings
from nudgeflow.errors import InputError
from nudgeflow.feedback.log import TrafficLog
from nudgeflow.feedback.records import Answer, Assignment, Feedback, assistant_turn, now
from nudgeflow.serving.canary import Canary
from nudgeflow.serving.model import Choice, Prompt, Question, ServedModel
from nudgeflow.serving.recording import Recorder
from nudgeflow.serving.versions import Versions
from nudgeflow.tracking.registry import Registry
from nudgeflow.workspace.repository import Workspace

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
    conversation: str
    canary: Assignment | None
    id: str = field(default_factory=lambda: f"chatcmpl-{uuid.uuid4().hex}")
    choices: dict[int, Choice] = field(default_factory=dict)

    @property
    def usage(self) -> dict[str, int]:
        read, written = len(self.prompt.request.prompt), sum(len(e.completion.tokens) for e in self.choices.values())
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def as_recorded(self, index: int) -> Answer:
        choice, question = self.choices[index], self.prompt.question
        return Answer(
            id=self.id if self.count == 1 else f"{self.id}:{index}",
            time=now(),
            version=self.model.number,
            user=question.user,
            conversation=self.conversation,
            messages=question.messages,
            tools=self.prompt.tools,
            answer=None if choice.abstained else assistant_turn(choice.content, choice.calls, choice.reasoning),
            is_whole=choice.completion.finished,
            temperature=question.temperature,
            logprob=sum(choice.completion.logprobs),
            canary=self.canary,
        )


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
        self.canary = Gauge("nudgeflow_canary", "The version that is the canary, or 0.", registry=registry)
        self.feedback = Counter("nudgeflow_feedback", "Feedback that was acknowledged.", registry=registry)
        self.unrecorded = Counter("nudgeflow_unrecorded", "Requests that the log could not take.", registry=registry)
        self.stale = Gauge("nudgeflow_stale", "1 while the alias cannot be followed.", registry=registry)


class Service:
    """For one event loop."""

    def __init__(self, versions: Versions, recorder: Recorder | None = None) -> None:
        self.versions, self.recorder, self.pending, self.metrics = versions, recorder, 0, Metrics()
        self.metrics.canary.set_function(lambda: versions.challenger or 0)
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
            conversation = question.conversation
            if self.recorder and not conversation:
                conversation = await self.recorder.conversation_of(question.user, question.messages)
            with self.versions.pick(conversation) as (model, canary):
                yield Exchange(model, await model.prompt(question), count, created, conversation, canary)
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
                    await self._finish(exchange)
                yield index, choice

    async def add_feedback(self, feedback: Feedback) -> None:
        """Returns once it is on the disk."""
        if self.recorder is None:
            raise InputError("This server records nothing, so it takes no feedback. Start it with --record.")
        await self.recorder.add_feedback(feedback)
        self.metrics.feedback.inc()

    async def _finish(self, exchange: Exchange) -> None:
        """Every answered request passes here once, before its caller has the end of it."""
        version, usage = exchange.model.number, exchange.usage
        for choice in exchange.choices.values():
            self.metrics.answers.labels(version, "abstained" if choice.abstained else choice.finish_reason).inc()
        for kind in ("prompt", "completion"):
            self.metrics.tokens.labels(version, kind).inc(usage[f"{kind}_tokens"])
        self.metrics.seconds.labels(version).observe(time.time() - exchange.created)
        if self.recorder and not await self.recorder.record(list(map(exchange.as_recorded, exchange.choices))):
            self.metrics.unrecorded.inc()


@contextmanager
def open_service(
    workspace: Workspace, settings: Settings, version: str | None, record: bool, canary_share: float | None
) -> Iterator[Service]:
    name, recorder, canary = settings.tracking.model_name, None, None
    with ExitStack() as resources:
        if record:
            recorder = Recorder(TrafficLog(workspace, name), settings.feedback.keep_days)
            resources.callback(recorder.close)
        if canary_share:
            canary = Canary(canary_share, TrafficLog(workspace, name), settings.gate.min_gain)
            resources.callback(canary.close)
        versions = Versions(Registry(workspace, name), settings, version, canary)
        resources.callback(versions.close)
        yield Service(versions, recorder)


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
