"""The ranks of a torchrun job, and how they exchange Python values."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from itertools import accumulate
from typing import Any, TypeVar

import torch
import torch.distributed as dist

Item = TypeVar("Item")

TIMEOUT = timedelta(hours=2)  # long enough for another rank's rollouts


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    sharded: bool = False  # started by torchrun, with however many ranks
    group: Any = field(default=None, compare=False)  # of torch.distributed; None is its default one

    @classmethod
    def join(cls, device: torch.device) -> "World":
        if dist.is_torchelastic_launched() and not dist.is_initialized():
            dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=TIMEOUT)
        return cls.current()

    @classmethod
    def current(cls) -> "World":
        return cls(dist.get_rank(), dist.get_world_size(), sharded=True) if dist.is_initialized() else cls()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def for_another_thread(self) -> "World":
        """The same ranks on a connection of their own, as two threads' collectives must not interleave."""
        return replace(self, group=dist.new_group(backend="gloo", timeout=TIMEOUT)) if self.sharded else self

    def gather(self, value: Item) -> list[Item]:
        """Every rank's value. Also a barrier."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def concatenate(self, items: list[Item]) -> list[Item]:
        """On rank 0, the items of all ranks in their order. The other ranks get none."""
        parts: list[Any] = [items] * self.size if self.is_main else []
        if self.size > 1:
            dist.gather_object(items, parts or None, 0, self.group)
        return [item for part in parts for item in part]

    def from_main(self, value: Item) -> Item:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, 0, self.group)
        return box[0]

    def scatter(self, parts: Sequence[Item]) -> Item:
        """This rank's one of the parts that rank 0 gives."""
        box: list[Any] = [parts[0] if self.is_main else None]
        if self.size > 1:
            dist.scatter_object_list(box, list(parts) if self.is_main else None, 0, self.group)
        return box[0]

    def barrier(self) -> None:
        self.gather(None)

    def balance(self, costs: Sequence[int]) -> list[list[int]]:
        """Each rank's run of neighbouring indices. No run's cost is further from an equal share than one item's."""
        runs: list[list[int]] = [[] for _ in range(self.size)]
        total = sum(costs) or 1
        for index, (cost, end) in enumerate(zip(costs, accumulate(costs), strict=True)):
            runs[min(int((end - cost / 2) * self.size / total), self.size - 1)].append(index)
        return runs
