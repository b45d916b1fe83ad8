"""Finds the parts of a transformers model, and replaces its parameters."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

Slot = tuple[nn.Module, str]  # where a parameter is registered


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
