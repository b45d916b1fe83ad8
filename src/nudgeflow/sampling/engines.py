"""Chooses and starts an engine."""

from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.sampling.base import Engine
from nudgeflow.sampling.builtin import BuiltinEngine
from nudgeflow.sampling.vllm_engine import VllmEngine
from nudgeflow.sampling.vllm_server import vllm_is_installed


def open_engine(model: ModelSettings, compute: ComputeSettings, stop_ids: frozenset[int]) -> Engine:
    """The caller closes it."""
    if _uses_vllm(compute):
        return VllmEngine(model, compute, stop_ids)
    return BuiltinEngine(model, compute, stop_ids)


def _uses_vllm(compute: ComputeSettings) -> bool:
    settings = compute.engine
    if settings.kind != "auto":
        return settings.kind == "vllm"
    return bool(settings.url) or (pick_hardware(compute).device.type == "cuda" and vllm_is_installed(settings))
