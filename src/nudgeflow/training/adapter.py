"""One PEFT adapter that stands for all the LoRA training since the base model, kept beside the merged weights."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import pad

from nudgeflow.config.model import ModelSettings
from nudgeflow.models.source import ADAPTER_CONFIG, ADAPTER_FOLDER
from nudgeflow.system.files import read_json
from nudgeflow.training.lora import factors, plain_name

log = logging.getLogger(__name__)

WEIGHTS = "adapter_model.safetensors"
PREFIX, DOWN, UP = "base_model.model.", ".lora_A.weight", ".lora_B.weight"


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
        stacked, base, revision = (
            [load_file(earlier / WEIGHTS), weights],
            config["base_model_name_or_path"],
            config["revision"],
        )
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
    """0 for a plain layer."""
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
