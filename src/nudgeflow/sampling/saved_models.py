"""Opens an engine on a saved model, for scoring it. Nothing is trained meanwhile, so it may have all the hardware."""

import json
import logging
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.models.loading import load_model
from nudgeflow.models.size import skeleton
from nudgeflow.sampling.base import Engine
from nudgeflow.sampling.engines import open_engine, uses_vllm
from nudgeflow.sampling.vllm.engine import VllmEngine

log = logging.getLogger(__name__)

WHOLE_CARD = 0.85
# Where a saved model and a server's may differ, though they are one architecture.
INCIDENTAL = {"transformers_version", "dtype", "torch_dtype", "_name_or_path", "architectures", "use_cache"}


class EngineKeeper:
    """Keeps the last model's engine for its next set of problems. `whole_card` is for when no grader needs the GPU."""

    def __init__(self, whole_card: bool = False) -> None:
        self.whole_card = whole_card
        self._open: tuple[object, Engine] | None = None

    def engine(self, model: ModelSettings, compute: ComputeSettings, stop_ids: frozenset[int]) -> Engine:
        if not self._open or self._open[0] != (model, compute, stop_ids):
            self.close()
            engine = _at_url(model, compute, stop_ids) or self._start(model, compute.without_server(), stop_ids)
            self._open = (model, compute, stop_ids), engine
        return self._open[1]

    def pause(self) -> None:
        """Leave the memory to the grader, if it needs any."""
        if self.whole_card or not self._open:
            return
        if isinstance(self._open[1], VllmEngine):
            self._open[1].rest()
        else:
            self.close()

    def close(self) -> None:
        if self._open:
            self._open[1].close()
        self._open = None

    def _start(self, model: ModelSettings, compute: ComputeSettings, stop_ids: frozenset[int]) -> Engine:
        if pick_hardware(compute).device.type != "cuda" or not uses_vllm(compute):
            return open_engine(model, compute, stop_ids)
        share = max(compute.engine.memory_share, WHOLE_CARD * self.whole_card)
        compute = compute.model_copy(update={"engine": compute.engine.model_copy(update={"memory_share": share})})
        replicas = min(compute.processes, torch.cuda.device_count()) // compute.engine.tensor_parallel
        return open_engine(model, compute, stop_ids, replicas=max(replicas, 1))


@dataclass(frozen=True)
class _Saved:
    model: ModelSettings
    dtype: torch.dtype

    def save(self, folder: Path, for_sampling: bool = False) -> None:
        if files := list(Path(self.model.name).glob("model*.safetensors*")):
            for file in files:
                shutil.copyfile(file, folder / file.name)
        else:
            load_model(self.model, self.dtype).save_pretrained(folder)


def _at_url(model: ModelSettings, compute: ComputeSettings, stop_ids: frozenset[int]) -> Engine | None:
    """The servers at `engine.url` with this model's weights, if they run its architecture in the right precision."""
    if not compute.engine.url or compute.engine.transfer == "nccl":
        return None
    engine, dtype = VllmEngine(model, compute, stop_ids), pick_hardware(compute).dtype
    try:
        if all(_runs(client.model_config(), skeleton(model).config, dtype) for client in engine.clients):
            saved: Any = _Saved(model, dtype)
            engine.load_weights(saved)
            return engine
    except BaseException:
        engine.close()
        raise
    log.warning("The server at compute.engine.url does not run %s in %s, so it is scored here.", model.name, dtype)
    engine.close()
    return None


def _runs(served: dict[str, Any], config: Any, dtype: torch.dtype) -> bool:
    """vLLM describes its config as text: the class's name, then JSON."""
    text = str(served.get("hf_config"))
    if str(served.get("dtype")) != str(dtype) or served.get("quantization") or "{" not in text:
        return False
    return _agree(json.loads(text[text.index("{") :]), json.loads(config.to_json_string()))


def _agree(theirs: Any, ours: Any) -> bool:
    """In all that both state. Versions of transformers differ in the defaults that they write."""
    if not (isinstance(theirs, dict) and isinstance(ours, dict)):
        return bool(theirs == ours)
    return all(_agree(theirs[key], ours[key]) for key in theirs.keys() & ours.keys() - INCIDENTAL)
