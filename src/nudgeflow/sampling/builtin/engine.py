"""The built-in engine: a copy of the model in this process, on any device."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.models.loading import load_model
from nudgeflow.models.network import Network, tempered
from nudgeflow.sampling.base import Completion, Request, Weights
from nudgeflow.sampling.builtin import choice
from nudgeflow.sampling.builtin.cache import round_up
from nudgeflow.sampling.builtin.decoder import Decoder, by_prompt, slots_needed
from nudgeflow.sampling.builtin.packed_linear import PackedLinear, pack_linear_layers
from nudgeflow.sampling.builtin.padded import generate_padded, padded_batches


class BuiltinEngine:
    def __init__(self, model: ModelSettings, compute: ComputeSettings, stop_ids: frozenset[int]) -> None:
        hardware = pick_hardware(compute)
        self.network = Network(load_model(model, hardware.dtype).to(hardware.device).requires_grad_(False))
        self.stop_ids = stop_ids
        # Past a length threshold, the trainer's one pass rotates a response's first tokens otherwise than sampling did.
        self.exact = hardware.dtype == torch.float32 and math.isinf(self.network.length_threshold)
        self.max_rows = 1024 if hardware.device.type == "cuda" else 128  # more would be no faster
        self.slot_budget = int(compute.engine.memory_share * hardware.memory_bytes) // self._bytes_per_slot()
        self.decoder = Decoder(self.network, self.slot_budget)
        self.packed = self._pack()

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], temperature: float) -> list[Completion]:
        completions: dict[Request, Completion] = {}  # equal requests share a seed, and so a completion
        threshold = self.network.length_threshold
        for wave in self._waves(requests):
            packed = [each for each in wave if each.longest <= threshold] if self.network.takes_trees else []
            if packed:
                with torch.inference_mode() if self.network.device.type == "cpu" else nullcontext():
                    completions.update(zip(packed, self._decode(packed, temperature), strict=True))
            for batch in padded_batches([each for each in wave if each not in completions], threshold):
                with self.network.plain() as model:
                    done = generate_padded(model, batch, temperature, self.stop_ids)
                completions.update(zip(batch, done, strict=True))
        return [completions[request] for request in requests]

    @torch.no_grad()
    def load_weights(self, policy: Weights) -> None:
        own = self.network.model.state_dict()
        for name, tensor in policy.weights():
            if name in self.packed:
                self.packed[name].pack(tensor)
            else:
                own[name].copy_(tensor)
        self.rest()

    def rest(self) -> None:
        self.decoder.forget()

    def close(self) -> None:
        del self.decoder, self.network, self.packed

    def _decode(self, requests: list[Request], temperature: float) -> list[Completion]:
        completions = [Completion() for _ in requests]
        uniforms = [choice.draw_uniforms(request) for request in requests]
        live = list(range(len(requests)))
        logits, nodes = self._start(requests)
        for position in range(max(request.max_tokens for request in requests)):
            draws = [uniforms[row][position] for row in live] if temperature else None
            for row, token, logprob in zip(live, *self._choose(logits, nodes, draws, temperature), strict=True):
                completions[row].add(token, logprob, self.stop_ids)
            live = [row for row in live if not completions[row].finished and position + 1 < requests[row].max_tokens]
            if not live:
                break
            logits, nodes = self._advance(live, [completions[row].tokens[-1:] for row in live])
        return completions

    def _start(self, requests: list[Request]) -> tuple[Tensor, list[int]]:
        return self.decoder.start(requests)

    def _advance(self, rows: list[int], additions: list[list[int]]) -> tuple[Tensor, list[int]]:
        return self.decoder.advance(rows, additions)

    def _choose(
        self, logits: Tensor, nodes: list[int], draws: list[float] | None, temperature: float
    ) -> tuple[list[int], list[float]]:
        logprobs = tempered(logits, temperature)
        return choice.read_back(logprobs, nodes, choice.pick(logprobs, nodes, draws))

    def _waves(self, requests: Sequence[Request]) -> Iterator[list[Request]]:
        """Batches whose cache fits the budget. Prompts of like length go together."""
        wave: list[Request] = []
        lanes = capacity = 0
        for group in sorted(by_prompt(requests).values(), key=lambda group: len(group[0].prompt)):
            needed = round_up(slots_needed(group))
            full = len(wave) + len(group) > self.max_rows
            if wave and (full or (lanes + 1) * max(capacity, needed) > self.slot_budget):
                yield wave
                wave, lanes, capacity = [], 0, 0
            wave, lanes, capacity = wave + group, lanes + 1, max(capacity, needed)
        if wave:
            yield wave

    def _bytes_per_slot(self) -> int:
        config = self.network.config
        heads = getattr(config, "num_attention_heads", None) or 1
        width = getattr(config, "head_dim", None) or config.hidden_size // heads
        per_layer = 2 * (getattr(config, "num_key_value_heads", None) or heads) * width
        return int(config.num_hidden_layers * per_layer * self.network.model.dtype.itemsize)

    def _pack(self) -> dict[str, PackedLinear]:
        """The layers that were packed, by the name of their weight."""
        model = self.network.model
        originals = pack_linear_layers(model) if self.network.takes_trees else {}
        if originals and not self.network.still_runs():  # some models read their layers' weights directly
            for name, linear in originals.items():
                model.set_submodule(name, linear)
            return {}
        return {f"{name}.weight": model.get_submodule(name) for name in originals}
