"""The model being trained: float32 weights, with adapters, recomputation and sharding as the settings ask."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nudgeflow.config.actions import ActionModel
from nudgeflow.config.model import ModelSettings
from nudgeflow.models.actions import network_for
from nudgeflow.models.chat import Chat
from nudgeflow.models.hardware import Hardware, returning_memory
from nudgeflow.models.layers import blocks_of, language_modules, slots_of
from nudgeflow.models.loading import load_model, stored_dtype
from nudgeflow.models.optimiser import unsharded
from nudgeflow.models.scorer import Scorer
from nudgeflow.models.world import World
from nudgeflow.training.export import as_stored, save_model
from nudgeflow.training.job import Job
from nudgeflow.training.lora import (
    adapted_weight,
    adapter_weights,
    add_adapters,
    delta,
    plain_name,
    save_adapter,
    write_adapter,
)

VALUE_WIDTH = 128


class Policy(Scorer):
    """The scorer whose weights are trained. Engines and exports get them from here, as a plain model's."""

    def __init__(self, start: ModelSettings, job: Job, hardware: Hardware, world: World, values: bool = False) -> None:
        """With `values`, an action policy has a value head, whose output is what `forward` gives as features."""
        lora, is_action_policy = job.model.lora, isinstance(start, ActionModel)
        # Under adapters the model is frozen, and needs no more precision than its files have.
        dtype = stored_dtype(start) if lora and hardware.dtype == torch.bfloat16 else torch.float32
        with returning_memory(hardware.device):
            if world.sharded:
                from nudgeflow.models.sharding import Shards

                shards = Shards(hardware, world)
                network = network_for(start, shards.load(start, dtype))
                shards.widen(network, dtype)
            else:
                network = network_for(start, load_model(start, dtype).to(hardware.device))
        super().__init__(network, hardware)
        model = network.model
        self.start, self.chat, self.world = start, getattr(network, "chat", None) or Chat(start), world
        if not is_action_policy:  # text gives a vision tower no gradient
            for parameter in slots_of(set(model.modules()) - language_modules(model)).values():
                parameter.requires_grad_(False)
        self.adapted = add_adapters(model, lora, job.seed, vision=is_action_policy) if lora else {}
        has_values = values and is_action_policy
        self.value_head = value_head(network.feature_size, job.seed).to(hardware.device) if has_values else None
        blocks = blocks_of(model)
        if job.compute.compile:
            _compile(blocks)
        if job.compute.activation_checkpointing:
            for block in blocks:  # transformers' own switch works only in training mode, which turns dropout on
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if world.sharded:
            shards.wrap(self, [*reversed(blocks), self])

    @property
    def adapter_rank(self) -> int | None:
        """Set if an engine that has the starting model needs only `save_adapter`'s files."""
        if not self.adapted or any(hasattr(layer, "parameter_name") for layer in self.adapted.values()):
            return None
        return int(next(iter(self.adapted.values())).r["default"])

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The weights of the plain model, adapters merged."""
        self._reshard()
        adapters = {adapted_weight(name, layer): layer for name, layer in self.adapted.items()}
        for name, tensor in self.network.model.state_dict().items():
            if ".lora_" not in name:
                name, whole = plain_name(name), unsharded(tensor)
                yield name, whole + delta(adapters[name]) if name in adapters else whole

    def stored_weights(self) -> Iterator[tuple[str, Tensor]]:
        """`weights` in the compute precision, with the names and the layout that the model's files have."""
        return as_stored(self.network.model, self._weights_in(self.hardware.dtype))

    def save(self, folder: Path, for_sampling: bool = False) -> None:
        dtype = self.hardware.dtype if for_sampling else torch.float32
        if self.world.is_main:
            save_model(self.network.model, self._weights_in(dtype), self.chat, folder)
        else:
            for _ in self.weights():  # rank 0 needs this rank's part of each
                pass
        if not for_sampling and (adapter := adapter_weights(self.adapted)) and self.world.is_main:
            save_adapter(adapter, self.start, self._transposed, folder, self._adapted_experts)
        self.world.barrier()

    def save_adapter(self, folder: Path | None) -> None:
        """This stage's adapters alone. Every rank must call it; those with a folder write there."""
        self._reshard()
        adapter = adapter_weights(self.adapted)
        if folder:
            write_adapter(adapter, self.start.name, self.start.revision, self._transposed, folder)

    def _features(self, features_SH: Tensor) -> Tensor:
        if self.value_head is None:
            return features_SH.detach()
        return self.value_head(features_SH.to(next(self.value_head.parameters()).dtype)).float()

    @property
    def _transposed(self) -> bool:
        return any(layer.fan_in_fan_out for layer in self.adapted.values())

    @property
    def _adapted_experts(self) -> dict[str, int]:
        fused = {name: layer for name, layer in self.adapted.items() if hasattr(layer, "parameter_name")}
        return {adapted_weight(name, layer): layer.num_experts for name, layer in fused.items()}

    def _weights_in(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        return ((name, each.to(dtype) if each.is_floating_point() else each) for name, each in self.weights())

    def _reshard(self) -> None:
        if self.world.sharded:
            self.world.barrier()  # a rank may have taken long to start its engine
            self.reshard()  # type: ignore[operator]


def value_head(feature_size: int, seed: int) -> nn.Sequential:
    """A small MLP, whose output starts at zero."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        hidden, output = nn.Linear(feature_size, VALUE_WIDTH), nn.Linear(VALUE_WIDTH, 1)
    nn.init.zeros_(output.weight)
    nn.init.zeros_(output.bias)
    return nn.Sequential(nn.LayerNorm(feature_size), hidden, nn.GELU(), output)


def _compile(blocks: list[nn.Module]) -> None:
    """Attention is left out, as its plan is a new Python object at each pass."""
    for block in blocks:
        for name, part in block.named_children():
            if name == "mlp" or "norm" in name:
                part.compile(dynamic=True)
