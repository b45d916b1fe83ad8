"""Adds LoRA adapters to a model's linear layers and fused experts, and works out what they add to its weights."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from nudgeflow.config.model import LoraSettings
from nudgeflow.models.layers import language_modules, replace_parameters, slots_of
from nudgeflow.models.optimiser import unsharded
from nudgeflow.system.errors import InputError

EXPERTS = "experts"


def targets_of(model: Any, lora: LoraSettings, vision: bool = False) -> tuple[list[str], list[str]]:
    """The names of the linear layers to adapt, and of the parameters that each stack one matrix of all experts."""
    allowed = (set(model.modules()) if vision else language_modules(model)) - {model.get_output_embeddings()}
    modules = {name: each for name, each in model.named_modules() if each in allowed}
    # A subclass with a `forward` of its own, such as a router, does more than multiply.
    linear = [name for name, each in modules.items() if type(each).forward in (nn.Linear.forward, Conv1D.forward)]
    fused = [
        f"{name}.{leaf}"
        for name, each in modules.items()
        for leaf, parameter in each.named_parameters(recurse=False)
        if parameter.ndim == 3 and "expert" in f"{name} {type(each).__name__}".lower()
    ]
    if lora.modules == "all-linear":
        return linear, fused
    kinds = sorted({name.rpartition(".")[2] for name in linear} | ({EXPERTS} if fused else set()))
    if not lora.modules or set(lora.modules) - set(kinds):
        raise InputError(f"model.lora.modules is {lora.modules}; choose from this model's {', '.join(kinds)}.")
    return [name for name in linear if name.rpartition(".")[2] in lora.modules], fused * (EXPERTS in lora.modules)


def count_parameters(model: Any, lora: LoraSettings) -> int:
    linear, fused = targets_of(model, lora)
    shapes = [(1, *model.get_submodule(name).weight.shape) for name in linear]
    shapes += [model.get_parameter(name).shape for name in fused]
    return sum(experts * lora.rank * (rows + columns) for experts, rows, columns in shapes)


def add_adapters(model: Any, lora: LoraSettings, seed: int, vision: bool = False) -> dict[str, Any]:
    """Freezes all else. Returns PEFT's layers by name. Their weights are float32, whatever the model's are."""
    from peft import LoraConfig, inject_adapter_in_model
    from peft.tuners.lora import LoraLayer

    linear, fused = targets_of(model, lora, vision)
    transposed = bool(linear) and isinstance(model.get_submodule(linear[0]), Conv1D)
    config = LoraConfig(
        r=lora.rank, lora_alpha=lora.alpha, target_modules=linear, target_parameters=fused, fan_in_fan_out=transposed
    )
    # PEFT gives an adapter the precision and the sharding of its layer, so it is shown blank float32 layers.
    own = slots_of(model.requires_grad_(False).modules())
    replace_parameters(own, lambda each: torch.zeros((), device=each.device).expand(each.shape))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        inject_adapter_in_model(config, model)
    replace_parameters(own, lambda each: each)
    adapted = {name: layer for name, layer in model.eval().named_modules() if isinstance(layer, LoraLayer)}
    if Counter(map(adapted_weight, adapted, adapted.values())) != Counter([*(f"{n}.weight" for n in linear), *fused]):
        raise InputError("PEFT adapts other layers of this model than were asked for. List some in model.lora.modules.")
    return adapted


def plain_name(name: str) -> str:
    return name.replace(".base_layer", "")


def adapted_weight(name: str, layer: Any) -> str:
    """The name, in the plain model, of the weight that an adapter adds to."""
    return f"{plain_name(name)}.{getattr(layer, 'parameter_name', 'weight')}"


def factors(layer: Any) -> tuple[Tensor, Tensor]:
    """A and B, with the scaling multiplied into B. Every rank must call it."""
    down, up = (unsharded(matrices["default"].weight.detach()) for matrices in (layer.lora_A, layer.lora_B))
    return down, layer.scaling["default"] * up


def delta(layer: Any) -> Tensor:
    down, up = factors(layer)
    if not hasattr(layer, "parameter_name"):
        return (up @ down).T if layer.fan_in_fan_out else up @ down
    experts = layer.num_experts
    stacked = torch.einsum("ore,eri->eoi", up.unflatten(1, (-1, experts)), down.unflatten(0, (experts, -1)))
    return stacked if getattr(layer, "_did_swap_in_out_features", False) else stacked.mT
