"""The model being trained: float32 weights, with adapters, recomputation and sharding as the settings ask."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nudgeflow.config.model import LoraSettings, ModelSettings
from nudgeflow.models.chat import Chat
from nudgeflow.models.hardware import Hardware
from nudgeflow.models.loading import load_model
from nudgeflow.models.network import Network
from nudgeflow.models.optimiser import unsharded
from nudgeflow.models.scorer import Scorer
from nudgeflow.models.world import World
from nudgeflow.system.errors import InputError
from nudgeflow.training.adapter import adapter_weights, save_adapter
from nudgeflow.training.export import save_model
from nudgeflow.training.job import Job


class Policy(Scorer):
    """The scorer whose weights are trained. Engines and exports get them from here, as a plain model's."""

    def __init__(self, start: ModelSettings, job: Job, hardware: Hardware, world: World) -> None:
        super().__init__(Network(load_model(start, torch.float32).to(hardware.device)), hardware)
        self.start, self.chat, self.world = start, Chat(start), world
        model = self.network.model
        self.adapted = _add_adapters(model, job.model.lora, job.seed) if job.model.lora else {}
        blocks = [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]
        if job.compute.activation_checkpointing:
            for block in blocks:  # transformers' own switch works only in training mode, which turns dropout on
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if world.sharded:
            self._shard(blocks)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The weights of the plain model, adapters merged."""
        if self.world.sharded:
            self.reshard()  # type: ignore[operator]
        for name, tensor in self.network.model.state_dict().items():
            layer, adapted, leaf = name.partition(".base_layer.")
            if adapted and leaf == "weight":
                yield f"{layer}.{leaf}", unsharded(tensor) + _delta(self.adapted[layer])
            elif adapted or ".lora_" not in name:
                yield name.replace(".base_layer.", "."), unsharded(tensor)

    def save(self, folder: Path, for_sampling: bool = False) -> None:
        dtype = self.hardware.dtype if for_sampling else torch.float32
        weights = {}
        for name, tensor in self.weights():
            if self.world.is_main:
                weights[name] = tensor.to("cpu", dtype if tensor.is_floating_point() else tensor.dtype)
        adapter = {} if for_sampling else adapter_weights(self.adapted)
        if self.world.is_main:
            save_model(self.network.model, weights, self.chat, folder)
            if adapter:
                save_adapter(adapter, self.start, any(each.fan_in_fan_out for each in self.adapted.values()), folder)
        self.world.barrier()

    def _shard(self, blocks: list[nn.Module]) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = init_device_mesh(self.hardware.device.type, (self.world.size,))
        precision = MixedPrecisionPolicy(self.hardware.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in [*reversed(blocks), self]:
            fully_shard(module, mesh=mesh, mp_policy=precision)


def _add_adapters(model: Any, lora: LoraSettings, seed: int) -> dict[str, Any]:
    from peft import LoraConfig, inject_adapter_in_model
    from peft.tuners.lora import Linear, LoraLayer
    from transformers.pytorch_utils import Conv1D

    head = model.get_output_embeddings()
    linear = [
        name for name, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D) and layer is not head
    ]
    kinds = sorted({name.rpartition(".")[2] for name in linear})
    if lora.modules != "all-linear":
        if not lora.modules or set(lora.modules) - set(kinds):
            raise InputError(f"model.lora.modules is {lora.modules}; choose from this model's {', '.join(kinds)}.")
        linear = [name for name in linear if name.rpartition(".")[2] in lora.modules]
    transposed = isinstance(model.get_submodule(linear[0]), Conv1D)
    config = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=linear, fan_in_fan_out=transposed)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        inject_adapter_in_model(config, model.requires_grad_(False))
    adapted = {name: layer for name, layer in model.eval().named_modules() if isinstance(layer, LoraLayer)}
    if not all(isinstance(layer, Linear) for layer in adapted.values()):
        raise InputError("Some of these adapters could not be merged. List only plain layers in model.lora.modules.")
    return adapted


def _delta(layer: Any) -> Tensor:
    down, up = (unsharded(matrices["default"].weight.detach()) for matrices in (layer.lora_A, layer.lora_B))
    delta = layer.scaling["default"] * up @ down
    return delta.T if layer.fan_in_fan_out else delta
