"""MENTOR's sampler: each token comes from a mixture of policy and teacher, by the policy's uncertainty."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.errors import InputError
from nudgeflow.models.network import tempered
from nudgeflow.sampling.base import Completion, Request
from nudgeflow.sampling.builtin import choice
from nudgeflow.sampling.builtin.engine import BuiltinEngine
from nudgeflow.sampling.builtin.rows import Row, draws


class MixtureEngine(BuiltinEngine):
    """`generate` samples the policy alone and `generate_mixed` the mixture. Log-probabilities are the policy's."""

    def __init__(
        self, model: ModelSettings, teacher: ModelSettings, compute: ComputeSettings, stop_ids: frozenset[int]
    ):
        super().__init__(model, compute, stop_ids)
        self.teacher = BuiltinEngine(teacher, compute, stop_ids)
        if not (self.network.takes_trees and self.teacher.network.takes_trees):
            raise InputError("mentor needs a policy and a teacher that take packed batches. Choose another method.")
        self.slot_budget = min(self.slot_budget, self.teacher.slot_budget)
        self.threshold: float | None = None
        self.entropies: list[float] = []

    def generate_mixed(
        self, requests: Sequence[Request], temperature: float, threshold: float
    ) -> tuple[list[Completion], list[float]]:
        """The teacher's weight is min(1, entropy / threshold). Also returns the policy's entropy at each token."""
        limit = min(self.network.length_threshold, self.teacher.network.length_threshold)
        if any(request.longest > limit for request in requests):
            raise InputError(
                f"mentor cannot sample past {limit} tokens, where this model or its teacher changes how it encodes "
                "positions. Lower max_new_tokens or data.max_prompt_tokens, or choose another method."
            )
        self.threshold, self.entropies = threshold, []
        try:
            return self.generate(requests, temperature), self.entropies
        finally:
            self.threshold = None

    def release_memory(self) -> None:
        super().release_memory()
        self.teacher.release_memory()

    def close(self) -> None:
        super().close()
        self.teacher.close()

    def _start(self, requests: list[Request]) -> tuple[Tensor, list[int]]:
        if self.threshold is not None:
            self.teacher_output = self.teacher.decoder.start(requests)
        return super()._start(requests)

    def _can_admit(self, group: list[Request], live: Collection[int]) -> bool:
        return super()._can_admit(group, live) and (self.threshold is None or self.teacher._can_admit(group, live))

    def _admit(self, group: list[Request], live: Collection[int]) -> list[int]:
        if self.threshold is not None:
            self.teacher.decoder.admit(group, live)
        return super()._admit(group, live)

    def _advance(self, rows: list[int], additions: list[Sequence[int]]) -> tuple[Tensor, list[int]]:
        if self.threshold is not None:
            self.teacher_output = self.teacher.decoder.advance(rows, additions)
        return super()._advance(rows, additions)

    def _choose(
        self, logits: Tensor, nodes: list[int], rows: list[Row], temperature: float
    ) -> tuple[list[int], list[float]]:
        if self.threshold is None:
            return super()._choose(logits, nodes, rows, temperature)
        teacher_logits, teacher_nodes = self.teacher_output
        own_RV = tempered(logits, temperature)[nodes]
        # One tokenizer may come with output layers padded to different sizes.
        shared = min(logits.shape[1], teacher_logits.shape[1])
        teacher_RV = tempered(teacher_logits[:, :shared], temperature)[teacher_nodes]
        entropy_R = torch.special.entr(own_RV.exp()).sum(-1)
        self.entropies += entropy_R.tolist()
        weight = (entropy_R / self.threshold).clamp(max=1)[:, None]
        mixed_RV = torch.lerp(own_RV[:, :shared].exp(), teacher_RV.exp(), weight).log()
        order = list(range(len(nodes)))
        return choice.read_back(own_RV, order, choice.pick(mixed_RV, order, draws(rows, temperature)))
