"""The ranks of a torchrun job. Every rank holds the same rollouts and state; only the work is divided."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    sharded: bool = False  # started by torchrun, with however many ranks

    @classmethod
    def join(cls, device: torch.device) -> "World":
        if dist.is_torchelastic_launched() and not dist.is_initialized():
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, timeout=timedelta(hours=2))  # long enough for another rank's rollouts
        return cls.current()

    @classmethod
    def current(cls) -> "World":
        return cls(dist.get_rank(), dist.get_world_size(), sharded=True) if dist.is_initialized() else cls()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: Item) -> list[Item]:
        """Every rank's value. Also a barrier."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def from_main(self, value: Item) -> Item:
        return self.gather(value)[0]

    def barrier(self) -> None:
        self.gather(None)

    def portion(self, items: Sequence[Item], rank: int | None = None) -> Sequence[Item]:
        """A rank's run of neighbouring items, which keeps a group together where it can."""
        rank = self.rank if rank is None else rank
        return items[len(items) * rank // self.size : len(items) * (rank + 1) // self.size]

    def share(self, work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]) -> list[Result]:
        """`work(items)`, with each rank doing its portion."""
        own = self.portion(items)
        return [result for part in self.gather(work(own) if own else []) for result in part]
