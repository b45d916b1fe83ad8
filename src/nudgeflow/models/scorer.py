"""Scores the trained tokens of samples, applying the head only there, a chunk at a time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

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
            chunks = features_NH.index_select(0, index(nodes)).split(self.chunk)
            columns, order, masks = [], [], _masks(samples)
            for start, chunk_CH in zip(range(0, len(nodes), self.chunk), chunks, strict=True):
                wanted = np.flatnonzero((rank_S >= start) & (rank_S < start + self.chunk))
                uses = first_use[start : start + self.chunk]
                others = [(each, rows[index(at[uses])]) for each, (rows, at) in zip(divergences, theirs, strict=True)]
                rows, tokens = index(rank_S[wanted] - start), index(token_S[wanted])
                arguments = chunk_CH, rows, tokens, temperature, others, masks and [masks[use] for use in uses]
                # The backward pass starts with the last chunk, and recomputes the others: one is alive at a time.
                keep = chunk_CH is chunks[-1] or not torch.is_grad_enabled()
                columns.append(
                    self._head(*arguments) if keep else checkpoint(self._head, *arguments, use_reentrant=False)
                )
                order.append(wanted)
        in_order = index(np.argsort(np.concatenate(order)))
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
        logits_CV = self.network.head(features_CH)
        if masks:
            allowed_CV = torch.from_numpy(np.unpackbits(np.stack(masks), axis=1, count=logits_CV.shape[1]).view(bool))
            logits_CV = logits_CV.masked_fill(~allowed_CV.to(logits_CV.device), -torch.inf)
        own_CV = tempered(logits_CV, temperature)
        columns = [own_CV.flatten().index_select(0, rows * own_CV.shape[1] + tokens)]
        for (other, _, measure), their_features_CH in others:
            # One tokenizer may come with output layers padded to different sizes.
            their_CV = tempered(other.network.head(their_features_CH)[:, : own_CV.shape[1]], temperature)
            columns.append(measure(their_CV, own_CV[:, : their_CV.shape[1]]).index_select(0, rows))
        return torch.stack(columns, dim=1)


def _masks(samples: Sequence[Sample]) -> list[np.ndarray]:
    """For each trained token, the bits of those that were allowed in its place. Empty if no sample is held."""
    if (held := next((each.allowed_TV for each in samples if each.allowed_TV is not None), None)) is None:
        return []
    anything = np.full_like(held[0], 255)
    return [row for each in samples for row in ([anything] * len(each) if each.allowed_TV is None else each.allowed_TV)]
