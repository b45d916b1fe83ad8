"""Generates from a saved model, whose weights never change."""

from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import astuple, dataclass
from pathlib import Path

from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.sampling.base import Completion, Request, Weights
from nudgeflow.sampling.saved_models import EngineKeeper
from nudgeflow.system.files import digest_value, read_json_lines, write_json_lines


@dataclass
class OfflineEngine:
    """Loads the model only if it has something to generate. With a `store`, it keeps what it generated."""

    model: ModelSettings
    compute: ComputeSettings
    stop_ids: frozenset[int]
    progress: Callable[[int, int], None] | None = None
    store: Path | None = None
    identity: str = ""  # of all besides the requests that shapes a completion
    exact: bool = False
    keeper: EngineKeeper | None = None  # without one, the model is loaded for each call

    def generate(self, requests: Sequence[Request], temperature: float) -> list[Completion]:
        if self.store is None:
            return self._in_strides(requests, temperature)
        asked = [[each.context, each.max_tokens, each.seed if temperature else 0] for each in requests]
        path = self.store / f"{digest_value([self.identity, temperature, asked])}.jsonl"
        if not path.exists():
            write_json_lines(path, map(astuple, self._in_strides(requests, temperature)))
        return [Completion(*fields) for fields in read_json_lines(path)]

    def load_weights(self, policy: Weights) -> None:
        raise NotImplementedError("A saved model keeps its weights.")

    def rest(self) -> None: ...

    def close(self) -> None: ...

    def _in_strides(self, requests: Sequence[Request], temperature: float) -> list[Completion]:
        order = sorted(range(len(requests)), key=lambda index: len(requests[index].prompt))
        stride = 4096 if pick_hardware(self.compute).device.type == "cuda" else 512
        done: dict[int, Completion] = {}
        with nullcontext(self.keeper) if self.keeper else closing(EngineKeeper()) as keeper:
            engine = keeper.engine(self.model, self.compute, self.stop_ids)
            for start in range(0, len(order), stride):
                rows = order[start : start + stride]
                done.update(zip(rows, engine.generate([requests[row] for row in rows], temperature), strict=True))
                if self.progress:
                    self.progress(len(done), len(order))
            keeper.pause()
        return [done[index] for index in range(len(requests))]
