"""Replays decoding steps as CUDA graphs: launching a small model's kernels takes longer than running them."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

log = logging.getLogger(__name__)

DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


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
        with HostReads() as reads:  # the warm-up run
            self.function(*held)
        if reads.first:
            self.usable = False
            log.warning("This model cannot be sampled through CUDA graphs (%s), so sampling is slower.", reads.first)
            return
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self.pool, capture_error_mode="thread_local"):
            self.graphs[shapes] = graph, held, self.function(*held)


class HostReads(TorchDispatchMode):
    """Notes the first operation for which the host waits on the GPU, as expert routing may. No graph can hold one.

    Unlike torch's own `set_sync_debug_mode`, it sees only this thread, and not one that trains or saves meanwhile.
    """

    first: str | None = None

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        tensors = [each for each in tree_leaves((args, result)) if isinstance(each, Tensor)]
        name = function.overloadpacket.__name__
        if name in ("index", "index_put", "index_put_"):  # only a mask makes the shape depend on the values
            waits = any(each is not None and each.dtype == torch.bool for each in args[1])
        elif name in ("_to_copy", "copy_"):
            waits = len({each.device for each in tensors}) > 1
        else:  # the first makes a tensor of Python's values, and on some GPUs the second reads its offsets inside
            waits = name in ("lift_fresh", "_grouped_mm") or not DEPENDS_ON_VALUES.isdisjoint(function.tags)
        if waits and not all(each.is_cpu for each in tensors):
            self.first = self.first or name
        return result
