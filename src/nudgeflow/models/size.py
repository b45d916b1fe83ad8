"""What a model's config says of its size. No weights are loaded."""

from typing import Any, Literal

import torch
from transformers import AutoModel

from nudgeflow.config.model import ModelSettings
from nudgeflow.models.loading import auto_class, load_config, under_adapters
from nudgeflow.models.source import BUILTIN
from nudgeflow.models.tiny import tiny_model

LARGE = 10**9  # parameters


def skeleton(model: ModelSettings) -> Any:
    """The model on the `meta` device, where its parameters have shapes and take no memory."""
    model = under_adapters(model)
    with torch.device("meta"):
        if model.name in BUILTIN:
            return tiny_model(model.name)
        config = load_config(model)
        return auto_class(config).from_config(config, trust_remote_code=model.trust_remote_code)


def classifier_size(model: ModelSettings) -> int:
    """The parameters of a reward model, which may be an encoder."""
    if model.name in BUILTIN:
        return int(skeleton(model).num_parameters())
    with torch.device("meta"):
        return int(
            AutoModel.from_config(load_config(model), trust_remote_code=model.trust_remote_code).num_parameters()
        )


def export_precision(model: ModelSettings, dtype: str) -> Literal["float32", "bfloat16"]:
    """What `export.dtype` means for this model."""
    is_halved = skeleton(model).num_parameters() >= LARGE if dtype == "auto" else dtype == "bfloat16"
    return "bfloat16" if is_halved else "float32"


def cache_bytes_per_token(config: Any, dtype: torch.dtype) -> int:
    """Of keys and values. The layers of some models, such as Gemma 4, differ in their heads."""
    differ, numbers = getattr(config, "is_heterogeneous", False), 0
    for index in range(config.num_hidden_layers):
        layer = config.per_layer_config[index] if differ else config
        heads = getattr(layer, "num_attention_heads", None) or 1
        width = getattr(layer, "head_dim", None) or layer.hidden_size // heads
        numbers += 2 * (getattr(layer, "num_key_value_heads", None) or heads) * width
    return int(numbers * dtype.itemsize)
