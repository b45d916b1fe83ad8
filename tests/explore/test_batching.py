import asyncio

import pytest

from nudgeflow.system import batching
from nudgeflow.system.batching import Batched, run_together


def doubler(batches, **options):
    return Batched(lambda items: batches.append(items) or [2 * item for item in items], **options)


def test_a_batch_waits_for_the_slowest_and_is_in_the_callers_order():
    batches = []
    double = doubler(batches, key=abs)

    async def caller(item):
        await asyncio.sleep((5 - item) / 500)
        return await double(item)

    assert run_together([caller(item) for item in (1, 2, 2, 4)]) == [2, 4, 4, 8]
    assert batches == [[1, 2, 4]]


def test_a_function_of_a_later_order_gathers_all_of_its_callers():
    batches = []
    often, last = doubler(batches), doubler(batches, order=1)

    async def caller(times):
        for _ in range(times):
            await often(times)
        await last(10 + times)

    run_together([caller(times) for times in (0, 1, 2)])
    assert batches == [[1, 2], [2], [10, 11, 12]]


@pytest.mark.parametrize("item", [0, 1], ids=["in the batch", "in a caller"])
def test_an_error_comes_back_and_stops_the_others(item):
    invert, cancelled = Batched(lambda items: [1 / each for each in items]), []

    async def failing():
        return await invert(item) / 0

    async def bystander():
        try:
            while True:
                await invert(1)
        finally:
            cancelled.append(True)

    with pytest.raises(ZeroDivisionError):
        run_together([failing(), bystander()])
    assert cancelled


def test_callers_that_wait_for_each_other_are_served_in_the_end(monkeypatch):
    monkeypatch.setattr(batching, "PATIENCE_SECONDS", 0.01)
    double, lock = doubler([]), asyncio.Lock()

    async def caller(item):
        async with lock:
            return await double(item)

    assert run_together([caller(1), caller(2)]) == [2, 4]


def test_it_runs_where_a_loop_already_does_as_in_a_notebook():
    async def cell():
        return run_together([doubler([])(21)])

    assert asyncio.run(cell()) == [42]
