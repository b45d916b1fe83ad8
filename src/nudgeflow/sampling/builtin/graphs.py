"""Replays decoding steps as CUDA graphs: launching a small model's kernels takes longer than running them."""

import logging
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

log = logging.getLogger(__name__)


class GraphRunner:
    """Calls a function of tensors, through one captured graph for each combination of their shapes."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function = function
        self.usable = True
        self.version: int | None = None
        self.graphs: dict[tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}

    def __call__(self, version: int, *inputs: Tensor) -> Tensor:
        """A new `version` says that memory which the function uses has moved."""
        if version != self.version:
            self.version, self.graphs, self.pool = version, {}, torch.cuda.graph_pool_handle()
        shapes = tuple(tensor.shape for tensor in inputs)
        if self.usable and shapes not in self.graphs:
            self._capture(shapes, [tensor.clone() for tensor in inputs])
        if not self.usable:
            return self.function(*inputs)
        graph, held, output = self.graphs[shapes]
        for target, source in zip(held, inputs, strict=True):
            target.copy_(source)
        graph.replay()
        return output.clone()

    def _capture(self, shapes: tuple[torch.Size, ...], held: list[Tensor]) -> None:
        self.usable = self._runs_without_waiting(held)
        if self.usable:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=self.pool, capture_error_mode="thread_local"):
                self.graphs[shapes] = graph, held, self.function(*held)

    def _runs_without_waiting(self, inputs: list[Tensor]) -> bool:
        """The warm-up run. A model that reads results on the host, as expert routing may, cannot be captured."""
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
        try:
            self.function(*inputs)
        except RuntimeError as error:
            if "synchroniz" not in str(error):
                raise
            log.warning("This model cannot be sampled through CUDA graphs, so sampling is slower.")
            return False
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return True
