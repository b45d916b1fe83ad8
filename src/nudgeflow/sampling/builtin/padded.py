"""The built-in engine's fallback where it cannot use a prefix tree: the model's own `generate`, with our choices."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from nudgeflow.models.network import tempered
from nudgeflow.sampling.base import Completion, Request
from nudgeflow.sampling.builtin import choice


def padded_batches(requests: list[Request], length_threshold: float) -> list[list[Request]]:
    """One batch; or, if it could pass the threshold, one for each length, so that no row changes another."""
    by_length: dict[int, list[Request]] = {}
    for request in requests:
        by_length.setdefault(len(request.context), []).append(request)
    if requests and max(by_length) + max(request.max_tokens for request in requests) <= length_threshold:
        return [requests]
    return list(by_length.values())


def generate_padded(
    model: Any, requests: Sequence[Request], temperature: float, stop_ids: frozenset[int]
) -> list[Completion]:
    completions = [Completion() for _ in requests]
    uniforms = [choice.draw_uniforms(request) for request in requests]
    stop = min(stop_ids)

    def force_our_choice(_: Tensor, logits: Tensor) -> Tensor:
        live = [
            row
            for row, (request, completion) in enumerate(zip(requests, completions, strict=True))
            if not completion.finished and len(completion.tokens) < request.max_tokens
        ]
        chosen = torch.full((len(requests), 1), stop, device=logits.device)
        if live:
            logprobs = tempered(logits.float(), temperature)
            draws = [uniforms[row][len(completions[row].tokens)] for row in live] if temperature else None
            chosen[live, 0] = choice.pick(logprobs, live, draws)
            for row, token, logprob in zip(live, *choice.read_back(logprobs, live, chosen[live, 0]), strict=True):
                completions[row].add(token, logprob, stop_ids)
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0.0)

    contexts = [torch.tensor(request.context, device=model.device) for request in requests]
    # A fresh config, so that no penalty or truncation of the model's own changes the distribution.
    model.generation_config = GenerationConfig(
        max_new_tokens=max(request.max_tokens for request in requests), eos_token_id=sorted(stop_ids), pad_token_id=stop
    )
    model.generate(
        input_ids=pad_sequence(contexts, batch_first=True, padding_value=stop, padding_side="left"),
        attention_mask=pad_sequence([torch.ones_like(ids) for ids in contexts], batch_first=True, padding_side="left"),
        logits_processor=[force_our_choice],
    )
    return completions
