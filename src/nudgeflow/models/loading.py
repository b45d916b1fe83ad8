"""Loads the weights and the tokenizer that a `ModelSettings` names."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from nudgeflow.config.model import ModelSettings
from nudgeflow.models.source import BUILTIN
from nudgeflow.models.tiny import tiny_model, tiny_tokenizer
from nudgeflow.system.errors import InputError


def model_at(model: ModelSettings, place: Path | str | None) -> ModelSettings:
    """The model at another place, which brings its own chat template. With no place, the model itself."""
    return model if place is None else ModelSettings(name=str(place), trust_remote_code=model.trust_remote_code)


def load_tokenizer(model: ModelSettings) -> Any:
    return tiny_tokenizer(model.name) if model.name in BUILTIN else _from_pretrained(AutoTokenizer, model)


def load_model(model: ModelSettings, dtype: torch.dtype) -> Any:
    if model.name not in BUILTIN:
        return _from_pretrained(AutoModelForCausalLM, model, dtype=dtype).eval()
    tiny = tiny_model(model.name).eval()
    for parameter in tiny.parameters():  # `to` would round the rotary frequencies too
        parameter.data = parameter.data.to(dtype)
    return tiny


def _from_pretrained(auto_class: Any, model: ModelSettings, **options: Any) -> Any:
    try:
        return auto_class.from_pretrained(
            model.name, revision=model.revision, trust_remote_code=model.trust_remote_code, **options
        )
    except (ValueError, OSError) as error:
        if isinstance(error, OSError) and not Path(model.name).is_dir():
            raise  # an interrupted download is worth a retry
        raise InputError(
            f"Cannot load {model.name} as a causal language model: {str(error).splitlines()[0]} "
            "Check its files; if it brings its own code, set model.trust_remote_code."
        ) from error
