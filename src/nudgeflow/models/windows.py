"""Reads each layer's sliding window from the mask that the model builds for it.

The mask is what plain transformers applies. The `sliding_window` argument of an attention call is not: some models
leave it out, and some pass one that their mask ignores.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

IMPLEMENTATION = "nudgeflow_windows"
FAR = 2**20  # a position beyond any window

MaskRule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # (batch, head, query, key) -> visible


def _rule_as_mask(*, mask_function: MaskRule, **_: Any) -> MaskRule:
    return mask_function


def _note_window(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: MaskRule | None, **_: Any
) -> tuple[Tensor, None]:
    module.masked_window = None if attention_mask is None else _window(attention_mask, query.device)
    return value.new_zeros(len(query), query.shape[2], query.shape[1], value.shape[3]), None


@lru_cache(maxsize=4)  # layers share their rules
def _window(rule: MaskRule, device: torch.device) -> int | None:
    keys, zero = torch.arange(FAR + 2, device=device), torch.tensor(0, device=device)
    queries = keys[-2:, None]
    visible, distance = rule(zero, zero, queries, keys), queries - keys
    if visible.equal(distance >= 0):
        return None
    window = int(visible[0].sum())
    if not visible.equal((distance >= 0) & (distance < window)):
        raise NotImplementedError("its attention mask is neither causal nor a sliding window")
    return window


AttentionMaskInterface.register(IMPLEMENTATION, _rule_as_mask)
AttentionInterface.register(IMPLEMENTATION, _note_window)
