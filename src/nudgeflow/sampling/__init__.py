"""Engines that generate token ids, and `respond`, which answers problems with one."""

from nudgeflow.sampling.base import Completion, Engine, Request
from nudgeflow.sampling.engines import open_engine
from nudgeflow.sampling.responses import Response, respond

__all__ = ["Completion", "Engine", "Request", "Response", "open_engine", "respond"]
