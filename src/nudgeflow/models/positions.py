"""Models that treat a position differently once the sequence, or another in its batch, is long."""

import math
from typing import Any

from torch import nn


def length_threshold(config: Any) -> float:
    """The most tokens that a sequence may have and still share a forward pass with others of another length."""
    rope = getattr(config, "rope_parameters", None) or {}
    thresholds = [math.inf]
    for parameters in [each for each in rope.values() if isinstance(each, dict)] or [rope]:  # by layer type, or one
        kind = parameters.get("rope_type", "")
        if kind == "longrope" or "long_mscale" in parameters:
            thresholds.append(parameters["original_max_position_embeddings"])
        elif "dynamic" in kind:
            thresholds.append(config.max_position_embeddings)
    if getattr(config, "attn_temperature_tuning", False):  # Llama 4 scales by an index that counts padding
        thresholds.append(config.floor_scale - 1)
    return min(thresholds)


def reset_dynamic_rope(model: nn.Module) -> None:
    """Dynamic RoPE keeps the frequencies of the longest sequence so far, which would reach the next one."""
    rotary: Any
    for rotary in (module for module in model.modules() if hasattr(module, "original_max_seq_len")):
        for name, length in list(vars(rotary).items()):
            if name.endswith("max_seq_len_cached") and length > rotary.original_max_seq_len:
                layer_type = name.removesuffix("max_seq_len_cached")
                setattr(rotary, f"{layer_type}inv_freq", getattr(rotary, f"{layer_type}original_inv_freq"))
                setattr(rotary, name, rotary.original_max_seq_len)
