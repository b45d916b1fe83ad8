"""Mends vLLM's reload on a CPU. It is copied to where vLLM's interpreter finds it, and imports nothing of ours."""

from typing import Any

from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        super().reload_weights(*args, **kwargs)
        self._repack_head()

    def finish_weight_update(self) -> None:
        super().finish_weight_update()
        self._repack_head()

    def _repack_head(self) -> None:
        """A head that is tied to the embeddings multiplies by a packed copy of them, which vLLM leaves stale."""
        for layer in self.get_model().modules():
            if isinstance(layer, ParallelLMHead):
                layer.quant_method.process_weights_after_loading(layer)
