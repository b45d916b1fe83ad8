"""Either engine behind one asynchronous interface, for requests that come and go."""

import asyncio
import threading
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Protocol

from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.sampling.base import Completion, Request
from nudgeflow.sampling.builtin.batch import Job, RunningBatch
from nudgeflow.sampling.builtin.engine import BuiltinEngine
from nudgeflow.sampling.engines import uses_vllm
from nudgeflow.sampling.offline import WHOLE_CARD
from nudgeflow.sampling.vllm.engine import VllmEngine


class Generator(Protocol):
    longest: int  # the most tokens of a prompt and its answer that it has room for

    def stream(self, request: Request, temperature: float, stepwise: bool) -> AsyncGenerator[Completion, None]:
        """The whole completion, and before that, if `stepwise`, its beginnings. Closing this ends the work."""
        ...

    def is_alive(self) -> bool: ...

    def close(self) -> None: ...


def open_generator(model: ModelSettings, compute: ComputeSettings, stop_ids: frozenset[int], copies: int) -> Generator:
    """The engine that scores models on this machine. `copies` of it must fit on a GPU at once."""
    compute = compute.without_server()  # training replaces the weights of a server at engine.url
    if not uses_vllm(compute):
        return BuiltinGenerator(BuiltinEngine(model, compute, stop_ids), compute)
    if pick_hardware(compute).device.type == "cuda":
        share = max(compute.engine.memory_share, WHOLE_CARD / copies)
        compute = compute.model_copy(update={"engine": compute.engine.model_copy(update={"memory_share": share})})
    return VllmGenerator(VllmEngine(model, compute, stop_ids))


class VllmGenerator:
    def __init__(self, engine: VllmEngine) -> None:
        self._engine = engine
        self.longest: int = engine.client.http.get("/v1/models").json()["data"][0]["max_model_len"]

    async def stream(self, request: Request, temperature: float, stepwise: bool) -> AsyncGenerator[Completion, None]:
        progress = _Progress()
        sampling = asyncio.create_task(
            self._engine.client.sample(request, temperature, self._engine.stop_ids, progress.grow if stepwise else None)
        )
        sampling.add_done_callback(lambda _: progress.changed.set())
        try:
            while await progress.changed.wait() and not sampling.done():
                yield progress.take()
            yield sampling.result()
        finally:
            sampling.cancel()  # vLLM drops a request whose connection closes

    def is_alive(self) -> bool:
        return not self._engine.client.is_dead()

    def close(self) -> None:
        self._engine.close()


@dataclass
class _Progress:
    """Only the latest state of a completion, so that nothing piles up behind a slow reader."""

    completion: Completion = field(default_factory=Completion)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    is_over: bool = False
    error: Exception | None = None

    def grow(self, completion: Completion, is_over: bool = False, error: Exception | None = None) -> None:
        self.completion, self.is_over, self.error = completion, is_over, error
        self.changed.set()

    def take(self) -> Completion:
        self.changed.clear()
        if self.error:
            raise self.error
        return self.completion


@dataclass
class _Caller:
    """A request, as the event loop hands it to the engine's thread."""

    request: Request
    temperature: float
    stepwise: bool
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    progress: _Progress = field(default_factory=_Progress)
    has_left: bool = False

    def tell(self, completion: Completion, is_over: bool, error: Exception | None) -> None:
        with suppress(RuntimeError):  # its loop has ended
            self.loop.call_soon_threadsafe(self.progress.grow, completion.beginning(), is_over, error)


class BuiltinGenerator:
    """One thread steps the running batch. Requests join and leave it between steps."""

    def __init__(self, engine: BuiltinEngine, compute: ComputeSettings) -> None:
        self.longest = engine.slot_budget
        with suppress(ValueError):  # llguidance cannot read every tokenizer
            _ = engine.matchers  # now, as `gc` may remove the files of a model that has been served for long
        self._engine, self._compute, self._batch = engine, compute, RunningBatch(engine)
        self._arrivals = SimpleQueue[_Caller | None]()  # None ends the thread
        self._callers: dict[Job, _Caller] = {}
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    async def stream(self, request: Request, temperature: float, stepwise: bool) -> AsyncGenerator[Completion, None]:
        self._arrivals.put(caller := _Caller(request, temperature, stepwise))
        try:
            is_over = False
            while not is_over:
                await caller.progress.changed.wait()
                is_over = caller.progress.is_over
                yield caller.progress.take()
        finally:
            caller.has_left = True

    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def close(self) -> None:
        self._arrivals.put(None)
        self._thread.join()
        del self._batch
        self._engine.close()

    def _run(self) -> None:
        pick_hardware(self._compute)  # each thread has its own GPU and number of cores
        while True:
            while not self._callers or not self._arrivals.empty():
                if (caller := self._arrivals.get()) is None:
                    return
                try:
                    self._callers[self._batch.add(caller.request, caller.temperature)] = caller
                except Exception as error:
                    caller.tell(Completion(), True, error)
            try:
                self._step()
            except Exception as error:  # such as a lack of memory. The cache may be half written
                for caller in self._callers.values():
                    caller.tell(Completion(), True, error)
                self._callers, self._batch = {}, RunningBatch(self._engine)

    def _step(self) -> None:
        for job in [job for job, caller in self._callers.items() if caller.has_left]:
            self._batch.cancel(job)
            del self._callers[job]
        for job in self._batch.step():
            caller = self._callers.pop(job) if job.is_over else self._callers[job]
            if job.is_over or caller.stepwise:
                caller.tell(job.completion, job.is_over, job.error)
