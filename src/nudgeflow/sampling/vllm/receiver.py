"""A backend for vLLM's weight transfer that reads buckets. It runs in vLLM's workers, and imports nothing of ours."""

import os
from dataclasses import dataclass
from typing import Any

import torch
import vllm_buckets as buckets
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload


@dataclass
class Bucket:
    size: int
    checksum: int
    contents: list[Any]
    cuda_handle: list[Any] | None


class Receiver(WeightTransferEngine):
    init_info_cls = update_info_cls = Bucket
    _mapped = torch.empty(0)

    def init_transfer_engine(self, init_info: Bucket) -> None:
        """The trainer sends a trial bucket, to learn whether this way works."""
        self._open(init_info)

    def start_weight_update(self) -> None:
        self._awaited = {name for name, _ in self.model.named_parameters()}
        initialize_layerwise_reload(self.model)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))
        if self.device.type == "cuda":  # the trainer refills the bucket once we answer
            torch.cuda.synchronize()

    def receive_weights(self, update_info: Bucket) -> None:
        # Copies, since vLLM holds a layer's tensors until it has them all.
        tensors = buckets.views(self._open(update_info), update_info.contents)
        loaded = self.model.load_weights((name, each.to(self.device, copy=True)) for name, each in tensors)
        self._awaited = set() if loaded is None else self._awaited - set(loaded)

    def finish_weight_update(self) -> None:
        finalize_layerwise_reload(self.model, self.model_config)
        if self._awaited and self.model_config.quantization is None:
            raise ValueError(f"These weights were not received: {sorted(self._awaited)[:5]}")

    def shutdown(self) -> None:
        self._mapped = torch.empty(0)

    def _open(self, bucket: Bucket) -> torch.Tensor:
        if bucket.cuda_handle:
            data = buckets.open_cuda_handle(bucket.cuda_handle, self.device)[: bucket.size]
        else:
            if len(self._mapped) < bucket.size:
                self._mapped = torch.from_file(os.environ[buckets.PATH_VARIABLE], True, bucket.size, dtype=torch.uint8)
            data = self._mapped[: bucket.size].to(self.device)
        if buckets.checksum(data) != bucket.checksum:
            raise ValueError("The weights that arrived do not have the checksum of those that were sent.")
        return data


class Extension:
    """vLLM imports a worker's extension before it loads the model, which registers the backend."""


WeightTransferEngineFactory.register_engine("nudgeflow", Receiver)
