"""Chooses and starts an engine."""

from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.sampling.base import Engine
from nudgeflow.sampling.builtin import BuiltinEngine


def open_engine(model: ModelSettings, compute: ComputeSettings, stop_ids: frozenset[int]) -> Engine:
    """The caller closes it."""
    return BuiltinEngine(model, compute, stop_ids)
