"""A pretended GPU. The arithmetic is the CPU's, but each storage knows its device, and mixing two fails as in torch.

It shows nothing of streams, memory or kernels, and holds only for the thread that enters it.
"""

import sys
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nudgeflow.models import hardware, network
from nudgeflow.sampling.builtin import graphs

GPU, CPU = torch.device("cuda", 1), torch.device("cpu")  # not the first GPU, which is right by accident
TAKE_CPU_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}


def is_on_gpu(tensor):
    return hasattr(tensor.untyped_storage(), "is_on_gpu")


def tensors_in(value):
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


class Arithmetic(TorchDispatchMode):
    """A result is where its operands are."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            name, operands = function.overloadpacket.__name__, tensors_in((args, kwargs))
            uses_gpu = name != "copy_" and any(map(is_on_gpu, operands))
            checked = operands[:1] if name in TAKE_CPU_INDICES else [each for each in operands if each.ndim]
            is_backward = torch._C._current_graph_task_id() >= 0  # which makes tensors out of our sight
            if uses_gpu and not is_backward and not all(map(is_on_gpu, checked)):
                raise RuntimeError(f"{function} got tensors on cuda and on cpu")
            result = function(*args, **(kwargs or {}))
            for tensor in tensors_in(result) if uses_gpu else ():
                tensor.untyped_storage().is_on_gpu = True
            return result


class Placement(TorchFunctionMode):
    """Answers where a tensor is, and moves it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, args, kwargs = getattr(function, "__name__", ""), list(args), dict(kwargs or {})
        asked = getattr(function.__self__, "__name__", "") if name == "__get__" else name
        if asked in ("device", "is_cpu", "numpy", "__array__") and any(map(is_on_gpu, tensors_in(args[:1]))):
            if name != "__get__":
                raise TypeError("can't convert a cuda tensor to numpy")
            return GPU if asked == "device" else False
        target = self._take_target(name, args, kwargs)
        result = function(*args, **kwargs)
        if target is None or not isinstance(result, torch.Tensor) or is_on_gpu(result) == (target == GPU):
            return result
        moved = result.clone()
        vars(moved.untyped_storage()).clear()
        if target == GPU:
            moved.untyped_storage().is_on_gpu = True
        return moved

    def _take_target(self, name, args, kwargs):
        """The device that the call names, which is replaced there by the CPU."""
        if name == "to" and len(args) > 1 and isinstance(args[1], torch.Tensor):
            return GPU if is_on_gpu(args[1]) else CPU
        holder, key = (args, 1) if name == "to" and len(args) > 1 and "device" not in kwargs else (kwargs, "device")
        named = holder[key] if key == 1 else holder.get(key)
        if name == "_parse_to" or not isinstance(named, str | torch.device) or torch.device(named).type == "meta":
            return CPU if name == "cpu" else None
        assert torch.device(named) in (GPU, CPU), f"{named} is not this rank's GPU"
        holder[key] = CPU
        return torch.device(named)


@contextmanager
def simulated_cuda():
    def replay(runner, version, *inputs):
        with graphs.HostReads() as reads:
            result = runner.function(*inputs)
        assert not reads.first
        return result

    choosers = [
        each for name, each in sys.modules.items() if name.startswith("nudgeflow") and "pick_hardware" in vars(each)
    ]
    changes = [
        *((module, "pick_hardware", lambda _: hardware.Hardware(GPU, torch.float32)) for module in choosers),
        (hardware.Hardware, "memory_bytes", 2**30),
        (hardware.Hardware, "enter_thread", lambda _: None),
        (network, "FlexPlan", network.BlockedPlan),
        (graphs.GraphRunner, "__call__", replay),
        (torch.cuda, "is_current_stream_capturing", lambda: False),
    ]
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(patch.object(*change))
        with Placement(), Arithmetic():
            yield
