"""Finds the parts of a transformers model, replaces its parameters, and runs it in float32 for a moment."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from nudgeflow.models.optimiser import unsharded

Slot = tuple[nn.Module, str]  # where a parameter is registered

PROBE_VOCABULARY = 32  # inside `in_float32`, only token ids below this can be used


def blocks_of(model: Any) -> list[nn.Module]:
    """The outermost repeated layers: the units of sharding and recomputation."""
    kinds = {name for each in model.modules() for name in getattr(each, "_no_split_modules", None) or ()}

    def find(module: nn.Module) -> list[nn.Module]:
        # A sharded module's class is a subclass of its own.
        if {each.__name__ for each in type(module).__mro__[:2]} & kinds:
            return [module]
        return [block for child in module.children() for block in find(child)]

    return find(model)


def decoder_of(model: Any) -> Any:
    """The language model without its head. What transformers calls the decoder may include the head."""
    inner = (each for each in model.get_decoder().modules() if isinstance(each, PreTrainedModel))
    return next((each for each in inner if model.get_output_embeddings() not in each.modules()), model)


def language_modules(model: Any) -> set[nn.Module]:
    """All modules but those of a vision or audio tower."""
    if model.config.get_text_config() is model.config:
        return set(model.modules())
    return {*decoder_of(model).modules(), *model.get_output_embeddings().modules()}


def slots_of(modules: Iterable[nn.Module]) -> dict[Slot, nn.Parameter]:
    """Unlike `parameters()`, it lists a tied parameter in each of its places."""
    return {(each, name): value for each in modules for name, value in each._parameters.items() if value is not None}


def replace_parameters(slots: dict[Slot, nn.Parameter], make: Callable[[nn.Parameter], Tensor]) -> None:
    """Tied parameters stay tied."""
    made: dict[nn.Parameter, nn.Parameter] = {}
    for (module, name), old in slots.items():
        if old not in made:
            new = make(old)
            made[old] = new if isinstance(new, nn.Parameter) else nn.Parameter(new, old.requires_grad)
        module._parameters[name] = made[old]


@contextmanager
def in_float32(model: Any) -> Iterator[None]:
    """Runs a model in float32 for a probe, without ever holding all of it in that precision or on one rank.

    Each block is converted while it runs. Of the embeddings and the head, only the first rows are converted.
    """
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
        replace_parameters(own, lambda each: _whole(_probe_rows(each) if each.shape[:1] == (vocabulary,) else each))
        yield


def _probe_rows(parameter: Any) -> Tensor:
    if not hasattr(parameter, "to_local"):
        return parameter[:PROBE_VOCABULARY]
    if len(parameter) < 2 * PROBE_VOCABULARY * parameter.device_mesh.size():
        return parameter
    rows = parameter.to_local()[:PROBE_VOCABULARY]
    return type(parameter).from_local(rows, parameter.device_mesh, parameter.placements)


def _whole(tensor: Tensor) -> Tensor:
    whole = unsharded(tensor.detach())
    return whole.float() if whole.is_floating_point() else whole


def _convert(slots: dict[Slot, nn.Parameter], *_: Any) -> None:
    replace_parameters(slots, _whole)


def _restore(slots: dict[Slot, nn.Parameter], *_: Any) -> None:
    replace_parameters(slots, lambda each: each)
