"""Chooses and starts an engine."""

import subprocess

from nudgeflow.config.action_codec import ActionModel
from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.sampling.base import Engine
from nudgeflow.sampling.builtin.actions import ActionEngine
from nudgeflow.sampling.builtin.engine import BuiltinEngine
from nudgeflow.sampling.vllm.client import VllmClient
from nudgeflow.sampling.vllm.engine import VllmEngine
from nudgeflow.sampling.vllm.networks import check_private
from nudgeflow.sampling.vllm.server import interpreter, vllm_is_installed
from nudgeflow.system.errors import FatalError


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
