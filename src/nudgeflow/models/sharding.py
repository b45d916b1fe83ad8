"""Loads a model so that no rank ever holds all of it: build on `meta`, shard, then fill."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.modules.module import register_module_parameter_registration_hook

from nudgeflow.config.model import ModelSettings
from nudgeflow.models.hardware import Hardware
from nudgeflow.models.layers import replace_parameters, slots_of
from nudgeflow.models.loading import load_model, stored_dtype
from nudgeflow.models.optimiser import unsharded
from nudgeflow.models.source import BUILTIN, adapter_base
from nudgeflow.models.world import World

LARGE = 2**20  # a parameter of this many numbers is loaded in its file's precision
# For an exchange of weights or gradients, which the ranks begin together. In a deadlock they spin, and so look busy.
TIMEOUT = timedelta(minutes=20)


@cache
def _mesh(device: str, job: object) -> DeviceMesh:
    """One for each job's default group, since each takes memory on a GPU."""
    return DeviceMesh.from_group(dist.new_group(timeout=TIMEOUT), device)


class Shards:
    """This rank's part of each parameter: a run of its first dimension, as FSDP2 cuts it."""

    def __init__(self, hardware: Hardware, world: World) -> None:
        self.hardware, self.world = hardware, world
        self.mesh = _mesh(hardware.device.type, dist.group.WORLD)

    def load(self, settings: ModelSettings, dtype: torch.dtype) -> Any:
        """The model, with DTensors for parameters. Large ones stay in their files' precision until `widen`."""
        as_stored = stored_dtype(settings)

        def keep_own_part(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
            if not parameter.is_meta:
                return self._part(parameter, dtype if dtype.itemsize < parameter.dtype.itemsize else parameter.dtype)
            if parameter.numel() < LARGE or parameter.dtype == as_stored or not parameter.is_floating_point():
                return parameter
            # In the files' own precision a tensor is only mapped, so the other ranks' parts are never read.
            return nn.Parameter(parameter.to(as_stored), parameter.requires_grad)

        if settings.name in BUILTIN or adapter_base(settings.name, settings.revision):  # these are made whole
            model = load_model(settings, dtype)
        else:
            with register_module_parameter_registration_hook(keep_own_part), _one_tensor_at_a_time():
                model = load_model(settings, dtype)
        replace_parameters(slots_of(model.modules()), lambda each: self._part(each, each.dtype))
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.hardware.device))
        return model

    def widen(self, model: nn.Module, dtype: torch.dtype) -> None:
        """One parameter at a time, so that the model is never there twice."""
        places = defaultdict(list)
        for slot, parameter in slots_of(model.modules()).items():
            places[id(parameter)].append(slot)
        for slots in places.values():
            own = {(module, name): module.get_parameter(name) for module, name in slots}
            replace_parameters(own, lambda each: each.detach().to(dtype) if each.is_floating_point() else each)

    def wrap(self, root: nn.Module, units: Sequence[nn.Module], **options: Any) -> None:
        """Have FSDP2 gather each unit's parameters while it runs. Those in no unit are gathered now, for good."""
        inside = {module for unit in units for module in unit.modules()}
        self.world.barrier()  # a rank may have taken long to load
        outside = slots_of(module for module in root.modules() if module not in inside)
        replace_parameters(outside, lambda each: unsharded(each.detach()) if isinstance(each, DTensor) else each)
        parts = {slot: each for slot, each in slots_of(root.modules()).items() if slot not in outside}
        replace_parameters(parts, lambda each: torch.empty(each.shape, dtype=each.dtype, device="meta"))
        precision = MixedPrecisionPolicy(self.hardware.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for unit in units:
            fully_shard(unit, mesh=self.mesh, mp_policy=precision, **options)
        filling = {module._parameters[name]: part for (module, name), part in parts.items()}
        replace_parameters(slots_of(inside), lambda each: self._part(filling[each], each.dtype))

    def _part(self, parameter: nn.Parameter, dtype: torch.dtype) -> nn.Parameter:
        if isinstance(parameter, DTensor):
            return parameter
        whole = parameter.detach()
        rows = -(-len(whole) // self.world.size)
        own = whole[rows * self.world.rank : rows * (self.world.rank + 1)]
        own = own.to(self.hardware.device, dtype if whole.is_floating_point() else whole.dtype, copy=True).contiguous()
        stride = torch.empty(whole.shape, device="meta").stride()
        part = nn.Parameter(DTensor.from_local(own, self.mesh, [Shard(0)], shape=whole.shape, stride=stride), False)
        vars(part).update(vars(parameter))  # transformers marks what it has filled
        part.requires_grad_(parameter.requires_grad)
        return part


class _MappedTensor:
    """Stands for a slice of a safetensors file. Its pages are mapped only for as long as the tensor lives."""

    def __init__(self, file: str | Path, name: str, opened: Any) -> None:
        self.file, self.name = file, name
        self.get_shape: Callable[[], list[int]] = opened.get_shape
        self.get_dtype: Callable[[], str] = opened.get_dtype

    def __getitem__(self, index: Any) -> Tensor:
        with safe_open(self.file, "pt") as stored:
            return stored.get_slice(self.name)[index]


class _MappedFile:
    def __init__(self, file: str | Path, **options: Any) -> None:
        self.file, self.opened = file, safe_open(file, **options)

    def get_slice(self, name: str) -> _MappedTensor:
        return _MappedTensor(self.file, name, self.opened.get_slice(name))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.opened, name)

    def __enter__(self) -> "_MappedFile":
        return self

    def __exit__(self, *error: Any) -> None:
        self.opened.__exit__(*error)


@contextmanager
def _one_tensor_at_a_time() -> Iterator[None]:
    """By itself, transformers reads ahead on several threads, and keeps each file mapped until the end."""
    with (
        patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        patch("transformers.modeling_utils.safe_open", _MappedFile),
    ):
        yield
