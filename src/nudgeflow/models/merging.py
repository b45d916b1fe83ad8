"""Puts a PEFT adapter on its base model, and merges the two into a plain model that computes the same."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from nudgeflow.config.model import ModelSettings
from nudgeflow.errors import InputError
from nudgeflow.models.source import ADAPTER_CONFIG, adapter_base, model_file
from nudgeflow.system.files import read_json

_BY_TOKEN = r"\.(embed_tokens|embed_in|embed_out|embeddings|tok_embeddings|word_embeddings|wte|lm_head)\."
ROW_PER_TOKEN = re.compile(_BY_TOKEN + r"(token_adapter\.)?(base_layer\.|lora_B\.)?weight$")
COLUMN_PER_TOKEN = re.compile(_BY_TOKEN + r"lora_embedding_A$")


def tokens_needed(adapter: ModelSettings, of_base: int) -> int:
    """The size of the vocabulary under the adapter, given its base's."""
    path = model_file(adapter.name, adapter.revision, ADAPTER_CONFIG)
    config = read_json(path) if path else {}
    trained = config.get("trainable_token_indices") or config.get("token_indices") or []
    tokens = [token for each in trained.values() for token in each] if isinstance(trained, dict) else trained
    return _saved_vocabulary(adapter) or max(of_base, max(tokens, default=0) + 1)


def attach_adapter(base: Any, adapter: ModelSettings) -> Any:
    """PEFT's own model, in which the adapter runs beside the base's weights."""
    _resize(base, adapter)
    return _attach(base, adapter)


def merge_adapter(base: Any, adapter: ModelSettings) -> Any:
    _resize(base, adapter)
    embedding, head = base.get_input_embeddings(), base.get_output_embeddings()
    was_tied = head is not None and head.weight is embedding.weight
    adapted = _attach(base, adapter)
    if was_tied and (base.get_input_embeddings(), base.get_output_embeddings()) != (embedding, head):
        head.weight = nn.Parameter(head.weight.detach().clone())  # or what is merged into one would change both
    with _as_input_error(adapter), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(tie_word_embeddings|tied)")
        merged = adapted.merge_and_unload()
    _refuse_unsaved_rows(merged, adapter)
    if was_tied:
        _retie_if_equal(merged)
    return merged.requires_grad_(True).eval()


def _attach(base: Any, adapter: ModelSettings) -> Any:
    from peft import PeftModel

    with _as_input_error(adapter), torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(tie_word_embeddings|tied)")
        warnings.filterwarnings("error", "Found missing adapter keys")  # or it would be merged as zeros
        return PeftModel.from_pretrained(base, adapter.name, revision=adapter.revision, torch_device="cpu").eval()


def _resize(base: Any, adapter: ModelSettings) -> None:
    """New rows start as NaN, so that any which the adapter does not fill are found."""
    known = len(base.get_input_embeddings().weight)
    if (needed := tokens_needed(adapter, known)) != known:
        with torch.random.fork_rng(devices=[]):
            base.resize_token_embeddings(needed, mean_resizing=False)
        for layer in _vocabulary_layers(base):
            layer.weight.data[known:] = torch.nan


def _refuse_unsaved_rows(merged: Any, adapter: ModelSettings) -> None:
    for layer in _vocabulary_layers(merged):
        if unsaved := layer.weight.isnan().any(dim=1).nonzero().flatten().tolist():
            raise InputError(
                f"The adapter {adapter.name} has no weights for token {unsaved[0]}, which was added to its base's. "
                "Train it with the embedding and the head in modules_to_save, or save it after merge_and_unload()."
            )


def _retie_if_equal(merged: Any) -> None:
    """A head that now differs from the embedding must be saved, trained and loaded as weights of its own."""
    embedding, head = merged.get_input_embeddings(), merged.get_output_embeddings()
    if is_tied := torch.equal(embedding.weight, head.weight):
        head.weight = embedding.weight
    else:
        for module in merged.modules():
            getattr(module, "all_tied_weights_keys", {}).clear()
    merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = is_tied


def _vocabulary_layers(model: Any) -> list[Any]:
    return [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]


def _saved_vocabulary(adapter: ModelSettings) -> int | None:
    """The number of tokens that the adapter was trained with, if its files tell. It may differ from its base's."""
    with _as_input_error(adapter):
        shapes = _shapes(adapter)
    sizes = [shape[0] for name, shape in shapes.items() if ROW_PER_TOKEN.search(name)]
    sizes += [shape[1] for name, shape in shapes.items() if COLUMN_PER_TOKEN.search(name)]
    return max(sizes, default=None)


def _shapes(adapter: ModelSettings) -> dict[str, list[int]]:
    if path := model_file(adapter.name, adapter.revision, "adapter_model.safetensors"):
        with safe_open(path, "pt") as stored:
            return {name: stored.get_slice(name).get_shape() for name in stored.keys()}  # noqa: SIM118
    if path := model_file(adapter.name, adapter.revision, "adapter_model.bin"):
        return {name: list(each.shape) for name, each in torch.load(path, "meta", weights_only=True).items()}
    raise InputError(f"The adapter {adapter.name} has no adapter_model.safetensors. Save it with save_pretrained.")


@contextmanager
def _as_input_error(adapter: ModelSettings) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (AttributeError, KeyError, RuntimeError, SafetensorError, UserWarning, ValueError) as error:
        base, _ = adapter_base(adapter.name, adapter.revision) or ("", None)
        raise InputError(
            f"The adapter {adapter.name} cannot be merged into its base {base}: {str(error)[:300]} "
            "Merge it with PEFT yourself, and name the folder that you save."
        ) from error
