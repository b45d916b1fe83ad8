"""Scores the trained tokens of samples, applying the head only there, a chunk at a time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nudgeflow.config.model import ModelSettings
from nudgeflow.models.actions import network_for
from nudgeflow.models.hardware import Hardware
from nudgeflow.models.layers import blocks_of
from nudgeflow.models.loading import load_model
from nudgeflow.models.network import Network, tempered
from nudgeflow.models.sample import Sample
from nudgeflow.models.world import World


class Divergence(NamedTuple):
    """Asks for a divergence between whole distributions: those of a frozen model, and our own."""

    other: "Scorer"
    samples: Sequence[Sample]  # the same actions, after the prompts that the other model sees
    measure: Callable[[Tensor, Tensor], Tensor]  # of the other's log-probabilities and ours


class Scores(NamedTuple):
    """One row for each trained token (S), sample after sample."""

    logprobs_S: Tensor
    divergences: list[Tensor]
    features_SH: Tensor | None


class Scorer(nn.Module):
    """A model that gives log-probabilities: the policy, or a frozen reference or teacher."""

    def __init__(self, network: Network, hardware: Hardware) -> None:
        super().__init__()
        self.network, self.hardware = network, hardware
        self.chunk = (2**28 if hardware.device.type == "cuda" else 2**25) // network.config.vocab_size

    @staticmethod
    def frozen(model: ModelSettings, hardware: Hardware, world: World | None = None) -> "Scorer":
        """In the precision of the arithmetic. With several ranks, its blocks are sharded over them."""
        if world is None or world.size == 1:
            loaded = load_model(model, hardware.dtype).to(hardware.device)
            return Scorer(network_for(model, loaded.requires_grad_(False)), hardware)
        from nudgeflow.models.sharding import Shards

        shards = Shards(hardware, world)
        network = network_for(model, shards.load(model, hardware.dtype).requires_grad_(False))
        shards.widen(network, hardware.dtype)
        # Not its head, which a divergence calls from inside the policy's own pass.
        shards.wrap(network, blocks_of(network.model), reshard_after_forward=True)
        return Scorer(network, hardware)

    def forward(
        self,
        samples: Sequence[Sample],
        temperature: float,
        divergences: Sequence[Divergence] = (),
        features: bool = False,
    ) -> Scores:
        index = self.network.tensor
        with self.hardware.autocast():
            with torch.no_grad():
                theirs = [other.network.features(views) for other, views, _ in divergences]
            features_NH, node_S = self.network.features(samples)
            token_S = np.array([sample.tokens[position] for sample in samples for position in sample.trained])
            token_S = self.network.columns(token_S)
            # Responses that begin alike share nodes, and the head runs once for each.
            nodes, first_use, rank_S = np.unique(node_S, return_index=True, return_inverse=True)
            (rank_U, token_U), pair_S = np.unique([rank_S, token_S], axis=1, return_inverse=True)  # distinct ones
            chunks = features_NH.index_select(0, index(nodes)).split(self.chunk)
            columns, masks = [], _masks(samples)
            for start, chunk_CH in zip(range(0, len(nodes), self.chunk), chunks, strict=True):
                wanted = (rank_U >= start) & (rank_U < start + self.chunk)
                uses = first_use[start : start + self.chunk]
                others = [(each, rows[index(at[uses])]) for each, (rows, at) in zip(divergences, theirs, strict=True)]
                rows, tokens = index(rank_U[wanted] - start), index(token_U[wanted])
                arguments = chunk_CH, rows, tokens, temperature, others, masks and [masks[use] for use in uses]
                # The backward pass starts with the last chunk, and recomputes the others: one is alive at a time.
                keep = chunk_CH is chunks[-1] or not torch.is_grad_enabled()
                columns.append(
                    self._head(*arguments) if keep else checkpoint(self._head, *arguments, use_reentrant=False)
                )
        in_order = index(pair_S.ravel())
        logprobs_S, *measured = (column.index_select(0, in_order) for column in torch.cat(columns).unbind(1))
        return Scores(logprobs_S, measured, self._features(features_NH[index(node_S)]) if features else None)

    def _features(self, features_SH: Tensor) -> Tensor:
        return features_SH.detach()

    def _head(
        self,
        features_CH: Tensor,
        rows: Tensor,
        tokens: Tensor,
        temperature: float,
        others: list[tuple[Divergence, Tensor]],
        masks: list[np.ndarray],
    ) -> Tensor:
        logits_CV = self.network.narrow_head(features_CH)
        if masks:
            allowed_CV = torch.from_numpy(np.unpackbits(np.stack(masks), axis=1, count=logits_CV.shape[1]).view(bool))
            logits_CV = logits_CV.masked_fill(~allowed_CV.to(logits_CV.device), -torch.inf)
        if not others:
            return TokenLogprobs.apply(logits_CV, rows, tokens, temperature or 1.0)[:, None]
        own_CV = tempered(logits_CV.float(), temperature)
        columns = [own_CV.flatten().index_select(0, rows * own_CV.shape[1] + tokens)]
        for (other, _, measure), their_features_CH in others:
            # One tokenizer may come with output layers padded to different sizes.
            their_CV = tempered(other.network.head(their_features_CH)[:, : own_CV.shape[1]], temperature)
            columns.append(measure(their_CV, own_CV[:, : their_CV.shape[1]]).index_select(0, rows))
        return torch.stack(columns, dim=1)


class TokenLogprobs(torch.autograd.Function):
    """The log-probabilities at distinct places of the logits. Only a few rows at a time are ever in float32."""

    @staticmethod
    def forward(context: Any, logits_CV: Tensor, rows_U: Tensor, tokens_U: Tensor, temperature: float) -> Tensor:
        tops, likeliest = [], []
        for part in _slices(logits_CV):
            scaled = _scaled(logits_CV[part], temperature)
            tops.append(scaled.amax(1))
            likeliest.append(scaled.log_softmax(1).amax(1))
        # From the top, as subtracting a log-sum-exp would round away how sure a sure token is.
        below_top_U = _scaled(logits_CV[rows_U, tokens_U], temperature) - torch.cat(tops)[rows_U]
        logprobs_U = below_top_U + torch.cat(likeliest)[rows_U]
        context.save_for_backward(logits_CV, rows_U, tokens_U, logprobs_U)
        context.temperature = temperature
        return logprobs_U

    @staticmethod
    def backward(context: Any, of_logprobs_U: Tensor) -> tuple[Tensor | None, ...]:
        logits_CV, rows_U, tokens_U, logprobs_U = context.saved_tensors
        slopes_U, of_logits_CV = of_logprobs_U / context.temperature, torch.empty_like(logits_CV)
        totals_C = slopes_U.new_zeros(len(logits_CV)).index_put_((rows_U,), slopes_U, accumulate=True)
        for part in _slices(logits_CV):
            of_logits_CV[part] = _scaled(logits_CV[part], context.temperature).softmax(1).mul_(-totals_C[part, None])
        of_logits_CV[rows_U, tokens_U] = (slopes_U - totals_C[rows_U] * logprobs_U.exp()).to(logits_CV.dtype)
        return of_logits_CV, None, None, None


def _slices(logits_CV: Tensor) -> list[slice]:
    """On a CPU, each fits in the cache."""
    rows = max((2**19 if logits_CV.is_cpu else 2**26) // logits_CV.shape[1], torch.get_num_threads())
    return [slice(start, start + rows) for start in range(0, len(logits_CV), rows)]


def _scaled(logits: Tensor, temperature: float) -> Tensor:
    return logits.float() if temperature == 1 else logits.float() / temperature


def _masks(samples: Sequence[Sample]) -> list[np.ndarray]:
    """For each trained token, the bits of those that were allowed in its place. Empty if no sample is held."""
    if (held := next((each.allowed_TV for each in samples if each.allowed_TV is not None), None)) is None:
        return []
    anything = np.full_like(held[0], 255)
    return [row for each in samples for row in ([anything] * len(each) if each.allowed_TV is None else each.allowed_TV)]
