"""Scores the response tokens of sequences, applying the head only there, a chunk at a time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nudgeflow.config.model import ModelSettings
from nudgeflow.models.hardware import Hardware
from nudgeflow.models.loading import load_model
from nudgeflow.models.network import Network
from nudgeflow.models.packing import Span
from nudgeflow.sampling.builtin.choice import tempered


class Comparison(NamedTuple):
    """Asks for a divergence between whole distributions: those of a frozen model, and our own."""

    other: "Scorer"
    spans: Sequence[Span]  # the same responses, after the prompts that the other model sees
    divergence: Callable[[Tensor, Tensor], Tensor]  # of the other's log-probabilities and ours


class Scores(NamedTuple):
    """One row for each scored token (S), span after span."""

    logprobs_S: Tensor
    divergences: list[Tensor]
    features_SH: Tensor | None


class Scorer(nn.Module):
    def __init__(self, network: Network, hardware: Hardware) -> None:
        super().__init__()
        self.network, self.hardware = network, hardware
        self.chunk = (2**28 if hardware.device.type == "cuda" else 2**25) // network.config.vocab_size

    @staticmethod
    def frozen(model: ModelSettings, hardware: Hardware) -> "Scorer":
        return Scorer(Network(load_model(model, hardware.dtype).to(hardware.device).requires_grad_(False)), hardware)

    def forward(
        self, spans: Sequence[Span], temperature: float, comparisons: Sequence[Comparison] = (), features: bool = False
    ) -> Scores:
        index = self.network.tensor
        with self.hardware.autocast():
            with torch.no_grad():
                theirs = [each.other.network.features(each.spans) for each in comparisons]
            features_NH, node_S = self.network.features(spans)
            token_S = np.concatenate([span.tokens[span.start :] for span in spans])
            # Responses that begin alike share nodes, and the head runs once for each.
            nodes, first_use, rank_S = np.unique(node_S, return_index=True, return_inverse=True)
            chunks = features_NH.index_select(0, index(nodes)).split(self.chunk)
            columns, order = [], []
            for start, chunk_CH in zip(range(0, len(nodes), self.chunk), chunks, strict=True):
                wanted = np.flatnonzero((rank_S >= start) & (rank_S < start + self.chunk))
                uses = first_use[start : start + self.chunk]
                others = [(each, rows[index(at[uses])]) for each, (rows, at) in zip(comparisons, theirs, strict=True)]
                arguments = chunk_CH, index(rank_S[wanted] - start), index(token_S[wanted]), temperature, others
                # The backward pass starts with the last chunk, and recomputes the others: one is alive at a time.
                keep = chunk_CH is chunks[-1] or not torch.is_grad_enabled()
                columns.append(
                    self._head(*arguments) if keep else checkpoint(self._head, *arguments, use_reentrant=False)
                )
                order.append(wanted)
        in_order = index(np.argsort(np.concatenate(order)))
        logprobs_S, *divergences = (column.index_select(0, in_order) for column in torch.cat(columns).unbind(1))
        return Scores(logprobs_S, divergences, features_NH[index(node_S)].detach() if features else None)

    def _head(
        self,
        features_CH: Tensor,
        rows: Tensor,
        tokens: Tensor,
        temperature: float,
        others: list[tuple[Comparison, Tensor]],
    ) -> Tensor:
        own_CV = tempered(self.network.head(features_CH), temperature)
        columns = [own_CV.flatten().index_select(0, rows * own_CV.shape[1] + tokens)]
        for comparison, their_features_CH in others:
            # One tokenizer may come with output layers padded to different sizes.
            their_CV = tempered(comparison.other.network.head(their_features_CH)[:, : own_CV.shape[1]], temperature)
            columns.append(comparison.divergence(their_CV, own_CV[:, : their_CV.shape[1]]).index_select(0, rows))
        return torch.stack(columns, dim=1)
