"""Collects the log into a DVC dataset, and removes from both what has expired or is to be erased.

The dataset has a file for each day, with that day's answers and their latest feedback, and a list of the erased ids.
"""

import shutil
import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from pydantic import ValidationError

from nudgeflow.config.feedback import DEFAULT_DATASET
from nudgeflow.config.settings import Settings
from nudgeflow.errors import InputError
from nudgeflow.feedback.log import TrafficLog, first_day_kept
from nudgeflow.feedback.records import ERASED, Answer
from nudgeflow.system.files import digest_value, read_json, write_json, write_text
from nudgeflow.workspace.datasets import has_dataset, open_dvc, provide_dataset, record_dataset
from nudgeflow.workspace.dvc_cache import md5_of
from nudgeflow.workspace.params import editing_params
from nudgeflow.workspace.repository import Workspace

DAYS = "????-??-??.jsonl"
IN_USE_SECONDS = 24 * 3600  # a run may still be reading an output of `ratings` that is younger


def dataset_name(workspace: Workspace, settings: Settings) -> str:
    """The one that the settings name, or else one that was collected earlier."""
    collected = (path.parent.name for path in sorted(workspace.root.glob(f"data/*/{ERASED}")))
    return settings.feedback.dataset or next(collected, DEFAULT_DATASET)


def read_answers(folder: Path) -> Iterator[Answer]:
    return chain.from_iterable(map(_read_day, sorted(folder.glob(DAYS))))


def read_erased(folder: Path) -> list[str]:
    """Raises `InputError` for a dataset of another kind."""
    if not (folder / ERASED).exists():
        raise InputError(
            f"data/{folder.name} was not made by `nudgeflow data collect`, and rated answers need a dataset of their "
            "own. Give them another name."
        )
    return list(read_json(folder / ERASED))


def _read_day(path: Path) -> Iterator[Answer]:
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                yield Answer.model_validate_json(line)
            except ValidationError as error:
                remedy = f"`dvc checkout --force data/{path.parent.name}` undoes an edit."
                raise InputError(f"{path}, line {number} is no recorded answer. {remedy}") from error


@dataclass(frozen=True)
class Collected:
    dataset: str
    dvc_hash: str
    answers: int = 0
    rated: int = 0
    new_answers: int = 0
    new_ratings: int = 0  # or changed ones
    expired: int = 0

    def describe(self) -> str:
        told = (
            f"data/{self.dataset} has {self.answers:,} answers ({self.new_answers:,} new), "
            f"of which {self.rated:,} are rated ({self.new_ratings:,} new). It is DVC version {self.dvc_hash}."
        )
        return told + (f" {self.expired:,} older than feedback.keep_days were deleted." if self.expired else "")


