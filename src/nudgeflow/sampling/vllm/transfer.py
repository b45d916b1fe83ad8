"""Sends weights to vLLM through its weight-transfer routes, with no file in between."""

import logging
import os
import socket
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from nudgeflow.errors import InputError
from nudgeflow.sampling.vllm import buckets
from nudgeflow.sampling.vllm.client import VllmClient, VllmError

log = logging.getLogger(__name__)

BUCKET_BYTES = 2**28
Batch = list[tuple[str, Tensor]]


class Sender(Protocol):
    client: VllmClient

    def send(self, batch: Batch) -> None: ...


def send_weights(senders: list[Sender], weights: Iterable[tuple[str, Tensor]]) -> None:
    """A rank with no sender calls it too, as gathering the weights takes all ranks."""
    for sender in senders:
        _start_update(sender.client)
    for batch in _batches(weights):
        for sender in senders:
            sender.send(batch)
    for sender in senders:
        sender.client.control("/finish_weight_update", {})


def _start_update(client: VllmClient) -> None:
    """An attempt that was killed may have left its update open. This one replaces every weight of that."""
    try:
        client.control("/start_weight_update")
    except VllmError as refusal:
        try:
            client.control("/finish_weight_update", {})
        except VllmError:
            raise refusal from None
        client.control("/start_weight_update")


class MemorySender:
    """To a server on this host: in the GPU's memory if the two share one, or else in a file that lives in RAM."""

    def __init__(self, client: VllmClient, descriptor: int, gpu: torch.device | None) -> None:
        self.client, self._descriptor, self._gpu = client, descriptor, gpu
        self._mapped = torch.empty(0)

    @classmethod
    def connect(cls, client: VllmClient, descriptor: int, gpu: torch.device | None) -> "MemorySender | None":
        """Tries GPU memory and then host memory with a trial bucket. None if neither works."""
        for device in dict.fromkeys([gpu, None]):
            sender = cls(client, descriptor, device)
            try:
                with sender._bucket([("trial", torch.arange(999))]) as trial:
                    client.control("/init_weight_transfer_engine", {"init_info": trial})
            except (InputError, OSError, RuntimeError, VllmError) as error:
                log.warning("Weights cannot reach vLLM in %s memory: %s", "GPU" if device else "host", error)
            else:
                return sender
        return None

    def send(self, batch: Batch) -> None:
        with self._bucket(batch) as described:
            self.client.control("/update_weights", {"update_info": described})

    @contextmanager
    def _bucket(self, batch: Batch) -> Iterator[dict[str, Any]]:
        """The description of a bucket, which holds the batch for as long as the block lasts."""
        contents = [[name, _dtype_name(tensor), list(tensor.shape)] for name, tensor in batch]
        size = sum(buckets.aligned(tensor.nbytes) for _, tensor in batch)
        bucket = torch.empty(size, dtype=torch.uint8, device=self._gpu) if self._gpu else self._in_ram(size)
        for (_, place), (_, tensor) in zip(buckets.views(bucket, contents), batch, strict=True):
            place.copy_(tensor)
        checksum = buckets.checksum(bucket)  # reading it waits for the copies
        handle = buckets.cuda_handle(bucket) if self._gpu else None
        yield {"size": size, "checksum": checksum, "contents": contents, "cuda_handle": handle}

    def _in_ram(self, size: int) -> Tensor:
        if len(self._mapped) < size:
            os.ftruncate(self._descriptor, max(size, os.fstat(self._descriptor).st_size))
            self._mapped = torch.from_file(f"/proc/self/fd/{self._descriptor}", True, size, dtype=torch.uint8)
        return self._mapped[:size]


class NcclSender:
    """To a server on other GPUs, which was started with vLLM's `nccl` backend."""

    def __init__(self, client: VllmClient, address: str, device: torch.device) -> None:
        if device.type != "cuda":
            raise InputError("compute.engine.transfer is nccl, which needs GPUs. Set it to auto.")
        try:
            from vllm.distributed.weight_transfer.nccl_common import trainer_init
        except ImportError as error:
            raise InputError("compute.engine.transfer is nccl, which needs the `vllm` extra here too.") from error
        self.client, self._device = client, device
        with socket.create_server((address, 0)) as probe:
            group: dict[str, Any] = {"master_address": address, "master_port": probe.getsockname()[1]}
        group["world_size"] = 1 + client.http.get("/get_world_size").raise_for_status().json()["world_size"]
        with self._meanwhile("/init_weight_transfer_engine", {"init_info": group | {"rank_offset": 1}}):
            self._group = trainer_init(group)

    def send(self, batch: Batch) -> None:
        names, tensors = zip(*batch, strict=True)
        shapes, dtypes = [list(each.shape) for each in tensors], list(map(_dtype_name, tensors))
        with self._meanwhile(
            "/update_weights", {"update_info": {"names": names, "dtype_names": dtypes, "shapes": shapes}}
        ):
            for tensor in tensors:
                self._group.broadcast(tensor.to(self._device).contiguous(), src=0, stream=torch.cuda.current_stream())

    @contextmanager
    def _meanwhile(self, route: str, body: dict[str, Any]) -> Iterator[None]:
        """The server answers only when this side has done its part of the collective."""
        with ThreadPoolExecutor(1) as thread:
            reply = thread.submit(self.client.control, route, body)
            yield
            reply.result()


def _batches(weights: Iterable[tuple[str, Tensor]]) -> Iterator[Batch]:
    batch, size = Batch(), 0
    for name, tensor in weights:
        if batch and size + tensor.nbytes > BUCKET_BYTES:
            yield batch
            batch, size = [], 0
        batch.append((name, tensor))
        size += tensor.nbytes
    yield batch


def _dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
