"""Takes optimiser steps on any terms: splits them by token budget and rank, accumulates, clips and steps."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from nudgeflow.config.model import ComputeSettings
from nudgeflow.config.training import OptimiserSettings
from nudgeflow.models.packing import Span, split_by_budget
from nudgeflow.objectives import LossOutput
from nudgeflow.system.errors import FatalError, InputError
from nudgeflow.training.job import Metrics
from nudgeflow.training.policy import Policy, whole
from nudgeflow.training.scorer import Scorer

log = logging.getLogger(__name__)

BETAS, EPSILON = (0.9, 0.999), 1e-8


@dataclass(frozen=True)
class Term:
    """A part of an optimiser step's loss. `loss` gives the share of the spans at some indices."""

    spans: Sequence[Span]
    loss: Callable[[list[int]], LossOutput]


def imitation(policy: Policy, spans: Sequence[Span], weight: float = 1.0) -> Term:
    """The mean negative log-likelihood of the responses' tokens."""
    tokens = sum(map(len, spans))

    def loss(chosen: list[int]) -> LossOutput:
        surprise_S = -policy([spans[index] for index in chosen], 1.0).logprobs_S
        return LossOutput(weight * surprise_S.sum() / tokens, {"imitation_loss": surprise_S})

    return Term(spans, loss)


def adam_state(optimiser: torch.optim.Optimizer, parameters: dict[str, torch.nn.Parameter]) -> dict[str, Tensor]:
    """The parameters and their moments, by name. The moments are made now, so that a checkpoint can fill them."""
    tensors: dict[str, Tensor] = {}
    for name, parameter in parameters.items():
        if not (state := optimiser.state[parameter]):
            state["step"] = torch.zeros((), device=parameter.device)
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        tensors |= {name: parameter.detach()} | {f"{name}:{key}": tensor for key, tensor in state.items()}
    return tensors


