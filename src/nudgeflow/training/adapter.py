"""One PEFT adapter that stands for all the LoRA training since the base model, kept beside the merged weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import pad

from nudgeflow.config.model import ModelSettings
from nudgeflow.models.optimiser import unsharded
from nudgeflow.models.source import ADAPTER_CONFIG, ADAPTER_FOLDER
from nudgeflow.system.files import read_json

WEIGHTS = "adapter_model.safetensors"
PREFIX, DOWN, UP = "base_model.model.", ".lora_A.weight", ".lora_B.weight"


def adapter_weights(layers: Mapping[str, Any]) -> dict[str, Tensor]:
    """Under PEFT's names, with the scaling multiplied in. Every rank must call it."""
    weights: dict[str, Tensor] = {}
    for name, layer in layers.items():
        down, up = (unsharded(each["default"].weight.detach()).cpu() for each in (layer.lora_A, layer.lora_B))
        weights |= {PREFIX + name + DOWN: down, PREFIX + name + UP: layer.scaling["default"] * up}
    return weights


def save_adapter(weights: Mapping[str, Tensor], start: ModelSettings, transposed: bool, model_folder: Path) -> None:
    """If `start` has an adapter too, the two are stacked: B₁A₁ + B₂A₂ is one adapter whose rank is their sum."""
    from peft import LoraConfig

    stacked, base, revision = [weights], start.name, start.revision
    if (earlier := Path(start.name, ADAPTER_FOLDER)).joinpath(WEIGHTS).is_file():
        config = read_json(earlier / ADAPTER_CONFIG)
        stacked, base, revision = (
            [load_file(earlier / WEIGHTS), weights],
            config["base_model_name_or_path"],
            config["revision"],
        )
    names = sorted({name for each in stacked for name in each})
    rank = sum(next(len(tensor) for name, tensor in each.items() if name.endswith(DOWN)) for each in stacked)
    joined = {
        name: _joined([each[name] for each in stacked if name in each], name.endswith(DOWN), rank) for name in names
    }
    layers = [name.removeprefix(PREFIX).removesuffix(DOWN) for name in names if name.endswith(DOWN)]
    settings = LoraConfig(r=rank, lora_alpha=rank, fan_in_fan_out=transposed, task_type="CAUSAL_LM")
    # Set afterwards, as PEFT would make a set of the list, and write it in a new order each time.
    settings.target_modules, settings.base_model_name_or_path, settings.revision = layers, base, revision
    settings.save_pretrained(str(model_folder / ADAPTER_FOLDER))
    save_file(joined, model_folder / ADAPTER_FOLDER / WEIGHTS, {"format": "pt"})


def _joined(matrices: list[Tensor], is_down: bool, rank: int) -> Tensor:
    """Zeros make up the rank of a layer that only some stages adapted."""
    rows = torch.cat([each if is_down else each.T for each in matrices])
    rows = pad(rows, (0, 0, 0, rank - len(rows)))
    return (rows if is_down else rows.T).contiguous()
