"""RRL's store of promising prefixes: a few for each problem, each with a count of its replays."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np


class StoredPrefix(TypedDict):
    tokens: list[int]
    tries: int


class ReplayBuffer:
    def __init__(self, entries: dict[str, list[StoredPrefix]], size: int) -> None:
        self.entries = entries  # by problem id, oldest first
        self.size = size

    def add(self, problem: str, tokens: Sequence[int]) -> None:
        """A full buffer evicts the prefix that failed most often; among equals, the oldest."""
        entries = self.entries.setdefault(problem, [])
        if any(entry["tokens"] == list(tokens) for entry in entries):
            return
        if len(entries) >= self.size:
            entries.remove(max(entries, key=lambda entry: entry["tries"]))
        entries.append({"tokens": list(tokens), "tries": 0})

    def draw(self, problem: str, least_tried: bool, rng: np.random.Generator) -> list[int]:
        entries = self.entries[problem]
        if least_tried:
            fewest = min(entry["tries"] for entry in entries)
            entries = [entry for entry in entries if entry["tries"] == fewest]
        entry = entries[rng.integers(len(entries))]
        entry["tries"] += 1
        return entry["tokens"]

    def retire(self, problem: str, tokens: Sequence[int]) -> None:
        """The exit rule: a prefix that has been solved leaves."""
        remaining = [entry for entry in self.entries.pop(problem, []) if entry["tokens"] != list(tokens)]
        if remaining:
            self.entries[problem] = remaining

    def __contains__(self, problem: str) -> bool:
        return problem in self.entries

    def __len__(self) -> int:
        return sum(map(len, self.entries.values()))
