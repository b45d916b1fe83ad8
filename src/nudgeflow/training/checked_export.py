"""Exports a model that was made elsewhere, and checks that the export is that model."""

import gc
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from nudgeflow.config.model import ModelSettings
from nudgeflow.models.loading import load_tokenizer, load_whole, model_at, under_adapters
from nudgeflow.models.merging import attach_adapter
from nudgeflow.models.size import export_precision
from nudgeflow.system.errors import InputError
from nudgeflow.training.export import export_model

TEXT = "My card has not arrived, and it is 12 days late. What should I do now?\n3 + 45 = 48"
ADDED_TOKENS = 64  # the last ones: a vocabulary may reserve thousands
# In units of the spread of the source's logits. In bfloat16 a merged weight is rounded, and may tip a router.
LARGEST_GAP_IN_FLOAT32, MEAN_GAP_IN_BFLOAT16 = 2e-3, 0.15


def export_checked(model: ModelSettings, output: Path, dtype: Literal["auto", "float32", "bfloat16"]) -> None:
    """`export_model`, but it raises `InputError` unless the folder gives the tokens and the logits of its source.

    The source runs as transformers loads it, or as PEFT does, unmerged. One model is in memory at a time.
    """
    export_model(model, None, output, dtype)
    check_export(model, output, getattr(torch, export_precision(model, dtype)))


def check_export(model: ModelSettings, output: Path, dtype: torch.dtype) -> None:
    export, tokenizer = model_at(model, output), load_tokenizer(model)
    added = dict(sorted(tokenizer.added_tokens_decoder.items())[-ADDED_TOKENS:])
    text = TEXT + "".join(token.content for token in added.values())
    if load_tokenizer(export).encode(text) != tokenizer.encode(text):
        raise _differs(model, "splits a text into other tokens")
    words = tokenizer.encode(TEXT)
    probes = [words, [*words[:4], *added]]
    wanted, given = _logits(model, dtype, probes, model), _logits(export, dtype, probes, model)
    for theirs, ours in zip(wanted, given, strict=True):
        if not theirs.isfinite().all():
            raise InputError(f"{model.name} gives logits that are not numbers. Import an earlier checkpoint of it.")
        if theirs.shape != ours.shape:
            raise _differs(model, f"knows {ours.shape[-1]} tokens instead of {theirs.shape[-1]}")
        if not _are_close(theirs, ours, dtype):
            raise _differs(model, f"gives logits that differ from its own by up to {(theirs - ours).abs().max():.2g}")


def _logits(model: ModelSettings, dtype: torch.dtype, probes: list[list[int]], source: ModelSettings) -> list[Tensor]:
    gc.collect()  # the model before has cycles
    loaded, missing = load_whole(base := under_adapters(model), dtype)
    if missing:
        lack = f"{len(missing)} of its weights, such as {missing[0]}, which would be random"
        if model != source:
            raise _differs(source, f"lacks {lack}")
        raise InputError(f"{base.name} lacks {lack}. Save the whole language model with save_pretrained.")
    adapted = loaded if base == model else attach_adapter(loaded, model)
    known = loaded.config.get_text_config().vocab_size  # a tokenizer may have more, so long as they are never used
    if base != model:
        _refuse_unknown_tokens(model, base, known)
    with torch.no_grad():
        rows = [torch.tensor([[token for token in probe if token < known]]) for probe in probes]
        return [adapted(input_ids=ids, use_cache=False).logits[0].float() for ids in rows]


def _refuse_unknown_tokens(adapter: ModelSettings, base: ModelSettings, known: int) -> None:
    """PEFT would draw their weights at random."""
    if (tokens := len(load_tokenizer(adapter))) > known and tokens > len(load_tokenizer(base)):
        raise InputError(
            f"The tokenizer of {adapter.name} has {tokens} tokens, but the adapter and its base have weights for "
            f"{known}. Save it again with save_pretrained(..., save_embedding_layers=True)."
        )


def _are_close(wanted: Tensor, given: Tensor, dtype: torch.dtype) -> bool:
    gaps = (given - wanted) / wanted.std(dim=-1, keepdim=True).clamp(min=1e-6)
    if dtype == torch.float32:
        return bool(gaps.abs().max() <= LARGEST_GAP_IN_FLOAT32)
    return bool(gaps.std(dim=-1).mean() <= MEAN_GAP_IN_BFLOAT16)  # a shift of all the logits changes nothing


def _differs(model: ModelSettings, how: str) -> InputError:
    if under_adapters(model) != model:
        remedy = "Set export.dtype to float32, or merge it with PEFT yourself and import the folder that you save."
    else:
        remedy = "Load it with transformers, save it with save_pretrained, and import that folder."
    return InputError(f"{model.name} cannot be imported as it is: its copy {how}. {remedy}")
