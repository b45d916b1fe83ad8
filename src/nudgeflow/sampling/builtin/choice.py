"""Picks next tokens by inverting the cumulative distribution.

Each request brings its own uniform numbers, so what it samples does not depend on the others in its batch.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nudgeflow.errors import FatalError
from nudgeflow.sampling.base import Request


def draw_uniforms(request: Request) -> np.ndarray:
    return np.random.default_rng(request.seed).random(request.max_tokens, dtype=np.float32)


def pick(logprobs_NV: Tensor, nodes: Sequence[int], uniforms: Sequence[float] | None) -> Tensor:
    """A token for each row, from the distribution of its node: the likeliest if there are no uniforms."""
    if uniforms is None:
        return logprobs_NV.argmax(-1)[list(nodes)]
    seen: Counter[int] = Counter()
    columns = []
    for node in nodes:
        columns.append(seen[node])
        seen[node] += 1
    grid = np.zeros((len(logprobs_NV), max(seen.values())), dtype=np.float32)
    grid[nodes, columns] = uniforms
    cumulative = logprobs_NV.exp().cumsum_(-1)
    thresholds = torch.from_numpy(grid).to(cumulative.device) * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, thresholds, right=True)[list(nodes), columns]
    return tokens.clamp_(max=cumulative.shape[1] - 1)


def read_back(logprobs_NV: Tensor, nodes: Sequence[int], tokens: Tensor) -> tuple[list[int], list[float]]:
    logprobs = logprobs_NV[list(nodes), tokens].tolist()
    if np.isnan(logprobs).any():
        raise FatalError("The model's output is not finite. Its weights have diverged: lower the learning rate.")
    return tokens.tolist(), logprobs
