"""A bucket is a run of bytes in memory that the trainer and vLLM share, holding some of the weights.

Both sides use this file. It is copied to where vLLM's interpreter finds it, and imports nothing of ours.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

ALIGNMENT = 4096
PATH_VARIABLE = "NUDGEFLOW_BUCKET"  # set when the server starts, so that no request can name a file


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def checksum(bucket: Tensor) -> int:
    """Each block's sum is weighted by its place. It runs where the bytes are, and overflows alike everywhere."""
    sums = bucket.view(torch.int64).view(-1, ALIGNMENT // 8).sum(1)
    return int((sums * torch.arange(1, 2 * len(sums), 2, device=sums.device)).sum())


def views(bucket: Tensor, contents: list[Any]) -> Iterator[tuple[str, Tensor]]:
    """`contents` has each tensor's name, dtype and shape."""
    start = 0
    for name, dtype_name, shape in contents:
        dtype = getattr(torch, dtype_name)
        size = torch.Size(shape).numel() * dtype.itemsize
        yield name, bucket[start : start + size].view(dtype).view(shape)
        start += aligned(size)


def cuda_handle(bucket: Tensor) -> list[Any]:
    """As JSON. vLLM's own IPC backend wants a pickle, which it would load on a route that no key guards."""
    _, *handle = bucket.untyped_storage()._share_cuda_()
    return [each.hex() if isinstance(each, bytes) else each for each in handle]


def open_cuda_handle(handle: list[Any], device: torch.device) -> Tensor:
    parts = [bytes.fromhex(each) if isinstance(each, str) else each for each in handle]
    storage = torch.UntypedStorage._new_shared_cuda(device.index, *parts)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
