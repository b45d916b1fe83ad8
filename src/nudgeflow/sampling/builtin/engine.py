"""The built-in engine: a copy of the model in this process, on any device.

It decodes through `Decoder`'s prefix cache. A model that cannot take a prefix tree goes through its own `generate`.
"""

import logging
import math
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.errors import InputError
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.models.loading import cache_bytes_per_token, load_model, load_tokenizer
from nudgeflow.models.network import Network
from nudgeflow.models.prefix_tree import split_by_budget
from nudgeflow.models.sample import Sample
from nudgeflow.sampling.base import Completion, Request, Weights
from nudgeflow.sampling.builtin.decoder import Decoder, by_prompt, round_up, slots_needed
from nudgeflow.sampling.builtin.rows import Row, choose
from nudgeflow.sampling.grammars import Matchers

log = logging.getLogger(__name__)

ADMISSION_SHARE = 0.25  # the share of the cache's lanes that must be idle before waiting prompts take them
# A cache under this share of a GPU stays during training, and so do the CUDA graphs that hold its addresses. A larger
# one means long steps, in which capturing them again counts for little.
KEPT_CACHE_SHARE = 0.04
READ_TOKENS = 4096  # in one pass without the cache
_TYPICAL_ROWS = 32  # the batch size that packed weights are laid out for


