"""Runs a model in float32 for a moment, without ever holding all of it in that precision or on one rank."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nudgeflow.models.layers import Slot, blocks_of, replace_parameters, slots_of
from nudgeflow.models.optimiser import unsharded

TOKENS = 32  # the ids below this can be used


@contextmanager
def in_float32(model: Any) -> Iterator[None]:
    """Each block is converted while it runs. Of the embeddings and the head, only some rows are."""
    if all(each.dtype == torch.float32 and type(each) is nn.Parameter for each in model.parameters()):
        yield
        return
    blocks, vocabulary = blocks_of(model), model.config.get_text_config().vocab_size
    inside = {module for block in blocks for module in block.modules()}
    outside = [module for module in model.modules() if module not in inside]
    with ExitStack() as undo:
        for block in blocks:
            own = slots_of(block.modules())
            undo.enter_context(block.register_forward_pre_hook(partial(_convert, own)))
            undo.enter_context(block.register_forward_hook(partial(_restore, own), always_call=True))
        for module in outside:
            if isinstance(module, nn.Embedding):  # its padding row may be among those left out
                undo.callback(setattr, module, "padding_idx", module.padding_idx)
                module.padding_idx = None
        undo.callback(_restore, own := slots_of(outside))
        replace_parameters(own, lambda each: _whole(_some_rows(each) if each.shape[:1] == (vocabulary,) else each))
        yield


def _some_rows(parameter: Any) -> Tensor:
    if not hasattr(parameter, "to_local"):
        return parameter[:TOKENS]
    if len(parameter) < 2 * TOKENS * parameter.device_mesh.size():
        return parameter
    return type(parameter).from_local(parameter.to_local()[:TOKENS], parameter.device_mesh, parameter.placements)


def _whole(tensor: Tensor) -> Tensor:
    whole = unsharded(tensor.detach())
    return whole.float() if whole.is_floating_point() else whole


def _convert(slots: dict[Slot, nn.Parameter], *_: Any) -> None:
    replace_parameters(slots, _whole)


def _restore(slots: dict[Slot, nn.Parameter], *_: Any) -> None:
    replace_parameters(slots, lambda each: each)
