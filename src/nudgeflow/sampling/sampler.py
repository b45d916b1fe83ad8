"""What an episode asks for its tokens."""

from collections.abc import Callable
from functools import cache
from typing import Protocol

from nudgeflow.sampling.base import Completion, Engine, Request, Weights
from nudgeflow.sampling.vllm.engine import VllmEngine
from nudgeflow.system.batching import Batched


class Sampler(Protocol):
    """Serves one request at a time, so that each episode can advance at its own pace."""

    version: int  # the number of training steps behind its weights

    async def sample(self, request: Request, temperature: float) -> Completion: ...

    def update(self, weights: Weights, version: int) -> None: ...

    def sleep(self) -> None:
        """It may give its memory back, and needs an `update` before it is next used."""


class BatchSampler:
    """A `Sampler` on an `Engine`, which gets the requests of all waiting episodes as one batch."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.version = engine, 0
        self._batched: Callable[[float], Batched[Request, Completion]] = cache(
            lambda temperature: Batched(lambda batch: engine.generate(batch, temperature), order=1)
        )

    async def sample(self, request: Request, temperature: float) -> Completion:
        return await self._batched(temperature)(request)

    def update(self, weights: Weights, version: int) -> None:
        self.engine.load_weights(weights)
        self.version = version

    def sleep(self) -> None:
        self.engine.rest()


class StreamingSampler(BatchSampler):
    """vLLM does its own batching, so each request goes to it at once, and returns when it is done."""

    engine: VllmEngine

    async def sample(self, request: Request, temperature: float) -> Completion:
        return await self.engine.sample(request, temperature)

    def sleep(self) -> None:
        self.engine.rest(until_new_weights=True)


def sampler_for(engine: Engine) -> BatchSampler:
    return StreamingSampler(engine) if isinstance(engine, VllmEngine) else BatchSampler(engine)