@dataclass(frozen=True)
class TrafficDataset:
    workspace: Workspace
    settings: Settings
    log: TrafficLog
    name: str  # of the dataset

    @property
    def folder(self) -> Path:
        return self.workspace.dataset(self.name)

    def check_name(self) -> None:
        if (own := self.settings.feedback.dataset) not in (None, self.name):
            raise InputError(f"Runs learn from the ratings in {own}, as feedback.dataset says. Collect into that.")
        if self.name in self.settings.data.names:
            raise InputError(f"{self.name} holds golds, and rated answers need a dataset of their own. Name another.")
        if has_dataset(self.workspace, self.name):
            provide_dataset(self.workspace, self.name)
            read_erased(self.folder)

    def collect(self) -> Collected:
        """Brings the dataset up to date with the log."""
        self.check_name()
        keep_days, counts = self.settings.feedback.keep_days, Counter[str]()
        with self.workspace.lock(f"add-{self.name}"):
            erased = self._share_erased()
            self._keep_private()
            self.log.expire(keep_days)
            for day in sorted({*self.log.days(), *(path.stem for path in self.folder.glob(DAYS))}):
                counts.update(self._write_day(day, erased, is_kept=day >= first_day_kept(keep_days)))
            version = record_dataset(self.workspace, self.name)
            self._remove_copies({day for day in self.log.copies().values() if day < first_day_kept(keep_days)})
        if counts["expired"]:
            self._remove_stage_outputs(older_than=IN_USE_SECONDS)
        return Collected(self.name, version, **counts)

    def use_in_runs(self) -> None:
        """Names it in params.yaml, unless that has turned learning off."""
        if "dataset" not in self.settings.feedback.model_fields_set:
            with editing_params(self.workspace) as params:
                params.set("feedback.dataset", self.name, "each run learns from the ratings that are new in it")

    def erase(self, ids: Collection[str], users: Collection[str]) -> set[str]:
        """Erases the whole conversations, since later requests quote earlier answers. Returns their answers' ids."""
        self.check_name()
        found, conversations = set[str](), set[str]()
        for answer in self._everything():
            if answer.id in ids or answer.user in users:
                found |= {answer.id, answer.user}
                conversations.add(answer.conversation)
        # A user's hash is kept among the erased ids, so that an erasure which was cut short can be repeated.
        marks, erased = {each: each for each in ids} | {each: digest_value(each) for each in users}, self.log.erased()
        if missing := sorted(each for each, mark in marks.items() if each not in found and mark not in erased):
            raise InputError(f"No record has the id or the user {missing[0]!r}. Check it. Nothing was erased.")
        doomed = {each.id for each in self._everything() if each.conversation in conversations}
        self.log.erase({*doomed, *marks.values()})
        if has_dataset(self.workspace, self.name):
            self.collect()
            self._remove_copies(self._days_of_copies_with(self.log.erased()))
        self._remove_stage_outputs(older_than=0)
        return doomed

    def _everything(self) -> Iterator[Answer]:
        return chain(read_answers(self.folder), *map(self.log.answers_on, self.log.days()))

    def _share_erased(self) -> set[str]:
        """The log and the dataset each learn what the other has erased, as either may be an older copy."""
        stored = set(read_erased(self.folder) if self.folder.exists() else ())
        if unknown := stored - self.log.erased():
            self.log.erase(unknown)
        write_json(self.folder / ERASED, sorted(erased := self.log.erased()))
        return erased

    def _write_day(self, day: str, erased: set[str], is_kept: bool) -> Counter[str]:
        path = self.folder / f"{day}.jsonl"
        before = {each.id: each for each in (_read_day(path) if path.exists() else ())}
        if before:  # another clone may have collected it
            self.log.add_copy(md5_of(path), day)
        merged = before | {each.id: each for each in self.log.answers_on(day)}
        answers = {key: each for key, each in merged.items() if is_kept and key not in erased}
        if not answers:
            path.unlink(missing_ok=True)
            return Counter(expired=0 if is_kept else len(before))
        if answers != before:
            write_text(path, "".join(each.model_dump_json(exclude_defaults=True) + "\n" for each in answers.values()))
            self.log.add_copy(md5_of(path), day)
        rated = [each for each in answers.values() if each.rating is not None]
        return Counter(
            answers=len(answers),
            rated=len(rated),
            new_answers=len(answers.keys() - before.keys()),
            new_ratings=sum(each != before.get(each.id) for each in rated),
        )

    def _days_of_copies_with(self, ids: set[str]) -> set[str]:
        days = set[str]()
        with open_dvc(self.workspace) as repo:
            for md5, day in self.log.copies().items():
                with suppress(FileNotFoundError):
                    if any(each.id in ids for each in _read_day(Path(repo.cache.local.oid_to_path(md5)))):
                        days.add(day)
        return days

    def _remove_copies(self, days: set[str]) -> None:
        """From DVC's cache, the earlier versions of these days' files."""
        present = {md5_of(path) for day in days if (path := self.folder / f"{day}.jsonl").exists()}
        if stale := [md5 for md5, day in self.log.copies().items() if day in days and md5 not in present]:
            with open_dvc(self.workspace) as repo:
                for md5 in stale:
                    Path(repo.cache.local.oid_to_path(md5)).unlink(missing_ok=True)
            self.log.forget_copies(stale)

    def _remove_stage_outputs(self, older_than: float) -> None:
        """The stage `ratings` keeps a copy of the rated answers."""
        for folder in self.workspace.state("stages", "ratings").iterdir():
            if time.time() - folder.stat().st_mtime >= older_than:
                shutil.rmtree(folder)

    def _keep_private(self) -> None:
        """As the log is. A DVC cache outside the workspace may be shared on purpose."""
        with open_dvc(self.workspace) as repo:
            cache = Path(repo.cache.local_cache_dir)
        own_cache = [cache] if cache.is_relative_to(self.workspace.root) else []
        for folder in (self.folder, self.workspace.state("stages", "ratings"), *own_cache):
            folder.mkdir(exist_ok=True)
            folder.chmod(0o700)
