"""Loads the weights and the tokenizer that a `ModelSettings` names, or just its shape and size."""

from pathlib import Path
from typing import Any, Literal

import torch
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
)

from nudgeflow.config.actions import CODEC_FILE, ActionCodec, ActionModel
from nudgeflow.config.model import ModelSettings
from nudgeflow.config.settings import Settings
from nudgeflow.errors import InputError
from nudgeflow.models.merging import merge_adapter
from nudgeflow.models.source import BUILTIN, VISION, adapter_base, model_file
from nudgeflow.models.tiny import tiny_model, tiny_tokenizer
from nudgeflow.system.files import read_json

LARGE = 10**9  # from this many parameters on, `export.dtype: auto` is bfloat16


def model_at(model: ModelSettings, place: Path | str | None) -> ModelSettings:
    """The model at another place, which brings its own chat template. With no place, the model itself.

    An action policy keeps its codec, which that place's must then equal. Any other model takes the codec stored there.
    """
    if place is None:
        return model
    other = ModelSettings(name=str(place), trust_remote_code=model.trust_remote_code)
    codec = model.codec if isinstance(model, ActionModel) else stored_codec(other) if Path(place).is_dir() else None
    return as_action_policy(other, codec) if codec else other


def task_model(settings: Settings, prepared: Path) -> ModelSettings:
    """The base model as a run trains it. An action policy also has the codec that `prepare` worked out."""
    if not settings.gym:
        return settings.model
    return as_action_policy(settings.model, ActionCodec(**read_json(prepared / CODEC_FILE)["codec"]))


def as_action_policy(model: ModelSettings, codec: ActionCodec) -> ActionModel:
    return ActionModel(**{name: getattr(model, name) for name in ModelSettings.model_fields}, codec=codec)


def stored_codec(model: ModelSettings) -> ActionCodec | None:
    path = None if model.name in BUILTIN else model_file(model.name, model.revision, CODEC_FILE)
    return ActionCodec(**read_json(path)["codec"]) if path else None


def load_processor(model: ModelSettings) -> Any:
    if model.name == VISION:
        from nudgeflow.models.tiny_vision import vision_processor

        return vision_processor()
    if model.name in BUILTIN or not is_multimodal(load_config(base := under_adapters(model))):
        raise InputError(f"An action policy must see images, and {model.name} cannot. Set model.name to one that does.")
    try:
        return _from_pretrained(AutoProcessor, base, **model.processor_options)
    except ImportError as error:
        raise InputError(f"The processor of {model.name} needs a package: {' '.join(str(error).split())}") from error


def under_adapters(model: ModelSettings) -> ModelSettings:
    """The model that a PEFT adapter was trained on; any other model itself."""
    base = adapter_base(model.name, model.revision)
    return under_adapters(model.model_copy(update={"name": base[0], "revision": base[1]})) if base else model


def load_config(model: ModelSettings) -> Any:
    return _from_pretrained(AutoConfig, model)


def load_tokenizer(model: ModelSettings) -> Any:
    if model.name in BUILTIN:
        return tiny_tokenizer(model.name)
    if (base := under_adapters(model)) != model and not model_file(model.name, model.revision, "tokenizer_config.json"):
        return load_tokenizer(base)
    tokenizer = _from_pretrained(AutoTokenizer, model)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 3:  # transformers makes an empty one where files lack
        raise InputError(f"{model.name} has no tokenizer. Save the model's own there, with tokenizer.save_pretrained.")
    return tokenizer


def is_multimodal(config: Any) -> bool:
    """Whether a language model is wrapped with a vision tower, which is then loaded and exported too."""
    wraps = config.get_text_config() is not config and not config.is_encoder_decoder
    return wraps and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def auto_class(config: Any) -> Any:
    return AutoModelForImageTextToText if is_multimodal(config) else AutoModelForCausalLM


def stored_dtype(model: ModelSettings) -> torch.dtype:
    """The precision that holds the model's weights without rounding them."""
    is_plain = model.name not in BUILTIN and not adapter_base(model.name, model.revision)
    return torch.bfloat16 if is_plain and load_config(model).dtype == torch.bfloat16 else torch.float32


def load_model(model: ModelSettings, dtype: torch.dtype) -> Any:
    """A PEFT adapter is merged into its base."""
    if (base := under_adapters(model)) != model:
        return merge_adapter(load_model(base, dtype), model)
    if model.name not in BUILTIN:
        return _from_pretrained(auto_class(load_config(model)), model, dtype=dtype).eval()
    tiny = tiny_model(model.name).eval()
    for parameter in tiny.parameters():  # `to` would round the rotary frequencies too
        parameter.data = parameter.data.to(dtype)
    return tiny


def load_whole(model: ModelSettings, dtype: torch.dtype) -> tuple[Any, list[str]]:
    """Loads a model that is not an adapter. Also names the weights that its files lack, which are then random."""
    if model.name in BUILTIN:
        return load_model(model, dtype), []
    loaded, report = _from_pretrained(auto_class(load_config(model)), model, dtype=dtype, output_loading_info=True)
    return loaded.eval(), sorted(report["missing_keys"])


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
    """The size of one token's keys and values. The layers of some models, such as Gemma 4, differ in their heads."""
    differ, numbers = getattr(config, "is_heterogeneous", False), 0
    for index in range(config.num_hidden_layers):
        layer = config.per_layer_config[index] if differ else config
        heads = getattr(layer, "num_attention_heads", None) or 1
        width = getattr(layer, "head_dim", None) or layer.hidden_size // heads
        numbers += 2 * (getattr(layer, "num_key_value_heads", None) or heads) * width
    return int(numbers * dtype.itemsize)


def _from_pretrained(auto: Any, model: ModelSettings, **options: Any) -> Any:
    try:
        return auto.from_pretrained(
            model.name, revision=model.revision, trust_remote_code=model.trust_remote_code, **options
        )
    except (ValueError, OSError) as error:
        if isinstance(error, OSError) and not Path(model.name).is_dir():
            raise  # an interrupted download is worth a retry
        raise InputError(
            f"Cannot load {model.name} as a causal language model: {str(error).splitlines()[0]} "
            "Check its files; if it brings its own code, set model.trust_remote_code."
        ) from error
