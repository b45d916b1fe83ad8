"""Chooses and starts an engine, and the sampler through which episodes ask it for tokens."""

import subprocess
from collections.abc import Callable
from functools import cache

from nudgeflow.config.actions import ActionModel
from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.errors import FatalError
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.sampling.base import Completion, Engine, Request, Weights
from nudgeflow.sampling.builtin.actions import ActionEngine
from nudgeflow.sampling.builtin.engine import BuiltinEngine
from nudgeflow.sampling.vllm.client import VllmClient, check_private
from nudgeflow.sampling.vllm.engine import VllmEngine
from nudgeflow.sampling.vllm.server import interpreter, vllm_is_installed
from nudgeflow.system.batching import Batched


def open_engine(
    model: ModelSettings,
    compute: ComputeSettings,
    stop_ids: frozenset[int],
    *,
    adapter_rank: int | None = None,
    replicas: int = 1,
) -> Engine:
    """The caller closes it. The last two options are `VllmEngine`'s."""
    if isinstance(model, ActionModel):
        return ActionEngine(model, compute)
    if uses_vllm(compute):
        return VllmEngine(model, compute, stop_ids, adapter_rank, replicas)
    return BuiltinEngine(model, compute, stop_ids)


def check_engine(compute: ComputeSettings) -> str:
    """Which engine would be opened, without loading a model."""
    settings = compute.engine
    if not uses_vllm(compute):
        return "the built-in sampler"
    for url in settings.urls:
        check_private(url, settings)
        if not VllmClient.at(url, settings.timeout_seconds).is_ready():
            raise FatalError(f"vLLM at {url} does not answer. Check compute.engine.url and VLLM_API_KEY.")
    if settings.urls:
        return f"vLLM at {', '.join(settings.urls)}"
    command = [interpreter(settings), "-P", "-c", "import vllm; print(vllm.__version__)"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=settings.timeout_seconds, check=False)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise FatalError(f"vLLM does not load ({cause}). Install it again, or set compute.engine.kind to builtin.")
    return f"vLLM {done.stdout.split()[-1]}"


def uses_vllm(compute: ComputeSettings) -> bool:
    settings = compute.engine
    if settings.kind != "auto":
        return settings.kind == "vllm"
    return bool(settings.url) or (pick_hardware(compute).device.type == "cuda" and vllm_is_installed(settings))


class BatchSampler:
    """Takes each episode's request by itself, and gives those of all waiting episodes to the engine as one batch."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.version = 0  # the number of training steps behind its weights
        self._batched: Callable[[float], Batched[Request, Completion]] = cache(
            lambda temperature: Batched(lambda batch: engine.generate(batch, temperature), order=1)
        )

    async def sample(self, request: Request, temperature: float) -> Completion:
        return await self._batched(temperature)(request)

    def update(self, weights: Weights, version: int) -> None:
        self.engine.load_weights(weights)
        self.version = version

    def sleep(self) -> None:
        """The engine may give its memory back, and needs an `update` before it is next used."""
        self.engine.release_memory()


class StreamingSampler(BatchSampler):
    """vLLM does its own batching, so each request goes to it at once, and returns when it is done."""

    engine: VllmEngine

    async def sample(self, request: Request, temperature: float) -> Completion:
        return await self.engine.sample(request, temperature)

    def sleep(self) -> None:
        self.engine.release_memory(until_new_weights=True)


def sampler_for(engine: Engine) -> BatchSampler:
    return StreamingSampler(engine) if isinstance(engine, VllmEngine) else BatchSampler(engine)
