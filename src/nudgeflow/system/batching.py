"""Lets many coroutines share blocking functions that work best on whole batches, such as an engine or a grader."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from anyio.from_thread import start_blocking_portal

Item = TypeVar("Item")
Result = TypeVar("Result")

# A coroutine that stays busy for this long may be waiting for another, so the batch goes without it.
PATIENCE_SECONDS = 30


@dataclass(frozen=True, eq=False)
class Batched(Generic[Item, Result]):
    """Awaited with one item, under `run_together`. The items of all callers go to `work` in one list."""

    work: Callable[[list[Item]], Sequence[Result]]
    order: int = 0  # of those that have callers, the lowest runs first, so that a later one gathers more
    key: Callable[[Item], Hashable] | None = None  # items with equal keys are worked on once

    async def __call__(self, item: Item) -> Result:
        scheduler, position = _CALLER.get()
        result: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        scheduler.waiting.append(_Call(position, self, item, result))
        scheduler.changed.set()
        return await result

    def serve(self, items: list[Item]) -> list[Result]:
        keys = list(map(self.key, items) if self.key else range(len(items)))
        distinct = dict(zip(keys, items, strict=True))
        results = dict(zip(distinct, self.work(list(distinct.values())), strict=True))
        return [results[key] for key in keys]


def run_together(coroutines: Sequence[Coroutine[Any, Any, Result]], eager: bool = False) -> list[Result]:
    """Their results, in order. A batch starts when every coroutine waits, and holds its items in the callers' order.

    So batches do not depend on which coroutine was quicker. They run on this thread, and the event loop on another.
    If `eager`, a batch starts as soon as the one before ends, and the coroutines that are not in it carry on meanwhile.
    """
    with start_blocking_portal() as loop:
        scheduler = loop.call(_Scheduler, coroutines, eager)
        while calls := loop.call(scheduler.next_batch):
            loop.call(_answer, calls, calls[0].function.serve([call.item for call in calls]))
    return [task.result() for task in scheduler.tasks]


class _Call(NamedTuple):
    position: int
    function: Batched[Any, Any]
    item: Any
    result: asyncio.Future[Any]


class _Scheduler:
    def __init__(self, coroutines: Sequence[Coroutine[Any, Any, Any]], eager: bool) -> None:
        self.eager = eager
        self.waiting: list[_Call] = []
        self.changed = asyncio.Event()
        self.tasks = []
        for position, coroutine in enumerate(coroutines):
            _CALLER.set((self, position))  # each task copies it
            self.tasks.append(asyncio.create_task(coroutine))
            self.tasks[-1].add_done_callback(lambda _: self.changed.set())

    async def next_batch(self) -> list[_Call]:
        """Empty once all have ended."""
        while self._some_are_busy():
            self.changed.clear()
            try:
                await asyncio.wait_for(self.changed.wait(), PATIENCE_SECONDS if self.waiting else None)
            except TimeoutError:
                break
        calls = (
            self.waiting if self.eager else sorted(self.waiting, key=lambda call: (call.function.order, call.position))
        )
        self.waiting = [call for call in calls if call.function is not calls[0].function]
        return [call for call in calls if call.function is calls[0].function]

    def _some_are_busy(self) -> bool:
        ended = [task for task in self.tasks if task.done()]
        if errors := [error for task in ended if (error := task.exception())]:
            raise errors[0]
        if self.eager:
            return not self.waiting and len(ended) < len(self.tasks)
        return len(ended) + len({call.position for call in self.waiting}) < len(self.tasks)


def _answer(calls: list[_Call], results: list[Any]) -> None:
    for call, result in zip(calls, results, strict=True):
        if not call.result.cancelled():
            call.result.set_result(result)


_CALLER: ContextVar[tuple[_Scheduler, int]] = ContextVar("caller")