class BuiltinEngine:
    def __init__(self, model: ModelSettings, compute: ComputeSettings, stop_ids: frozenset[int]) -> None:
        hardware = pick_hardware(compute)
        self.network = Network(load_model(model, hardware.dtype).to(hardware.device).requires_grad_(False))
        self.model, self.stop_ids = model, stop_ids
        # Past a length threshold, the trainer's one pass encodes the first positions differently from sampling.
        self.exact = hardware.dtype == torch.float32 and math.isinf(self.network.length_threshold)
        self.max_rows = 1024 if hardware.device.type == "cuda" else 128  # more would be no faster
        slot_bytes = cache_bytes_per_token(self.network.config, hardware.dtype)
        self.slot_budget = int(compute.engine.memory_share * hardware.memory_bytes) // slot_bytes
        self.decoder = Decoder(self.network, self.slot_budget)
        self.kept_bytes = KEPT_CACHE_SHARE * hardware.memory_bytes if self.decoder.graphs else 0
        self.packed = self._pack()

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], temperature: float) -> list[Completion]:
        completions: dict[Request, Completion] = {}  # equal requests share a seed, and so a completion
        while waiting := [each for each in requests if each not in completions]:
            try:
                self._generate(waiting, temperature, completions)
                continue
            except torch.OutOfMemoryError as error:
                if self.max_rows == 1:
                    raise InputError(
                        "One response does not fit in memory. Lower max_new_tokens, or use model.lora or vLLM."
                    ) from error
            self.kept_bytes = 0
            self.release_memory()
            self.max_rows, self.slot_budget = min(self.max_rows, len(waiting) + 1) // 2, self.slot_budget // 2
            self.decoder.cache.slot_budget = self.slot_budget
            log.warning("Out of memory: sampling again, at most %d responses at a time.", self.max_rows)
        return [completions[request] for request in requests]

    @torch.no_grad()
    def read(self, counts: Mapping[Request, int]) -> dict[Request, Tensor]:
        """The features of so many of each context's last tokens. The cache serves later calls with these prompts."""
        found: dict[Request, Tensor] = {}
        waiting = self._groups([each for each in counts if self.takes_tree(each)])
        with self.inference():
            while wave := self._take_wave(waiting):
                found.update(zip(wave, self.decoder.read(wave, [counts[each] for each in wave]), strict=True))
        others = [each for each in counts if each not in found]
        # A sample's last token is only predicted, so any will do.
        samples = [Sample((*each.context, 0), range(len(each.context) + 1)[-counts[each] :]) for each in others]
        for batch in split_by_budget(samples, READ_TOKENS, shared=False, alone_above=self.network.length_threshold):
            features, nodes = self.network.features([samples[index] for index in batch])
            parts = features[self.network.tensor(nodes)].split([len(samples[index]) for index in batch])
            found.update(zip((others[index] for index in batch), parts, strict=True))
        return found

    @torch.no_grad()
    def load_weights(self, policy: Weights) -> None:
        own = self.network.model.state_dict()
        for name, tensor in policy.weights():
            if name in self.packed:
                self.packed[name].pack(tensor)
            else:
                own[name].copy_(tensor)
        self.release_memory()

    def release_memory(self) -> None:
        self.decoder.forget(self.kept_bytes)

    def close(self) -> None:
        del self.decoder, self.network, self.packed

    @cached_property
    def matchers(self) -> Matchers:
        return Matchers(load_tokenizer(self.model), self.network.config.vocab_size, self.stop_ids)

    def inference(self) -> AbstractContextManager[Any]:
        """On a CPU, autograd's bookkeeping is a good part of a small pass."""
        return torch.inference_mode() if self.network.device.type == "cpu" else torch.no_grad()

    def row(self, request: Request) -> Row:
        matcher = self.matchers.start(request.grammar, request.prefix) if request.grammar else None
        return Row(request, self.stop_ids, matcher)

    def takes_tree(self, request: Request) -> bool:
        return self.network.takes_trees and request.longest <= self.network.length_threshold

    def _generate(self, requests: list[Request], temperature: float, done: dict[Request, Completion]) -> None:
        waiting = self._groups([each for each in requests if self.takes_tree(each)])
        with self.inference():
            while waiting:
                self._decode(waiting, temperature, done)
        waiting = self._groups([each for each in requests if not self.takes_tree(each)])
        while waiting:
            for batch in padded_batches(self._take_wave(waiting), self.network.length_threshold):
                rows = list(map(self.row, batch))
                with self.network.plain() as model:
                    generate_padded(model, rows, temperature)
                done.update({row.request: row.completion for row in rows})

    def _decode(self, waiting: deque[list[Request]], temperature: float, done: dict[Request, Completion]) -> None:
        """Continuous batching: waiting groups take over the lanes of those that finish, for as long as they fit."""
        wave = self._take_wave(waiting)
        live = {row: self.row(request) for row, request in enumerate(wave)}
        logits, nodes = self._start(wave)
        while True:
            chosen = self._choose(logits, nodes, list(live.values()), temperature)
            additions: dict[int, Sequence[int]] = {}
            for index, token, logprob in zip(list(live), *chosen, strict=True):
                row = live[index]
                added = [row.add(token, logprob), *row.add_forced()]
                if row.is_over:
                    done[row.request] = live.pop(index).completion
                else:
                    additions[index] = added
            if not live:
                return
            # Several at a time, as a pass that reads prompts costs more than one that only decodes.
            if waiting and ADMISSION_SHARE * len(self.decoder.lanes) <= len(self.decoder.idle_lanes(live)):
                while waiting and len(live) + len(waiting[0]) <= self.max_rows and self._can_admit(waiting[0], live):
                    for index, request in zip(self._admit(waiting[0], live), waiting.popleft(), strict=True):
                        live[index], additions[index] = self.row(request), request.context
            logits, nodes = self._advance(list(additions), list(additions.values()))

    def _start(self, requests: list[Request]) -> tuple[Tensor, list[int]]:
        return self.decoder.start(requests)

    def _can_admit(self, group: list[Request], live: Collection[int]) -> bool:
        return self.decoder.can_admit(group, live)

    def _admit(self, group: list[Request], live: Collection[int]) -> list[int]:
        return self.decoder.admit(group, live)

    def _advance(self, rows: list[int], additions: list[Sequence[int]]) -> tuple[Tensor, list[int]]:
        return self.decoder.advance(rows, additions)

    def _choose(
        self, logits: Tensor, nodes: list[int], rows: list[Row], temperature: float
    ) -> tuple[list[int], list[float]]:
        return choose(logits, nodes, rows, temperature)

    def _groups(self, requests: Sequence[Request]) -> deque[list[Request]]:
        """The requests of each prompt, split where they would outgrow the budget. The shortest prompts come first."""
        groups: deque[list[Request]] = deque()
        for same_prompt in sorted(by_prompt(requests).values(), key=lambda group: len(group[0].prompt)):
            groups.append(same_prompt[:1])
            for request in same_prompt[1:]:
                if (
                    len(groups[-1]) == self.max_rows
                    or round_up(slots_needed([*groups[-1], request])) > self.slot_budget
                ):
                    groups.append([])
                groups[-1].append(request)
        return groups

    def _take_wave(self, waiting: deque[list[Request]]) -> list[Request]:
        """As many groups as the cache has room for."""
        wave, lanes, capacity = list[Request](), 0, 0
        while waiting:
            capacity = max(capacity, round_up(slots_needed(waiting[0])))
            full = len(wave) + len(waiting[0]) > self.max_rows or (lanes + 1) * capacity > self.slot_budget
            if wave and (full or waiting[0][0].prompt == wave[-1].prompt):
                break
            wave, lanes = wave + waiting.popleft(), lanes + 1
        return wave

    def _pack(self) -> "dict[str, PackedLinear]":
        """The layers that were packed, by the name of their weight."""
        model = self.network.model
        originals = pack_linear_layers(model) if self.network.takes_trees else {}
        if originals and not self.network.still_runs():  # some models read their layers' weights directly
            for name, linear in originals.items():
                model.set_submodule(name, linear)
            return {}
        return {f"{name}.weight": model.get_submodule(name) for name in originals}


