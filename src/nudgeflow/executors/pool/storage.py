"""The object store through which the flow and its workers exchange files.

A stored folder holds each file under its SHA-256. The JSON file that gives them their names is written last, so a
reader sees all of an upload or none of it.
"""

import json
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import Timeout

from nudgeflow.config.settings import Settings
from nudgeflow.errors import FatalError, InputError
from nudgeflow.pipeline.store import CacheEntry, slug
from nudgeflow.system.files import digest_file
from nudgeflow.workspace.repository import Workspace

Files = Mapping[str, str]  # the SHA-256 of each file, by its relative path
TRANSFERS_AT_ONCE = 4
WORK_INDEX = "index.json"  # names the files of a stage's unfinished work


class DamagedFileError(OSError):
    """A stored file was missing or altered. It is gone from the store now, so a retry sends or makes it again."""


class Storage:
    def __init__(self, url: str | None) -> None:
        from fsspec import url_to_fs

        if url is None:
            raise InputError("The pool executor needs executor.pool.storage. Set it, as in s3://bucket/nudgeflow.")
        self.url = url
        options = {"auto_mkdir": True} if url.startswith("file://") else {}
        try:
            self._fs, self._root = url_to_fs(url.rstrip("/"), use_listings_cache=False, **options)
        except (ImportError, ValueError) as error:
            raise InputError(f"executor.pool.storage: {error}. For s3://, install nudgeflow[pool].") from error

    def read(self, path: str) -> Any:
        """None if there is no such JSON file."""
        try:
            return json.loads(self._fs.cat_file(self._at(path)))
        except (FileNotFoundError, json.JSONDecodeError):
            return None

    def write(self, path: str, value: Any) -> None:
        self._fs.pipe_file(self._at(path), json.dumps(value).encode())

    def names(self, folder: str) -> set[str]:
        """The files under a folder."""
        start = self._at(folder)
        return {path.removeprefix(f"{start}/") for path in self._fs.find(start)}

    def remove(self, folder: str, names: Iterable[str] | None = None) -> None:
        """Remove those files of a folder, or all of them."""
        for name in self.names(folder) if names is None else names:
            with suppress(FileNotFoundError):
                self._fs.rm_file(self._at(f"{folder}/{name}"))

    def upload(self, source: Path, files: Files, folder: str) -> None:
        """Send the files that are not there yet."""
        paths = {sha: source / name for name, sha in files.items()}
        missing = paths.keys() - self.names(folder)
        _for_each(missing, lambda sha: self._fs.put_file(str(paths[sha]), self._at(f"{folder}/{sha}")))

    def download(self, folder: str, files: Files, destination: Path) -> None:
        """Raises DamagedFileError only after fetching all the sound files."""
        _for_each(files, lambda name: self._download_file(folder, name, files[name], destination))

    def _download_file(self, folder: str, name: str, sha: str, destination: Path) -> None:
        if not stays_inside(Path(name)):
            raise FatalError(f"{self.url} names a file outside its folder: {name!r}. Check who can write there.")
        path = destination / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            self._fs.get_file(self._at(f"{folder}/{sha}"), str(path))
            if digest_file(path) == sha:
                return
        path.unlink(missing_ok=True)
        self.remove(folder, [sha])
        raise DamagedFileError(f"{name} is missing or damaged in {self.url}/{folder}.")

    def _at(self, path: str) -> str:
        return f"{self._root}/{path}"


def stored_output(stage: str, key: str) -> str:
    return f"stages/{slug(stage)}/{key}"


def stored_work(stage: str, key: str) -> str:
    return f"{stored_output(stage, key)}.work"


def stored_attempts(stage: str, key: str) -> str:
    return f"{stored_output(stage, key)}.attempts"


def files_in(paths: Iterable[Path]) -> list[Path]:
    return [file for path in paths for file in (path, *path.rglob("*")) if file.is_file()]


def stays_inside(path: Path) -> bool:
    return not path.is_absolute() and ".." not in path.parts


def prune_storage(workspace: Workspace, settings: Settings) -> None:
    """Remove the outputs, checkpoints and attempts of every key that the workspace no longer has."""
    if settings.executor.pool.storage is None:
        return
    storage = Storage(settings.executor.pool.storage)
    with _with_remedy(storage):
        stored = {Path(path).parts[:2] for path in storage.names("stages") if "/" in path}
        for stage, name in stored:
            entry = CacheEntry(workspace, stage, name.partition(".")[0])
            # Until a stage ends, the flow does not know the key that a worker with other libraries gave it.
            if any((stage, work.name) not in stored for work in entry.folder.parent.glob("*.work")):
                continue
            with suppress(Timeout), workspace.lock(entry.key).acquire(timeout=0):
                if not entry.folder.exists() and not entry.work.exists():
                    storage.remove(f"stages/{stage}/{name}")


def check_storage(settings: Settings) -> str:
    storage, name = Storage(settings.executor.pool.storage), uuid.uuid4().hex
    with _with_remedy(storage):
        storage.write(f"checks/{name}", name)
        works = name in storage.names("checks") and storage.read(f"checks/{name}") == name
        storage.remove("checks", [name])
    if not works:
        raise FatalError(f"{storage.url} does not show a file just written. Use a store with consistent reads.")
    return f"{storage.url} can be written and read"


@contextmanager
def _with_remedy(storage: Storage) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each file system raises its own errors
        remedy = "Check that the bucket exists, and AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        raise FatalError(f"Cannot use {storage.url}: {str(error).rstrip('.')}. {remedy}") from error


def _for_each(items: Iterable[str], transfer: Callable[[str], None]) -> None:
    threads = ThreadPoolExecutor(TRANSFERS_AT_ONCE)
    try:
        errors = [future.exception() for future in [threads.submit(transfer, item) for item in items]]
    finally:
        threads.shutdown(cancel_futures=True)
    # Any other error comes first: a caller may put up with damage, but not with a store that is away.
    for error in sorted(filter(None, errors), key=lambda error: isinstance(error, DamagedFileError)):
        raise error
