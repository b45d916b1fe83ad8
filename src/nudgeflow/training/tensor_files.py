"""Writes and reads sharded tensors with torch.distributed.checkpoint, as safetensors files that any ranks can read."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from nudgeflow.models.world import World

FILE_BYTES = 2**28  # of one rank's file, which is built in memory


def local_part(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that FSDP may have sharded. It shares the tensor's memory."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def write_tensors(tensors: dict[str, Tensor], folder: Path, world: World) -> None:
    import torch.distributed.checkpoint as dcp

    ends = accumulate(tensor.nbytes // world.size for tensor in tensors.values())
    files = {name: 1 + end // FILE_BYTES for name, end in zip(tensors, ends, strict=True)}
    writer = dcp.HuggingFaceStorageWriter(str(folder), files, save_distributed=True)
    with _plain_errors():
        dcp.save(tensors, storage_writer=writer, process_group=world.group, no_dist=not world.sharded)


def files_written(folder: Path, world: World) -> list[Path]:
    """By this rank."""
    return sorted(folder.glob(f"shard-{world.rank + 1:05d}-*"))


def read_tensors(tensors: dict[str, Tensor], folder: Path, world: World) -> None:
    import torch.distributed.checkpoint as dcp

    reader = dcp.HuggingFaceStorageReader(str(folder))
    with _plain_errors():
        dcp.load(tensors, storage_reader=reader, process_group=world.group, no_dist=not world.sharded)


def read_format_1(tensors: dict[str, Tensor], folder: Path, ranks: int, world: World) -> None:
    """There, each rank wrote a file of its own parts. FSDP cuts a tensor's first dimension as `torch.chunk` does."""
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(folder / f"tensors-{rank}.safetensors", "pt")) for rank in range(ranks)]
        names = set(files[0].keys())
        for name, tensor in tensors.items():
            stored = name if name in names else name.replace(".language_model.", ".")  # loaded without its tower
            full = files[0].get_tensor(stored)
            if full.shape != tensor.shape:  # otherwise each rank had all of it, as of the value head
                full = torch.cat([file.get_tensor(stored) for file in files]).view(tensor.shape)
            if (own := local_part(tensor)).shape == tensor.shape:
                own.copy_(full)
            elif own.numel():
                own.copy_(full.chunk(world.size)[world.rank])


@contextmanager
def _plain_errors() -> Iterator[None]:
    """torch wraps each rank's error in one that is no Exception, and would hide a full disk."""
    from torch.distributed.checkpoint import CheckpointException

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None