def padded_batches(requests: list[Request], length_threshold: float) -> list[list[Request]]:
    """One batch; or, if it could pass the threshold, one for each length, so that no row changes another."""
    by_length: dict[int, list[Request]] = {}
    for request in requests:
        by_length.setdefault(len(request.context), []).append(request)
    if requests and max(by_length) + max(request.max_tokens for request in requests) <= length_threshold:
        return [requests]
    return list(by_length.values())


def generate_padded(model: Any, rows: Sequence[Row], temperature: float) -> None:
    """For a model that cannot take a prefix tree: its own `generate`, with our choice of tokens."""
    requests, stop_ids = [row.request for row in rows], rows[0].stop_ids
    stop = min(stop_ids)

    def force_our_choice(_: Tensor, logits: Tensor) -> Tensor:
        live = {index: row for index, row in enumerate(rows) if not row.is_over}
        chosen = torch.full((len(requests), 1), stop, device=logits.device)
        if live:
            tokens, logprobs = choose(logits.float(), list(live), list(live.values()), temperature)
            chosen[list(live), 0] = chosen.new_tensor(tokens)
            for row, token, logprob in zip(live.values(), tokens, logprobs, strict=True):
                row.add(token, logprob)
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


class PackedLinear(nn.Module):
    """A layer whose weight oneDNN lays out once. Doing so at each call would be half the work of decoding on a CPU."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.bias, self.dtype = linear.bias, linear.weight.dtype
        self.pack(linear.weight)

    def pack(self, weight: Tensor) -> None:
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().to(self.dtype), _TYPICAL_ROWS)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self.packed, self.bias, "none", [], "")


class MklLinear(PackedLinear):
    """Through MKL, which has only float32, but is about a fifth faster there on Intel's CPUs."""

    def pack(self, weight: Tensor) -> None:
        self.packed = None  # the buffer is mostly untouched padding, which stays free only if the new one reuses it
        self.packed = torch.ops.mkl._mkl_reorder_linear_weight(weight.detach().to(self.dtype), _TYPICAL_ROWS)
        self.shape_only = torch.zeros(()).expand(weight.shape)

    def forward(self, inputs: Tensor) -> Tensor:
        # The layout serves any number of rows, but torch uses it only when told that it was made for this many.
        rows = inputs.numel() // inputs.shape[-1]
        return torch.ops.mkl._mkl_linear(inputs, self.packed, self.shape_only, self.bias, rows)


def pack_linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """Replace the layers that can be packed. Returns the originals, by name."""
    if not torch.backends.mkldnn.is_available() or not hasattr(torch.ops.mkldnn, "_reorder_linear_weight"):
        return {}
    originals = {
        name: module
        for name, module in model.named_modules()
        if type(module) is nn.Linear
        and module.weight.is_cpu
        and (module.weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
    }
    cpu: Any = getattr(torch.cpu, "get_capabilities", dict)()  # not in every torch
    is_slow = "AMD" in cpu.get("cpu_name", "")  # there MKL gains nothing by packing, and leaves AVX-512 unused
    for name, linear in originals.items():
        has_mkl = linear.weight.dtype == torch.float32 and hasattr(torch.ops.mkl, "_mkl_linear")
        model.set_submodule(name, (MklLinear if has_mkl and not is_slow else PackedLinear)(linear))
    return originals
