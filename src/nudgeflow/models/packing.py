"""Packs sequences as a prefix tree, so that tokens they share (system prompt, problem, opening) run once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Span:
    """A sequence, of which the tokens from `start` on are scored."""

    tokens: Sequence[int]
    start: int

    def __len__(self) -> int:
        return len(self.tokens) - self.start


@dataclass(frozen=True)
class Tree:
    """N nodes in depth-first order. Node j is an ancestor of node i, or i itself, exactly if j <= i < ends[j]."""

    tokens_N: np.ndarray
    positions_N: np.ndarray
    ends_N: np.ndarray
    paths: list[np.ndarray]  # for each sequence, its nodes


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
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
    spans: Sequence[Span], budget: int, *, shared: bool, alone_above: float = math.inf
) -> list[list[int]]:
    """The spans' indices, in micro-batches of at most `budget` tokens. One above that or `alone_above` goes alone."""
    batches: list[list[int]] = []
    previous: Sequence[int] = ()
    used = 0
    for index in sorted(range(len(spans)), key=lambda i: tuple(spans[i].tokens) if shared else -len(spans[i].tokens)):
        tokens = spans[index].tokens
        if len(tokens) > alone_above:
            continue
        if not batches:
            cost = budget + 1
        elif shared:
            cost = len(tokens) - shared_length(previous, tokens)
        else:
            cost = len(spans[batches[-1][0]].tokens)  # padded to the longest
        if used + cost > budget:
            batches.append([])
            used, cost = 0, len(tokens)
        batches[-1].append(index)
        used += cost
        previous = tokens
    return batches + [[index] for index, span in enumerate(spans) if len(span.tokens) > alone_above]
