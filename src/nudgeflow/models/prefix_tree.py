"""Packs sequences as a prefix tree, so that the tokens they share run once, and attends over that tree.

The sequences `A B C`, `A B D` and `A E` have eight tokens, and their tree five nodes:

    A ─ B ─ C        node       0  1  2  3  4
    │   └── D        token      A  B  C  D  E
    └── E            position   0  1  2  2  1        paths: [0 1 2], [0 1 3], [0 4]
                     end        5  4  3  4  5

The model runs on the nodes as one sequence. Each attends to its ancestors only, and keeps its own position. So D sees
A and B but not C, whose subtree ends before node 3, and gets the features that it would have in `A B D` alone.

A model is handed `plan=`, which its layers pass on to `planned_attention`. `Network` has by then given each
layer its `masked_window`. Shapes: N nodes, H query heads, K key-value heads, D head width.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface

from nudgeflow.models.sample import Sample

IMPLEMENTATION = "nudgeflow_tree"
BLOCK = 128
FEW_KEYS = 384  # up to here, keeping the attention weights for the backward pass takes little memory


@dataclass(frozen=True)
class Tree:
    """N nodes in depth-first order. Node j is an ancestor of node i, or i itself, exactly if j <= i < ends[j]."""

    tokens_N: np.ndarray
    positions_N: np.ndarray
    ends_N: np.ndarray
    paths: list[np.ndarray]  # for each sequence, its nodes


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    for index, (left, right) in enumerate(zip(first, second, strict=False)):
        if left != right:
            return index
    return min(len(first), len(second))


def build_tree(sequences: Sequence[Sequence[int]]) -> Tree:
    size = sum(map(len, sequences))
    tokens, positions, ends = (np.empty(size, dtype=np.int64) for _ in range(3))
    paths = [np.empty(0, dtype=np.int64)] * len(sequences)
    previous: Sequence[int] = ()
    path, used = paths[0], 0
    # In sorted order, a sequence shares the most with the one just before it.
    for index in sorted(range(len(sequences)), key=lambda index: tuple(sequences[index])):
        sequence = sequences[index]
        shared = shared_length(previous, sequence)
        fresh = np.arange(used, used + len(sequence) - shared)
        tokens[fresh], positions[fresh] = sequence[shared:], np.arange(shared, len(sequence))
        used += len(fresh)
        paths[index] = path = np.concatenate([path[:shared], fresh])
        ends[path] = used
        previous = sequence
    return Tree(tokens[:used], positions[:used], ends[:used], paths)


def split_by_budget(
    samples: Sequence[Sample], budget: int, *, shared: bool, alone_above: float = math.inf
) -> list[list[int]]:
    """The samples' indices, in micro-batches of at most `budget` tokens. One above that or `alone_above` goes alone."""
    batches: list[list[int]] = []
    previous: Sequence[int] = ()
    used = 0
    for index in sorted(
        range(len(samples)), key=lambda i: tuple(samples[i].tokens) if shared else -len(samples[i].tokens)
    ):
        tokens = samples[index].tokens
        if len(tokens) > alone_above:
            continue
        if not batches:
            cost = budget + 1
        elif shared:
            cost = len(tokens) - shared_length(previous, tokens)
        else:
            cost = len(samples[batches[-1][0]].tokens)  # padded to the longest
        if used + cost > budget:
            batches.append([])
            used, cost = 0, len(tokens)
        batches[-1].append(index)
        used += cost
        previous = tokens
    return batches + [[index] for index, sample in enumerate(samples) if len(sample.tokens) > alone_above]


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
    """Each of C blocks of Q nodes attends to itself and to its first node's ancestors (P keys in all).

    In depth-first order no other key can be visible, so the cost grows with the tree's depth, not its size.
    """

    def __init__(self, tree: Tree, device: torch.device) -> None:
        size = len(tree.tokens_N)
        width = min(size, max(BLOCK // 4, int(tree.positions_N.max()) // 4))
        starts = np.arange(0, size, width)
        queries_CQ = np.minimum(starts[:, None] + np.arange(width), size - 1)
        keys_CP = np.full((len(starts), tree.positions_N[starts].max() + width), -1)
        for keys, start in zip(keys_CP, starts, strict=True):
            nodes = np.flatnonzero(tree.ends_N[: start + width] > start)
            keys[: len(nodes)] = nodes
        query, key = queries_CQ[:, :, None], keys_CP[:, None, :]
        visible = (key >= 0) & (key <= query) & (query < tree.ends_N[key])
        distance = np.where(visible, tree.positions_N[query] - tree.positions_N[key], -1)
        self.distance_CQP = torch.from_numpy(distance).to(device)
        self.queries = torch.from_numpy(queries_CQ.ravel()).to(device)
        self.keys = torch.from_numpy(keys_CP.clip(min=0).ravel()).to(device)
        self.masks: dict[int | None, Tensor] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        # On a CPU, the kernel's backward pass takes up to twice as long in bfloat16.
        is_widened = query.is_cpu and query.dtype == torch.bfloat16
        dtype = torch.float32 if is_widened else query.dtype
        if window not in self.masks:
            self.masks[window] = additive_mask(self.distance_CQP[:, None], window, dtype)

        def blocks(states: Tensor, nodes: Tensor) -> Tensor:
            gathered = states.transpose(0, 1).index_select(0, nodes)
            return gathered.unflatten(0, (len(self.distance_CQP), -1)).transpose(1, 2)

        query_CHQD, key_CKPD = blocks(query, self.queries).to(dtype), blocks(key, self.keys).to(dtype)
        value_CKPD, mask = blocks(value, self.keys), self.masks[window]
        with torch.autocast("cpu", enabled=False):
            if is_widened and mask.shape[-1] <= FEW_KEYS:
                output_CHQD = _attend_unfused(query_CHQD * scale, key_CKPD, value_CKPD, mask)
            else:
                output_CHQD = functional.scaled_dot_product_attention(
                    query_CHQD, key_CKPD, value_CKPD.to(dtype), attn_mask=mask, scale=scale, enable_gqa=True
                ).to(query.dtype)
        return output_CHQD.transpose(1, 2).flatten(0, 1)[: query.shape[1]]


def _attend_unfused(query_CHQD: Tensor, key_CKPD: Tensor, value_CKPD: Tensor, mask_C1QP: Tensor) -> Tensor:
    """Only the scores need float32. Weighing the values in their own precision halves the time on a CPU."""
    blocks, heads, queries, _ = query_CHQD.shape
    grouped = (blocks, key_CKPD.shape[1], heads // key_CKPD.shape[1] * queries, -1)
    scores_CHQP = (query_CHQD.reshape(grouped) @ key_CKPD.mT).view(blocks, heads, queries, -1)
    weights_CHQP = (scores_CHQP + mask_C1QP).softmax(-1).to(value_CKPD.dtype)
    return (weights_CHQP.view(grouped) @ value_CKPD).view(blocks, heads, queries, -1)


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
