"""Keeps a stored copy of a running stage's checkpoints and journal, from which any worker can resume."""

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from nudgeflow.executors.pool.storage import DamagedFileError, Storage, files_in, stored_work
from nudgeflow.pipeline.store import CacheEntry
from nudgeflow.system.files import digest_file

INDEX = "index.json"
THIS_ATTEMPT_ONLY = ("output", "scratch", "checkpoints")  # of the last, the finished ones are taken separately


class WorkMirror:
    def __init__(self, entry: CacheEntry, storage: Storage, is_ours: Callable[[], bool]) -> None:
        """`is_ours` turns false when a later attempt has taken the stage over."""
        self._entry, self._storage, self._is_ours = entry, storage, is_ours
        self._state = entry.workspace.state()
        self._folder = stored_work(entry.stage, entry.key)
        self._stored: dict[str, str] = {}
        self._digests: dict[tuple[str, int], str] = {}

    def restore(self) -> None:
        self._stored = self._storage.read(f"{self._folder}/{INDEX}") or {}
        try:
            self._storage.download(self._folder, self._stored, self._state)
        except DamagedFileError as error:  # training then goes back to the checkpoint before
            print(error, file=sys.stderr)

    def save(self) -> None:
        with tempfile.TemporaryDirectory(dir=self._entry.workspace.state("tmp")) as scratch:
            try:
                files = dict(self._snapshot(Path(scratch)))
            except FileNotFoundError:  # an old checkpoint was being removed
                return
            # Once the stage has finished, its work is being removed. The copy must last until the output is home.
            if files == self._stored or self._entry.folder.exists() or not self._is_ours():
                return
            self._storage.upload(Path(scratch), files, self._folder)
        if self._is_ours():
            self._storage.write(f"{self._folder}/{INDEX}", files)
            self._stored = files
            self._storage.remove(self._folder, self._storage.names(self._folder) - {INDEX, *files.values()})

    def _snapshot(self, destination: Path) -> Iterator[tuple[str, str]]:
        """Files that hold still while training goes on. The journal is taken last, so it covers the checkpoints."""
        work = self._entry.work
        checkpoints = [self._take(path, destination, link=True) for path in files_in(work.glob("checkpoints/step-*"))]
        records = [path for path in work.glob("[!.]*") if path.name not in THIS_ATTEMPT_ONLY]
        answers = (self._state / "answers").glob("*.jsonl")  # what `evaluate` resumes from
        for name in [self._take(path, destination) for path in files_in([*records, *answers])]:
            yield name, digest_file(destination / name)
        for name in checkpoints:
            version = (name, (destination / name).stat().st_mtime_ns)
            if version not in self._digests:
                self._digests[version] = digest_file(destination / name)
            yield name, self._digests[version]

    def _take(self, path: Path, destination: Path, link: bool = False) -> str:
        name = path.relative_to(self._state).as_posix()
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        if link:
            (destination / name).hardlink_to(path)
        else:
            shutil.copyfile(path, destination / name)
        return name
