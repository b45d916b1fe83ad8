"""Adds LoRA adapters to linear layers and fused experts, and saves them.

A stage merges its adapters into the model that it writes. Beside those weights it keeps one PEFT adapter that stands
for all the LoRA training since the base model.
"""

import logging
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.pytorch_utils import Conv1D

from nudgeflow.config.model import LoraSettings, ModelSettings
from nudgeflow.errors import InputError
from nudgeflow.models.layers import language_modules, replace_parameters, slots_of
from nudgeflow.models.optimiser import unsharded
from nudgeflow.models.source import ADAPTER_CONFIG, ADAPTER_FOLDER
from nudgeflow.system.files import read_json

log = logging.getLogger(__name__)

EXPERTS = "experts"  # in `model.lora.modules`, the name for the fused experts of a mixture
WEIGHTS = "adapter_model.safetensors"
PREFIX, DOWN, UP = "base_model.model.", ".lora_A.weight", ".lora_B.weight"  # in PEFT's names for weights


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
    """Freezes all other weights. Returns PEFT's layers by name. Their weights are float32, whatever the model's are."""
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


def adapter_weights(layers: Mapping[str, Any]) -> dict[str, Tensor]:
    """Under PEFT's names, with the scaling multiplied in. Every rank must call it."""
    return {
        PREFIX + name + end: matrix.cpu()
        for name, layer in layers.items()
        for end, matrix in zip((DOWN, UP), factors(layer), strict=True)
    }


def save_adapter(
    weights: Mapping[str, Tensor],
    start: ModelSettings,
    transposed: bool,
    model_folder: Path,
    experts: Mapping[str, int] = {},
) -> None:
    """If `start` has an adapter too, the two are stacked: B₁A₁ + B₂A₂ is one adapter whose rank is their sum.

    `experts` names the adapted parameters that stack several experts, with their number.
    """
    stacked, base, revision = [weights], start.name, start.revision
    if (earlier := Path(start.name, ADAPTER_FOLDER)).joinpath(WEIGHTS).is_file():
        config = read_json(earlier / ADAPTER_CONFIG)
        if set(config.get("target_parameters") or ()) != set(experts):
            log.warning("Only some stages adapted the experts, so there is no joined adapter. The model is whole.")
            return
        stacked = [load_file(earlier / WEIGHTS), weights]
        base, revision = config["base_model_name_or_path"], config["revision"]
    rank = sum(_rank(each, experts) for each in stacked)
    joined = {
        name: _joined([each[name] for each in stacked if name in each], name, rank, _experts_in(name, experts))
        for name in sorted({name for each in stacked for name in each})
    }
    write_adapter(joined, base, revision, transposed, model_folder / ADAPTER_FOLDER, experts)


def write_adapter(
    weights: Mapping[str, Tensor],
    base: str,
    revision: str | None,
    transposed: bool,
    folder: Path,
    experts: Mapping[str, int] = {},
) -> None:
    from peft import LoraConfig

    rank = _rank(weights, experts)
    layers = [_layer(name) for name in sorted(weights) if name.endswith(DOWN) and not _experts_in(name, experts)]
    settings = LoraConfig(r=rank, lora_alpha=rank, fan_in_fan_out=transposed, task_type="CAUSAL_LM")
    # Set afterwards, as PEFT would make a set of the list, and write it in a new order each time.
    settings.target_modules, settings.target_parameters = layers, list(experts) or None
    settings.base_model_name_or_path, settings.revision = base, revision
    settings.save_pretrained(str(folder))
    save_file({name: each.contiguous() for name, each in weights.items()}, folder / WEIGHTS, {"format": "pt"})


def _layer(name: str) -> str:
    return plain_name(name.removeprefix(PREFIX).removesuffix(DOWN).removesuffix(UP))


def _experts_in(name: str, experts: Mapping[str, int]) -> int:
    """The number of experts that this weight stacks; 0 for a plain layer."""
    return next((count for each, count in experts.items() if each.rpartition(".")[0] == _layer(name)), 0)


def _rank(weights: Mapping[str, Tensor], experts: Mapping[str, int]) -> int:
    name = next(name for name in weights if name.endswith(DOWN))
    return len(weights[name]) // (_experts_in(name, experts) or 1)


def _joined(matrices: list[Tensor], name: str, rank: int, experts: int) -> Tensor:
    """Zeros make up the rank of a layer that only some stages adapted."""
    if name.endswith(DOWN):  # PEFT orders its rows by expert and then by rank, and the columns of B the other way
        down = torch.cat([each.unflatten(0, (experts or 1, -1)) for each in matrices], dim=1)
        return pad(down, (0, 0, 0, rank - down.shape[1])).flatten(0, 1)
    up = torch.cat(matrices, dim=1)
    return pad(up, (0, rank * (experts or 1) - up.shape[1]))
