"""Attention over a prefix tree, in which each node sees only its ancestors.

A model is handed `plan=`, which its layers pass on to `planned_attention`. `Network` has by then given each
layer its `masked_window`. Shapes: N nodes, H query heads, K key-value heads, D head width.
"""

import math
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface

from nudgeflow.models.prefix_tree import Tree

IMPLEMENTATION = "nudgeflow_tree"
BLOCK = 128
FEW_KEYS = 1024  # up to here, keeping the attention weights for the backward pass takes little memory
BAND_CELLS = 2**14  # the pairs of query and key that one more band must save, to be worth its calls


class AttentionPlan(Protocol):
    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """From [H, N, D] queries and [K, N, D] keys and values, the [N, H, D] output."""
        ...


def planned_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    plan: AttentionPlan,
    **options: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None or any(options.get(name) is not None for name in ("softcap", "s_aux")):
        raise NotImplementedError("its attention has a bias, a cap or sinks")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotation leaves these in float32
    return plan.attend(module.layer_idx, query[0], key[0], value[0], scale, module.masked_window)[None], None


AttentionInterface.register(IMPLEMENTATION, planned_attention)


def additive_mask(distance: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """From each query's distance to each key, negative where the key is no ancestor."""
    hidden = distance < 0 if window is None else (distance < 0) | (distance >= window)
    return torch.zeros_like(distance, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)


class BlockedPlan:
    """Each block of Q nodes attends to itself and to its first node's ancestors (P keys in all).

    In depth-first order no other key can be visible, so the cost grows with the tree's depth, not its size. Blocks with
    about as many keys form a band of C blocks, so that few keys are padding.
    """

    def __init__(self, tree: Tree, device: torch.device) -> None:
        size = len(tree.tokens_N)
        width = min(size, max(BLOCK // 4, int(tree.positions_N.max()) // 8))
        starts = np.arange(0, size, width)
        bands = [starts[band] for band in _bands(tree.positions_N[starts] + width, width)]
        queries, keys, distances = zip(*(_band_of_nodes(tree, band, width) for band in bands), strict=True)
        self.distances_CQP = [torch.from_numpy(each).to(device) for each in distances]
        self.queries, self.keys = (torch.from_numpy(np.concatenate(each)).to(device) for each in (queries, keys))
        self.order = torch.from_numpy(np.unique(np.concatenate(queries), return_index=True)[1]).to(device)
        self.masks: dict[int | None, list[Tensor]] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        # On a CPU, the kernel's backward pass takes up to twice as long in bfloat16.
        is_widened = query.is_cpu and query.dtype == torch.bfloat16
        dtype = torch.float32 if is_widened else query.dtype
        if window not in self.masks:
            self.masks[window] = [additive_mask(each[:, None], window, dtype) for each in self.distances_CQP]

        def banded(states: Tensor, nodes: Tensor, axis: int) -> list[Tensor]:
            shapes = [(len(each), each.shape[axis]) for each in self.distances_CQP]
            parts = states.transpose(0, 1).index_select(0, nodes).split(list(map(math.prod, shapes)))
            return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]

        bands = banded(query, self.queries, 1), banded(key, self.keys, 2), banded(value, self.keys, 2)
        outputs = []
        with torch.autocast("cpu", enabled=False):
            for *states, mask in zip(*bands, self.masks[window], strict=True):
                if is_widened and mask.shape[-1] <= FEW_KEYS:
                    output_CHQD = _UnfusedAttention.apply(*states, mask, scale)
                else:
                    query_CHQD, key_CKPD, value_CKPD = (each.to(dtype) for each in states)
                    output_CHQD = functional.scaled_dot_product_attention(
                        query_CHQD, key_CKPD, value_CKPD, attn_mask=mask, scale=scale, enable_gqa=True
                    ).to(query.dtype)
                outputs.append(output_CHQD.transpose(1, 2).flatten(0, 1))
        return outputs[0][: query.shape[1]] if len(outputs) == 1 else torch.cat(outputs).index_select(0, self.order)


def _bands(counts: np.ndarray, width: int) -> list[list[int]]:
    """The blocks of each band, in their own order, from each block's number of keys."""
    bands: list[list[int]] = []
    for done, block in enumerate(np.argsort(-counts, kind="stable")):
        padding = counts[bands[-1][0]] - counts[block] if bands else math.inf
        if padding > counts[block] / 3 and padding * width * (len(counts) - done) >= BAND_CELLS:
            bands.append([])
        bands[-1].append(block)
    return list(map(sorted, bands))


def _band_of_nodes(tree: Tree, starts_C: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The blocks' queries and keys, padded and flat, and each query's distance to each of its block's keys."""
    queries_CQ = np.minimum(starts_C[:, None] + np.arange(width), len(tree.tokens_N) - 1)
    keys_CP = np.full((len(starts_C), tree.positions_N[starts_C].max() + width), -1)
    for keys, start in zip(keys_CP, starts_C, strict=True):
        nodes = np.flatnonzero(tree.ends_N[: start + width] > start)
        keys[: len(nodes)] = nodes
    query, key = queries_CQ[:, :, None], keys_CP[:, None, :]
    visible = (key >= 0) & (key <= query) & (query < tree.ends_N[key])
    distance_CQP = np.where(visible, tree.positions_N[query] - tree.positions_N[key], -1)
    return queries_CQ.ravel(), keys_CP.clip(min=0).ravel(), distance_CQP


class _UnfusedAttention(torch.autograd.Function):
    """For bfloat16 on a CPU. Only the scores need float32, whose products take several times as long."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, mask_C1QP: Tensor, scale: float) -> Tensor:
        context.shape, context.scale, (blocks, heads, queries, _) = query.shape, scale, query.shape
        # All queries that read one head's keys go in one matrix, of G rows.
        query_CKGD = query.reshape(blocks, key.shape[1], -1, query.shape[-1])
        key_CKPD, value_CKPD = key.contiguous(), value.contiguous()
        scores_CKGP = query_CKGD.float().mul_(scale) @ key_CKPD.float().mT
        scores_CKGP.view(blocks, heads, queries, -1).add_(mask_C1QP)
        weights_CKGP = scores_CKGP.softmax(-1).to(value.dtype)
        context.save_for_backward(query_CKGD, key_CKPD, value_CKPD, weights_CKGP)
        return (weights_CKGP @ value_CKPD).view(blocks, heads, queries, -1)

    @staticmethod
    def backward(context: Any, of_output: Tensor) -> tuple[Tensor | None, ...]:
        query_CKGD, key_CKPD, value_CKPD, weights_CKGP = context.saved_tensors
        of_output = of_output.reshape(*query_CKGD.shape[:3], -1)
        of_weights = of_output @ value_CKPD.mT
        of_scores = torch.ops.aten._softmax_backward_data(of_weights, weights_CKGP, -1, of_weights.dtype)
        of_query, of_key = (of_scores @ key_CKPD).mul_(context.scale), (of_scores.mT @ query_CKGD).mul_(context.scale)
        return of_query.view(context.shape), of_key, weights_CKGP.mT @ of_output, None, None


class FlexPlan:
    """On CUDA: FlexAttention, which visits only the blocks of keys that hold an ancestor."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        size = len(tree.tokens_N)
        self.padding = max(-size % BLOCK, 2 * BLOCK - size)  # a single block would compile a kernel of its own
        ends = np.concatenate([tree.ends_N, size + 1 + np.arange(self.padding)])
        self.ends_N = torch.from_numpy(ends).to(device, torch.int32)
        self.positions_N = torch.from_numpy(np.pad(tree.positions_N, (0, self.padding))).to(device, torch.int32)
        self.depth = int(tree.positions_N.max()) + 1
        self.masks: dict[int | None, Any] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        if window not in self.masks:
            self.masks[window] = self._block_mask(window if window and window < self.depth else None)
        padded = [functional.pad(states, (0, 0, 0, self.padding)).contiguous()[None] for states in (query, key, value)]
        output = _compiled_flex()(*padded, block_mask=self.masks[window], scale=scale, enable_gqa=True)
        return output[0, :, : query.shape[1]].transpose(0, 1)

    def _block_mask(self, window: int | None) -> Any:
        from torch.nn.attention.flex_attention import BlockMask

        ends, positions = self.ends_N, self.positions_N

        def is_ancestor(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            visible = (key <= query) & (query < ends[key])
            return visible if window is None else visible & (positions[query] - positions[key] < window)

        def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
            order = blocks.int().argsort(dim=1, descending=True, stable=True)
            return blocks.sum(1).int()[None, None], order.int()[None, None]

        earliest, latest = ends.view(-1, BLOCK).aminmax(dim=1)
        starts = torch.arange(len(latest), device=ends.device) * BLOCK
        touched = (starts <= starts[:, None]) & (latest > starts[:, None])
        full = (starts < starts[:, None]) & (earliest >= starts[:, None] + BLOCK) & (window is None)
        return BlockMask.from_kv_blocks(*listed(touched & ~full), *listed(full), BLOCK, is_ancestor)


@cache
def _compiled_flex() -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, dynamic=True)