class Learner:
    def __init__(self, policy: Policy, settings: OptimiserSettings, compute: ComputeSettings, steps: int) -> None:
        self.policy, self.world, self.settings, self.steps = policy, policy.world, settings, steps
        self.budget = compute.token_budget or (16384 if policy.hardware.device.type == "cuda" else 1536)
        self.parameters = policy.trainable()
        self.optimiser = torch.optim.AdamW(
            self.parameters.values(), betas=BETAS, eps=EPSILON, weight_decay=settings.weight_decay, fused=True
        )

    def update(self, terms: Sequence[Term], step: int, measure: bool = False) -> Metrics:
        metrics = self.accumulate(terms)
        gradients = [parameter.grad for parameter in self.parameters.values() if parameter.grad is not None]
        norm = whole(torch.nn.utils.get_total_norm(gradients)).item()
        if not math.isfinite(metrics["loss"] + norm):
            raise FatalError(
                f"At step {step + 1} the loss is {metrics['loss']} and the gradient's norm {norm}. "
                "Lower the learning rate, or check a loss of your own."
            )
        if norm > self.settings.max_grad_norm:
            torch._foreach_mul_(gradients, self.settings.max_grad_norm / norm)
        self.optimiser.param_groups[0]["lr"] = rate = self.learning_rate(step)
        self.optimiser.step()
        if measure:
            metrics["update_norm"] = rate * self._adam_direction_norm()
        self.optimiser.zero_grad()
        return metrics | {"grad_norm": norm, "learning_rate": rate}

    def accumulate(self, terms: Sequence[Term]) -> Metrics:
        """Leave the step's gradient in the parameters. If memory runs out, start again with half the budget."""
        while True:
            self.optimiser.zero_grad()
            try:
                return self._backward(terms)
            except torch.OutOfMemoryError as error:
                if self.world.sharded:
                    raise  # the other ranks are inside a collective, so the attempt cannot go on
                if self.budget <= min(len(span.tokens) for term in terms for span in term.spans):
                    raise InputError(
                        "One sequence does not fit in memory. Set compute.activation_checkpointing, use model.lora, "
                        "or lower max_new_tokens or compute.engine.memory_share."
                    ) from error
            self.budget //= 2
            log.warning("Out of memory: repeating the step with a token budget of %d.", self.budget)

    @torch.no_grad()
    def score(
        self, model: Scorer, spans: Sequence[Span], temperature: float, features: bool = False
    ) -> list[tuple[Tensor, Tensor]]:
        """Each span's log-probabilities and, if asked, features; on the CPU, on every rank."""
        found = {}
        for chosen, counts in self._micro_batches(spans, model):
            scores = model([spans[index] for index in chosen], temperature, features=features)
            lengths = [len(spans[index]) for index in chosen]
            rows = scores.features_SH if features else torch.empty(sum(lengths), 0)
            for index, *pair in zip(chosen, scores.logprobs_S.split(lengths), rows.split(lengths), strict=True):
                if counts:
                    found[index] = (pair[0].to("cpu", copy=True), pair[1].to("cpu", copy=True))
        everyones = {index: pair for part in self.world.gather(found) for index, pair in part.items()}
        return [everyones[index] for index in range(len(spans))]

    def learning_rate(self, step: int) -> float:
        settings = self.settings
        if step < settings.warmup_steps:
            return settings.learning_rate * (step + 1) / (settings.warmup_steps + 1)
        left = (self.steps - step) / (self.steps - settings.warmup_steps)
        return settings.learning_rate * (left if settings.decay == "linear" else 1)

    def tensors(self) -> dict[str, Tensor]:
        return adam_state(self.optimiser, self.parameters)

    def _backward(self, terms: Sequence[Term]) -> Metrics:
        losses, values = [], defaultdict(list)
        for term in terms:
            for chosen, counts in self._micro_batches(term.spans, self.policy):
                output = term.loss(chosen)
                (output.loss * (self.world.size if counts else 0)).backward()  # FSDP averages over the ranks
                if counts:
                    losses.append(output.loss.detach())
                    for name, each in output.metrics.items():
                        values[name].append(each.detach().float().flatten())
        sums = {name: (float(torch.cat(parts).sum()), sum(map(len, parts))) for name, parts in values.items()}
        return _pooled_means(self.world.gather(sums)) | {"loss": sum(self.world.gather(float(sum(losses))))}

    def _micro_batches(self, spans: Sequence[Span], model: Scorer) -> Iterator[tuple[list[int], bool]]:
        """This rank's batches, and whether each counts: a rank that runs out must keep step with the others."""
        # Each batch must take one forward pass, since every pass of a sharded model is a collective.
        split = partial(split_by_budget, shared=model.network.takes_trees, alone_above=model.network.length_threshold)
        by_rank = []
        for rank in range(self.world.size):
            own = self.world.portion(range(len(spans)), rank)
            batches = split([spans[index] for index in own], self.budget)
            by_rank.append([[own[index] for index in batch] for batch in batches])
        mine = by_rank[self.world.rank]
        yield from ((batch, True) for batch in mine)
        yield from (([0], False) for _ in range(max(map(len, by_rank)) - len(mine)))

    def _adam_direction_norm(self) -> float:
        norms = []
        for parameter in self.parameters.values():
            if parameter.grad is not None:
                state = self.optimiser.state[parameter]
                first, second = (1 - beta ** state["step"].item() for beta in BETAS)
                direction = state["exp_avg"] / (state["exp_avg_sq"] / second).sqrt_().add_(EPSILON)
                norms.append(whole(direction.norm()) / first)
        return torch.stack(norms).norm().item()


def _pooled_means(ranks: list[dict[str, tuple[float, int]]]) -> Metrics:
    """From each rank's sum and count of a metric's values, their mean over all ranks."""
    totals: Metrics = defaultdict(float)
    counts: dict[str, int] = defaultdict(int)
    for sums in ranks:
        for name, (total, count) in sums.items():
            totals[name] += total
            counts[name] += count
    return {name: totals[name] / count for name, count in counts.items() if count}
