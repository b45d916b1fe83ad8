"""Splits the ingested datasets. Rows of a benchmark, holdout or validation are removed from the sets after it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

from nudgeflow.config.data import DataSettings
from nudgeflow.data.corpus import Corpus
from nudgeflow.data.duplicates import DUPLICATE, NOT_FAULTS, REPLACED
from nudgeflow.data.identity import KeptSplits
from nudgeflow.data.ingest import (
    IngestedRow,
    ProblemWriter,
    entry_reject_line,
    read_entries,
    read_unusable,
    reject_line,
)
from nudgeflow.data.overlap import EvaluationSet, Prompts
from nudgeflow.data.removals import OVERLAP, REMOVALS, TOO_LONG, Removals
from nudgeflow.data.twins import Relatives, RelativesOfSet
from nudgeflow.errors import InputError
from nudgeflow.problem import Problem
from nudgeflow.system.files import write_json
from nudgeflow.system.lines import COMPRESSED
from nudgeflow.system.links import share_if_equal

TokenCounter = Callable[[Sequence[Problem]], list[int]]

BATCH_ROWS = 5000
BATCH_BYTES = 1 << 20  # tokens and n-grams take a hundred times the memory of their text
REMOVALS_IN_RESULT = 50


def split_of(problem_id: str, settings: DataSettings) -> str:
    """By content alone. The held-out splits grow from opposite ends, so that resizing one leaves the other alone."""
    position = int(problem_id, 16) / 16 ** len(problem_id)
    if position < settings.holdout_share:
        return "holdout"
    return "validation" if position >= 1 - settings.validation_share else "train"


def prepare(
    settings: DataSettings, ingested: Path, output: Path, count_tokens: TokenCounter, kept: KeptSplits | None = None
) -> dict[str, Any]:
    """Write the splits, and return their sizes, what each dataset lost by reason, and the overlap removed."""
    (output / "benchmarks").mkdir(parents=True, exist_ok=True)
    with (output / "rejects.jsonl").open("wb") as rejects:
        row_filter = _RowFilter(settings, ingested, count_tokens, rejects, kept)
        benchmarks = {
            name: row_filter.evaluation_set(
                name, row_filter.without_long(row_filter.entries([name])), output / "benchmarks"
            )
            for name in settings.benchmarks
        }
        sizes = _write_splits(settings, row_filter, output)
    row_filter.check_faults()
    _check_sizes(settings, sizes | {f"benchmark {name}": size for name, size in benchmarks.items()}, row_filter)
    removals = row_filter.removals.table()
    write_json(output / REMOVALS, removals)
    return sizes | {
        "benchmarks": benchmarks,
        "dropped": {name: dict(row_filter.dropped[name]) for name in settings.names},
        "overlap": dict(row_filter.overlap),
        "evaluation_rows_matched": {name: row_filter.rows_matched(name) for name in row_filter.overlap},
        "removals": removals[:REMOVALS_IN_RESULT],  # a list, as users' text cannot name a metric
    }


def _write_splits(settings: DataSettings, row_filter: "_RowFilter", output: Path) -> dict[str, int]:
    def rows_of(split: str) -> Iterator[IngestedRow]:
        return row_filter.without_overlap(row_filter.entries(settings.train_names, split))

    sizes = {split: row_filter.evaluation_set(split, rows_of(split), output) for split in ("holdout", "validation")}
    with ProblemWriter(output / "train.jsonl") as train, ProblemWriter(output / "sft.jsonl") as sft:
        for entry in rows_of("train"):
            train.add(entry.problem)
            if entry.problem.has_target and settings.sft in (None, entry.problem.dataset):
                sft.add(entry.problem)
        if settings.sft and settings.sft not in settings.train_names:
            solved = (entry for entry in row_filter.entries([settings.sft]) if entry.problem.has_target)
            for entry in row_filter.without_overlap(solved):
                sft.add(entry.problem)
    share_if_equal(output / f"train.jsonl{COMPRESSED}", output / f"sft.jsonl{COMPRESSED}")
    return sizes | {"train": train.rows, "sft": sft.rows}


class _RowFilter:
    """Drops repeated rows, long prompts and rows that occur in an evaluation set, and records each with its reason."""

    def __init__(
        self,
        settings: DataSettings,
        ingested: Path,
        count_tokens: TokenCounter,
        rejects: IO[bytes],
        kept: KeptSplits | None,
    ) -> None:
        self._settings, self._ingested, self._count_tokens, self._rejects = settings, ingested, count_tokens, rejects
        self._corpora = {name: Corpus(partial(self._distinct, name), kept) for name in settings.names}
        self._relatives = Relatives(settings, ingested, self._corpora)
        self._sets: dict[str, EvaluationSet] = {}
        self._relatives_of: dict[str, RelativesOfSet] = {}
        self._matched: dict[str, set[str]] = defaultdict(set)
        self._rows = Counter[str]()
        self._first_too_long: dict[str, str] = {}
        # A token is at least one character of ASCII, so most prompts are known to fit without the tokenizer.
        self._surely_fits = settings.max_prompt_tokens - count_tokens([Problem("", ".")])[0] - 8
        self.dropped: dict[str, Counter[str]] = defaultdict(Counter)
        self.overlap: dict[str, int] = {}
        self.removals = Removals()
        for name in settings.names:
            for reject in read_unusable(ingested, name):
                self._rows[name] += 1
                self.dropped[name][reject["reason"]] += 1
                rejects.write(reject_line(**reject))

    def entries(self, names: Sequence[str], split: str | None = None) -> Iterator[IngestedRow]:
        """The rows that ingestion kept, each prompt from the first dataset that has it, with an answer if any has."""
        owners: dict[str, str] = {}
        for name in names:
            for entry in read_entries(self._ingested, name, partial(self._is_in, split, name) if split else None):
                self._rows[name] += 1
                if entry.reason != REPLACED:
                    self.removals.read(entry.problem)
                if entry.reason or len(names) == 1:
                    owner = name
                elif not entry.problem.has_answer and entry.problem.id in self._answered_in:
                    owner = self._answered_in[entry.problem.id]
                else:
                    owner = owners.setdefault(entry.problem.id, name)
                if not entry.reason and owner == name:
                    yield entry._replace(problem=self._relatives.with_aliases(entry.problem))
                else:
                    self._drop(entry, entry.reason or DUPLICATE, entry.detail or f"same prompt as in {owner!r}")

    def without_long(self, entries: Iterable[IngestedRow]) -> Iterator[IngestedRow]:
        limit = self._settings.max_prompt_tokens
        for batch in _batches(entries):
            unsure = [row for row, entry in enumerate(batch) if not self._fits(entry.problem)]
            counts = self._count_tokens([batch[row].problem for row in unsure]) if unsure else []
            too_long = {row: count for row, count in zip(unsure, counts, strict=True) if count > limit}
            for row, entry in enumerate(batch):
                if row in too_long:
                    self._first_too_long.setdefault(entry.problem.dataset, f"{entry.place} has {too_long[row]}")
                    self._drop(entry, TOO_LONG, f"{too_long[row]} tokens; `data.max_prompt_tokens` is {limit}")
                else:
                    yield entry

    def without_overlap(self, entries: Iterable[IngestedRow]) -> Iterator[IngestedRow]:
        """The rows that are short enough, and occur in none of the evaluation sets so far."""
        for batch in _batches(self.without_long(entries)):
            prompts = Prompts([entry.problem for entry in batch], self._corpora)
            found: dict[int, str] = {}
            for name, evaluation_set in self._sets.items():
                relatives = self._relatives_of[name].matches(prompts.problems)
                for row, match in (relatives | evaluation_set.matches(prompts)).items():
                    self.overlap[name] += 1
                    self._matched[name].add(match.id)
                    found.setdefault(row, f"{name} has: {match.text[:200]}")
            for row, entry in enumerate(batch):
                if row in found:
                    self._drop(entry, OVERLAP, found[row])
                else:
                    yield entry

    def evaluation_set(self, name: str, entries: Iterable[IngestedRow], folder: Path) -> int:
        """Write a set, and keep its rows out of all that follow."""
        problems = [entry.problem for entry in entries]
        with ProblemWriter(folder / f"{name}.jsonl") as file:
            for problem in problems:
                file.add(problem)
        self._sets[name] = EvaluationSet(problems, self._settings.near_duplicate_threshold, self._corpora)
        self._relatives_of[name] = RelativesOfSet(problems, self._relatives)
        self.overlap[name] = 0
        return len(problems)

    def rows_matched(self, name: str) -> int:
        return sum(problem.id in self._matched[name] for problem in self._sets[name].problems)

    def check_faults(self) -> None:
        for name, example in self._first_too_long.items():
            dropped, rows = self.dropped[name], self._rows[name]
            faulty = dropped.total() - sum(dropped[reason] for reason in (*NOT_FAULTS, OVERLAP))
            if faulty > self._settings.max_rejected_share * rows:
                raise InputError(
                    f"Dataset {name!r} loses {faulty:,} of {rows:,} rows, {dropped[TOO_LONG]:,} of them for a prompt "
                    f"over {self._settings.max_prompt_tokens} tokens ({example}). Raise `data.max_prompt_tokens`, "
                    "or raise `data.max_rejected_share` to go on without them."
                )

    @cached_property
    def _answered_in(self) -> dict[str, str]:
        """For each prompt that has a gold or a target, a training dataset that gives it."""
        entries = (each for name in self._settings.train_names for each in read_entries(self._ingested, name))
        return {
            each.problem.id: each.problem.dataset for each in entries if not each.reason and each.problem.has_answer
        }

    def _distinct(self, name: str) -> Iterator[Problem]:
        """Each prompt once, though a benchmark keeps its repeats and a prompt all its preference pairs."""
        seen: set[str] = set()
        for problem, _, _, reason, _ in read_entries(self._ingested, name):
            if not reason and problem.id not in seen:
                if problem.rejected or problem.tools or name in self._settings.benchmarks:
                    seen.add(problem.id)
                yield problem

    def _is_in(self, split: str, name: str, problem_id: str) -> bool:
        return split_of(self._relatives.split_key(name, problem_id), self._settings) == split

    def _fits(self, problem: Problem) -> bool:
        prompt = problem.prompt
        return isinstance(prompt, str) and not problem.tools and len(prompt) <= self._surely_fits and prompt.isascii()

    def _drop(self, entry: IngestedRow, reason: str, detail: str) -> None:
        self.dropped[entry.problem.dataset][reason] += 1
        if reason != REPLACED:  # its replacement is kept, so nothing is lost
            self.removals.remove(entry.problem, reason)
        self._rejects.write(entry_reject_line(entry, reason, detail))


def _batches(entries: Iterable[IngestedRow]) -> Iterator[list[IngestedRow]]:
    batch, size = [], 0
    for entry in entries:
        batch.append(entry)
        size += entry.size
        if len(batch) == BATCH_ROWS or size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _check_sizes(settings: DataSettings, sizes: dict[str, int], row_filter: _RowFilter) -> None:
    if settings.sft and not sizes["sft"]:
        raise InputError(f"`data.sft` names {settings.sft!r}, which leaves no row with a solution. Name another.")
    for split, size in sizes.items():
        if not size and split != "sft":
            dropped = sum(row_filter.dropped.values(), Counter[str]())
            lost = (
                "; dropped: " + ", ".join(f"{count} {reason}" for reason, count in dropped.items()) if dropped else ""
            )
            remedy = f", or raise `data.{split}_share`" if split in ("holdout", "validation") else ""
            together = (
                f"with one {settings.group_by}" if settings.group_by else "that differ only in a reference number"
            )
            raise InputError(
                f"No row is left for {split}{lost}. Add more distinct problems{remedy}. Rows {together} count as one."
            )
