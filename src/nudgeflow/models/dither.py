"""Lets a forward pass in bfloat16 see updates that are smaller than its rounding.

Weights that were stored in bfloat16 all lie in the middle of their rounding intervals. The pass reads them rounded, so
it sees no change until one has moved half an interval, and meanwhile the optimiser keeps pushing. From a random place
in its interval, a weight crosses the edge with a chance in proportion to its update, which is right on average.
"""

import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

_HALF_INTERVAL = 2**15  # bfloat16 drops the last 16 bits of a float32
_CHUNK = 2**24  # bounds the memory that the noise takes


@torch.no_grad()
def dither(weights: Mapping[str, Tensor], rank: int = 0) -> None:
    """Changes float32 weights in place, but not what they round to. Those with more digits are spread already."""
    for name, weight in weights.items():
        own = weight.to_local() if hasattr(weight, "to_local") else weight
        # Autocast leaves norms in float32.
        if own.dtype != torch.float32 or own.ndim < 2 or not own.numel() or not (own == own.bfloat16()).all():
            continue
        generator = torch.Generator(own.device).manual_seed(zlib.crc32(f"{name} {rank}".encode()))
        for rows in own.split(max(_CHUNK // own[0].numel(), 1)):
            noise = torch.empty_like(rows, dtype=torch.int32)
            noise.random_(1 - _HALF_INTERVAL, _HALF_INTERVAL, generator=generator)
            rows.view(torch.int32).add_(noise.masked_fill_(rows == 0, 0))
