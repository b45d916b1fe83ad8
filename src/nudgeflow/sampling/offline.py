"""Generates from a saved model, whose weights never change."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import astuple, dataclass
from pathlib import Path

from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.sampling.base import Completion, Request, Weights
from nudgeflow.sampling.engines import open_engine
from nudgeflow.system.files import digest_value, read_json_lines, write_json_lines


@dataclass
class OfflineEngine:
    """Holds the model only while it generates, which leaves the memory to a grader. It can keep what it generated."""

    model: ModelSettings
    compute: ComputeSettings
    stop_ids: frozenset[int]
    progress: Callable[[int, int], None] | None = None
    store: Path | None = None
    identity: str = ""  # of all besides the requests that shapes a completion
    exact: bool = False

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
        stride = 4096 if pick_hardware(self.compute).device.type == "cuda" else 128
        done: dict[int, Completion] = {}
        with closing(open_engine(self.model, self.compute.without_server(), self.stop_ids)) as engine:
            for start in range(0, len(order), stride):
                rows = order[start : start + stride]
                done.update(zip(rows, engine.generate([requests[row] for row in rows], temperature), strict=True))
                if self.progress:
                    self.progress(len(done), len(order))
        return [done[index] for index in range(len(requests))]
