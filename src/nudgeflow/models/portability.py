"""Makes a model folder mean the same to transformers 4, on which converters and older servers run. Imports no torch.

transformers 5 renamed settings, and 4 silently takes a default for each one that it does not find. Both names are
written, with values that leave the model as it is under 5.
"""

import json
import math
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

from nudgeflow.system.files import read_json, write_text

Json = dict[str, Any]

PLAIN_TOKENIZER = "PreTrainedTokenizerFast"  # in both versions, it takes tokenizer.json as it is
# 4 lacks the first, and would rebuild the others from a SentencePiece file that 5 does not save.
REPLACED_TOKENIZERS = {"TokenizersBackend", "LlamaTokenizer", "LlamaTokenizerFast"}
BESIDE_SCALING = ("rope_theta", "partial_rotary_factor")
# By model type, 4's names for the rotary base of the full and of the sliding layers.
BASES_BY_LAYER = {
    "gemma3_text": ("rope_theta", "rope_local_base_freq"),
    "gemma3n_text": ("rope_theta", "rope_local_base_freq"),
    "modernbert-decoder": ("global_rope_theta", "local_rope_theta"),
    "olmo3": ("rope_theta",),
}
PHI = ("phi3", "phi4_multimodal")
_EXPERTS = {"num_local_experts": "num_experts"}
_NEOX = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
OLD_NAMES = {
    "gemma3_text": {"_sliding_window_pattern": "sliding_window_pattern"},
    "gpt_neox": _NEOX,
    "gpt_neox_japanese": _NEOX,
    "qwen3_moe": _EXPERTS,
    "qwen3_vl_moe_text": _EXPERTS,
}
OLD_LAYER_TYPES = {"granitemoehybrid": {"linear_attention": "mamba", "full_attention": "attention"}}


def make_portable(folder: Path) -> None:
    """Edits config.json and tokenizer_config.json, where the folder has them. A second call changes nothing."""
    _edit(folder / "config.json", _port_config)
    _edit(folder / "tokenizer_config.json", lambda settings: _port_tokenizer(settings, folder))


def _edit(path: Path, change: Callable[[Json], None]) -> None:
    if path.is_file():
        before = read_json(path)
        change(after := deepcopy(before))
        if after != before:
            write_text(path, json.dumps(after, indent=2, sort_keys=True) + "\n")


def _port_config(config: Json) -> None:
    kind = config.get("model_type", "")
    if "text_config" in config and "tie_word_embeddings" in config:  # 4 asks the inner one, and 5 the outer one
        config["text_config"]["tie_word_embeddings"] = config["tie_word_embeddings"]
    for name, value in config.items():
        if name.endswith("_config") and isinstance(value, dict) and "model_type" in value:
            _port_config(value)
        else:
            config[name] = _bare_floats(value)
    if config.get("dtype"):
        config["torch_dtype"] = config["dtype"]
    if rope := config.get("rope_parameters"):
        config |= _rotary_settings(config, rope)
    config |= {old: config[new] for new, old in OLD_NAMES.get(kind, {}).items() if new in config}
    if (names := OLD_LAYER_TYPES.get(kind)) and config.get("layer_types"):
        config["layer_types"] = [names.get(layer, layer) for layer in config["layer_types"]]


def _bare_floats(value: Any) -> Any:
    """5 wraps an infinity, as in the limits of Mamba's time step."""
    if isinstance(value, list):
        return [_bare_floats(each) for each in value]
    return float(value["__float__"]) if isinstance(value, dict) and set(value) == {"__float__"} else value


def _rotary_settings(config: Json, rope: Json) -> Json:
    if names := BASES_BY_LAYER.get(config.get("model_type", "")):
        layers = zip(names, ("full_attention", "sliding_attention"), strict=False)
        return {name: rope[layer]["rope_theta"] for name, layer in layers} | _scaling(config, rope["full_attention"])
    if "rope_theta" not in rope:  # it differs by layer, in a family that 4 does not know
        return {}
    return {name: rope[name] for name in BESIDE_SCALING if name in rope} | _scaling(config, rope)


def _scaling(config: Json, rope: Json) -> Json:
    """5 prefers `rope_scaling` to its own `rope_parameters`, so nothing that it needs may be left out."""
    _spell_out(config, rope)
    scaling = {name: value for name, value in rope.items() if name not in BESIDE_SCALING}
    kind = scaling.get("rope_type", "default")
    if kind in ("default", "axial") and scaling.keys() <= {"rope_type", "type"}:
        return {"rope_scaling": None}  # written, as some families scale by default
    if kind != "longrope":
        return {"rope_scaling": scaling}
    original = "original_max_position_embeddings"
    if config["model_type"] in PHI:  # 4 admits no keys but the type and the two lists
        scaling = {name: value for name, value in scaling.items() if name not in ("rope_type", original, "factor")}
    return {"rope_scaling": scaling, original: rope[original]}


def _spell_out(config: Json, rope: Json) -> None:
    """What 5 derives, and 4 would miss or derive otherwise."""
    if (kind := rope.get("rope_type")) not in ("yarn", "longrope"):
        return
    original, factor = rope["original_max_position_embeddings"], rope.get("factor")
    stretch = config["max_position_embeddings"] / original
    if kind == "yarn":
        rope["factor"] = factor or stretch
    elif factor not in (None, stretch) and rope.get("attention_factor") is None:
        rope["attention_factor"] = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
    if config["model_type"] in PHI:
        rope["type"] = kind


def _port_tokenizer(settings: Json, folder: Path) -> None:
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if named := settings.get("model_specific_special_tokens"):  # such as the token that stands for an image
        settings["extra_special_tokens"] = named
    if (template := folder / "chat_template.jinja").is_file():  # a file that older releases of 4 do not read
        settings["chat_template"] = template.read_text(encoding="utf-8")
    if not (folder / "tokenizer.json").is_file() or "auto_map" in settings:
        return
    if settings.get("tokenizer_class") in REPLACED_TOKENIZERS:
        settings["tokenizer_class"] = PLAIN_TOKENIZER
        settings.setdefault("model_input_names", ["input_ids", "attention_mask"])  # `generate` refuses 4's third
    # 4 overrules tokenizer.json with these three, or with its class's defaults for them.
    backend = read_json(folder / "tokenizer.json")
    if "add_prefix_space" in (splitter := backend.get("pre_tokenizer") or {}):
        settings["add_prefix_space"] = splitter["add_prefix_space"]
    if pieces := _pieces_around_text(backend.get("post_processor") or {}):
        settings |= {"add_bos_token": "SpecialToken" in pieces[0], "add_eos_token": "SpecialToken" in pieces[-1]}


def _pieces_around_text(processor: Json) -> list[Json]:
    steps = processor.get("processors", [processor])
    return next((step["single"] for step in steps if "single" in step), [])
