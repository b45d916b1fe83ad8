"""The rows that a version was trained and judged on, stored with it so that later runs need only the registry."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

from nudgeflow.feedback.records import LEARNT
from nudgeflow.problem import Problem, as_rows, from_rows, read_problems
from nudgeflow.rewards.labels import label_key
from nudgeflow.system.files import digest_value, read_json, write_json
from nudgeflow.tracking.registry import LINEAGE, Registry

TRAINED_ON, ROWS = "trained_on.json", "rows.json"
HASH_LENGTH = 8
PREPARED = ("train.jsonl", "sft.jsonl", "validation.jsonl", "holdout.jsonl")


class Learnt(TypedDict):
    """What a version keeps of a rated answer. It has none of its text."""

    feedback: str  # a hash of the score and the correction
    prompts: list[str]  # the ids of the rows that ask the same


def learnt_ratings(start: Path | None, feedback: Path | None = None) -> dict[str, Learnt]:
    """By answer id, all that a run's model has learnt from. The folders are the outputs of those two stages."""
    if feedback:
        return dict(read_json(feedback / LEARNT))
    return dict(read_json(start / ROWS)["ratings"]) if start else {}


def rated_prompts(ratings: Mapping[str, Learnt]) -> set[str]:
    return {prompt for each in ratings.values() for prompt in each["prompts"]}


@dataclass(frozen=True)
class VersionRows:
    trained_on: set[str]  # every id of the rows that it or its ancestors were trained on
    golds: Mapping[str, str] | None  # a hash of each row's gold, in any split. None if that is not known
    judged: Sequence[Problem]  # the rows that it was judged on
    ratings: Mapping[str, Learnt] = field(default_factory=dict)  # those that it or its ancestors learnt from

    @property
    def seen(self) -> set[str]:
        """The ids of the rows that cannot test it."""
        return self.trained_on | rated_prompts(self.ratings)

    @classmethod
    def fetch(cls, registry: Registry, run_id: str) -> "VersionRows":
        trained_on = set(registry.read(run_id, TRAINED_ON))
        if stored := registry.read_if_stored(run_id, ROWS):
            return cls(trained_on, stored["golds"], list(from_rows(stored["judged"])), stored.get("ratings", {}))
        if folder := _prepared_folder(registry, run_id):
            return cls(trained_on, gold_hashes(prepared_rows(folder)), list(read_problems(folder / "holdout.jsonl")))
        return cls(trained_on, None, [])

    def write(self, folder: Path) -> None:
        write_json(folder / TRAINED_ON, sorted(self.trained_on))
        write_json(folder / ROWS, {"golds": self.golds, "judged": list(as_rows(self.judged)), "ratings": self.ratings})

    def corrected(self, golds: Mapping[str, str]) -> set[str]:
        """The ids that have another gold now."""
        return {row for row in self.changed(golds) if golds[row][:HASH_LENGTH] != (self.golds or {})[row][:HASH_LENGTH]}

    def changed(self, golds: Mapping[str, str]) -> set[str]:
        """The ids that have another gold or another solution now."""
        return {row for row, gold in (self.golds or {}).items() if golds.get(row, gold) != gold}


def _prepared_folder(registry: Registry, run_id: str) -> Path | None:
    """Formats 1 and 2 have no record of their rows, but the workspace may still have the splits they were made from."""
    keys = [stage["key"] for stage in registry.read(run_id, LINEAGE)["stages"] if stage["name"] == "prepare"]
    return next(
        (folder for key in keys if (folder := registry.workspace.state("stages") / "prepare" / key).is_dir()), None
    )


def prepared_rows(folder: Path) -> list[Problem]:
    return [row for name in PREPARED for row in read_problems(folder / name)]


def gold_hashes(rows: Iterable[Problem]) -> dict[str, str]:
    """For each id, the hash of its gold and then that of its solution. One prompt may have several preference pairs."""
    golds, solutions = defaultdict(set), defaultdict(set)
    for row in rows:
        taught = (row.solution, row.rejected, row.reply)
        golds[row.id].add(repr(row.gold_text or row.tests or taught))
        solutions[row.id].add("" if label_key(row.solution or "") == label_key(row.gold_text) else repr(taught))
    return {row: _short_hash(golds[row]) + _short_hash(solutions[row]) for row in sorted(golds)}


def _short_hash(texts: set[str]) -> str:
    return digest_value(sorted(texts))[:HASH_LENGTH]
