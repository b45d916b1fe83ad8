"""Generates from a saved model, for scoring it. Nothing is trained meanwhile, so it may have all the hardware."""

import logging
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import torch

from nudgeflow.config.actions import ActionModel
from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.models.loading import load_model, skeleton
from nudgeflow.sampling.base import Completion, Engine, Request, Weights
from nudgeflow.sampling.engines import open_engine, uses_vllm
from nudgeflow.sampling.vllm.engine import VllmEngine
from nudgeflow.system.files import digest_value, read_json_lines, write_json_lines

log = logging.getLogger(__name__)

WHOLE_CARD = 0.85  # vLLM's share of a GPU that nothing else needs
# The keys of config.json in which two models of the same architecture may differ.
INCIDENTAL = {"transformers_version", "dtype", "torch_dtype", "_name_or_path", "architectures", "use_cache"}


@dataclass
class OfflineEngine:
    """Loads the model only if it has something to generate. With a `store`, it keeps what it generated."""

    model: ModelSettings
    compute: ComputeSettings
    stop_ids: frozenset[int]
    progress: Callable[[int, int], None] | None = None
    store: Path | None = None
    identity: str = ""  # a hash of everything but the requests that affects a completion
    twin: str = ""  # the identity of an equal model, whose stored completions serve too
    exact: bool = False
    keeper: "EngineKeeper | None" = None  # without one, the model is loaded for each call

    def generate(self, requests: Sequence[Request], temperature: float) -> list[Completion]:
        if self.store is None:
            return self._in_batches(requests, temperature)
        asked = [[each.context, each.max_tokens, each.seed if temperature else 0] for each in requests]
        digests = {grammar: digest_value(grammar) for grammar in {each.grammar for each in requests}}
        grammars = [digests[each.grammar] for each in requests]
        names = (digest_value([each, temperature, asked, grammars]) for each in (self.identity, self.twin))
        path, twins = (self.store / f"{name}.jsonl" for name in names)
        if not path.exists() and self.twin and twins.exists():
            write_json_lines(path, read_json_lines(twins))
        elif not path.exists():
            write_json_lines(path, map(astuple, self._in_batches(requests, temperature)))
        return [Completion(*fields) for fields in read_json_lines(path)]

    def load_weights(self, policy: Weights) -> None:
        raise NotImplementedError("A saved model keeps its weights.")

    def release_memory(self) -> None: ...

    def close(self) -> None: ...

    def _in_batches(self, requests: Sequence[Request], temperature: float) -> list[Completion]:
        order = sorted(range(len(requests)), key=lambda index: len(requests[index].prompt))
        size = 4096 if pick_hardware(self.compute).device.type == "cuda" else 512
        done: dict[int, Completion] = {}
        with nullcontext(self.keeper) if self.keeper else closing(EngineKeeper()) as keeper:
            engine = keeper.engine(self.model, self.compute, self.stop_ids)
            for start in range(0, len(order), size):
                rows = order[start : start + size]
                done.update(zip(rows, engine.generate([requests[row] for row in rows], temperature), strict=True))
                if self.progress:
                    self.progress(len(done), len(order))
            keeper.pause()
        return [done[index] for index in range(len(requests))]


class EngineKeeper:
    """Keeps the last model's engine for its next set of problems."""

    def __init__(self, whole_card: bool = False, served: ModelSettings | None = None) -> None:
        """`whole_card` is for when no grader needs the GPU. `served` is the model that `engine.url` was started on."""
        self.whole_card, self.served = whole_card, served
        self._open: tuple[object, Engine] | None = None

    def engine(self, model: ModelSettings, compute: ComputeSettings, stop_ids: frozenset[int]) -> Engine:
        if not self._open or self._open[0] != (model, compute, stop_ids):
            self.close()
            engine = _at_url(model, self.served, compute, stop_ids)
            engine = engine or self._start(model, compute.without_server(), stop_ids)
            self._open = (model, compute, stop_ids), engine
        return self._open[1]

    def pause(self) -> None:
        """Leave the memory to the grader, if it needs any."""
        if self.whole_card or not self._open:
            return
        if isinstance(self._open[1], VllmEngine):
            self._open[1].release_memory()
        elif torch.cuda.is_available():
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
    """A saved model as `Weights`, to be sent to a running server."""

    model: ModelSettings
    dtype: torch.dtype

    def save(self, folder: Path, for_sampling: bool = False) -> None:
        if files := list(Path(self.model.name).glob("model*.safetensors*")):
            for file in files:
                shutil.copyfile(file, folder / file.name)
        else:
            load_model(self.model, self.dtype).save_pretrained(folder)


def _at_url(
    model: ModelSettings, served: ModelSettings | None, compute: ComputeSettings, stop_ids: frozenset[int]
) -> Engine | None:
    """The servers at `engine.url` with this model's weights, if they run its architecture in the right precision."""
    if not compute.engine.url or compute.engine.transfer == "nccl" or served is None or isinstance(model, ActionModel):
        return None
    dtype = pick_hardware(compute).dtype
    with ExitStack() as resources:
        engine = resources.enter_context(closing(VllmEngine(model, compute, stop_ids)))
        theirs = [client.model_config() for client in engine.clients]
        alike = _same_architecture(*(skeleton(each).config.to_dict() for each in (served, model)))
        if alike and all(each.get("dtype") == str(dtype) and not each.get("quantization") for each in theirs):
            saved: Any = _Saved(model, dtype)
            engine.load_weights(saved)
            resources.pop_all()
            return engine
    log.warning("The server at compute.engine.url does not run %s in %s, so it is scored here.", model.name, dtype)
    return None


def _same_architecture(theirs: Any, ours: Any) -> bool:
    if not (isinstance(theirs, dict) and isinstance(ours, dict)):
        return bool(theirs == ours)
    return all(_same_architecture(theirs[key], ours[key]) for key in theirs.keys() & ours.keys() - INCIDENTAL)
