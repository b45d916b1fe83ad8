"""Packs sequences as a prefix tree, so that the tokens they share run once.

The sequences `A B C`, `A B D` and `A E` have eight tokens, and their tree five nodes:

    A ─ B ─ C        node       0  1  2  3  4
    │   └── D        token      A  B  C  D  E
    └── E            position   0  1  2  2  1        paths: [0 1 2], [0 1 3], [0 4]
                     end        5  4  3  4  5

The model runs on the nodes as one sequence. Each attends to its ancestors only, and keeps its own position. So D sees
A and B but not C, whose subtree ends before node 3, and gets the features that it would have in `A B D` alone.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from nudgeflow.models.sample import Sample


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
    samples: Sequence[Sample], budget: int, *, shared: bool, alone_above: float = math.inf, together: int = 1
) -> list[list[int]]:
    """The samples' indices, in micro-batches of at most `budget` tokens. Each run of `together` samples stays whole.

    A run above the budget, or with a sample above `alone_above`, goes alone.
    """
    runs = [list(range(start, start + together)) for start in range(0, len(samples), together)]

    def longest(run: list[int]) -> int:
        return max(len(samples[index].tokens) for index in run)

    def cost(run: list[int], batch: list[int]) -> int:
        if not shared:  # padded to the longest
            return len(run) * longest(batch[:together] or run)
        sequences = [samples[batch[-1]].tokens if batch else (), *(samples[index].tokens for index in run)]
        return sum(len(tokens) - shared_length(previous, tokens) for previous, tokens in pairwise(sequences))

    batches: list[list[int]] = []
    used = 0
    for run in sorted(runs, key=lambda run: tuple(samples[run[0]].tokens) if shared else -longest(run)):
        if longest(run) > alone_above:
            continue
        if not batches or (used := used + cost(run, batches[-1])) > budget:
            batches.append([])
            used = cost(run, [])
        batches[-1] += run
    return batches + [run for run in runs if longest(run) > alone_above]
