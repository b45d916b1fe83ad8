"""A workspace's datasets: each is the folder data/NAME, versioned by DVC through data/NAME.dvc."""

import logging
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nudgeflow.config.loading import suggest
from nudgeflow.config.pipeline import SAMPLE_DATASET, SampleDataSettings
from nudgeflow.config.settings import Settings
from nudgeflow.errors import InputError
from nudgeflow.files import digest_files, digest_value, read_json, write_json
from nudgeflow.revision import dvc_hash, fetch_dataset, fetched_pointer
from nudgeflow.workspace import Workspace


def local_names(settings: Settings) -> list[str]:
    return [name for name in settings.data.names if not settings.data.source(name).is_remote]


def dataset_digests(workspace: Workspace, settings: Settings) -> dict[str, str]:
    """What is on disk now, whatever DVC last recorded. Nobody edits a commit's datasets, so their hashes serve."""
    if commit := settings.schedule.commit:
        return {name: dvc_hash(fetched_pointer(workspace, commit, name)) for name in local_names(settings)}
    return {name: digest_value(digest_files(workspace.dataset(name))) for name in local_names(settings)}


def add_dataset(workspace: Workspace, name: str, sources: Sequence[Path]) -> str:
    """Make the files the dataset's whole content, and return its DVC hash. What it held stays in DVC's cache."""
    _check_addition(workspace, name, sources)
    folder = workspace.dataset(name)
    with tempfile.TemporaryDirectory(dir=workspace.state("tmp")) as scratch:
        fresh = Path(scratch, "fresh")
        fresh.mkdir()
        for source in sources:
            try:
                (shutil.copytree if source.is_dir() else shutil.copyfile)(source, fresh / source.name)
            except PermissionError as error:
                raise InputError(f"Cannot read {source}. Check its permissions.") from error
        if folder.exists():
            track_dataset(workspace, name)
            shutil.move(folder, Path(scratch, "old"))
        folder.parent.mkdir(exist_ok=True)
        shutil.move(fresh, folder)
    return track_dataset(workspace, name)


def track_dataset(workspace: Workspace, name: str) -> str:
    """The DVC hash of the dataset as it is now. Edits are recorded first, so the hash can always be restored."""
    pointer = _pointer(workspace, name)
    with open_dvc(workspace) as repo:
        if not pointer.exists() or repo.status([str(pointer)]):
            repo.add(str(workspace.dataset(name)))
    return dvc_hash(pointer)


def provide_datasets(workspace: Workspace, settings: Settings) -> None:
    """See that every local dataset of the run is on disk: generated, or restored by DVC."""
    for name in local_names(settings):
        if settings.schedule.commit:
            fetch_dataset(workspace, settings.schedule.commit, name)
            continue
        if name == SAMPLE_DATASET and settings.sample_data:
            generate_sample(workspace, settings.sample_data)
        if workspace.dataset(name).is_dir():
            continue
        if _pointer(workspace, name).exists():
            _restore(workspace, name)
        else:
            known = [pointer.stem for pointer in sorted(workspace.root.glob("data/*.dvc"))]
            hint = f" {suggest(name, known)}" if known else ""
            raise InputError(f"There is no dataset {name!r}.{hint} To add it: `nudgeflow data add {name} FILE`.")


def generate_sample(workspace: Workspace, sample: SampleDataSettings) -> None:
    """Write data/sample if it is absent, or was generated from other settings. A user's own files are left alone."""
    from nudgeflow.data.generator import write_sample_data

    folder, record = workspace.dataset(SAMPLE_DATASET), workspace.state() / "sample.json"
    with workspace.lock("sample"):
        if folder.exists():
            made = read_json(record) if record.exists() else {}
            if made.get("settings") == sample.model_dump() or made.get("files") != digest_files(folder):
                return
        fresh = workspace.state("tmp") / "problems.jsonl"
        write_sample_data(fresh, sample.style, sample.rows, sample.seed)
        folder.mkdir(parents=True, exist_ok=True)
        shutil.move(fresh, folder / fresh.name)
        write_json(record, {"settings": sample.model_dump(), "files": digest_files(folder)})


@contextmanager
def open_dvc(workspace: Workspace) -> Iterator[Any]:
    from dvc.exceptions import DvcException, NotDvcRepoError
    from dvc.lock import LockError
    from dvc.repo import Repo

    logging.getLogger("dvc").setLevel(logging.ERROR)
    try:
        with workspace.lock("dvc"):
            rwlock = workspace.root / ".dvc" / "tmp" / "rwlock"
            if rwlock.exists() and not rwlock.stat().st_size:  # DVC was killed while rewriting it, and would refuse it
                rwlock.unlink()
            with Repo(str(workspace.root)) as repo:
                repo.scm_context.quiet = True
                yield repo
    except LockError as error:
        advice = "Another DVC command holds the data. If that is `dvc repro`, first run `dvc add data/NAME`."
        raise TimeoutError(advice) from error  # not an InputError, as a retry may outlast it
    except NotDvcRepoError as error:
        raise InputError(f"{workspace.root} is not a DVC repository. Run `dvc init` there.") from error
    except DvcException as error:
        raise InputError(f"DVC refused: {error}") from error


def _pointer(workspace: Workspace, name: str) -> Path:
    return workspace.dataset(f"{name}.dvc")


def _check_addition(workspace: Workspace, name: str, sources: Sequence[Path]) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}", name) or name.endswith(".dvc"):
        raise InputError(f"{name!r} cannot name a dataset. Use letters, digits, '-' and '_', and give the name first.")
    names = [source.name for source in sources]
    for source in sources:
        if not source.exists():
            raise InputError(f"{source} does not exist. Check the path.")
        if workspace.root.is_relative_to(source):
            raise InputError(f"{source} contains the workspace. Name the data files, or their own folder.")
        if names.count(source.name) > 1:
            raise InputError(f"Two of the files are called {source.name}. Rename one.")


def _restore(workspace: Workspace, name: str) -> None:
    print(f"Restoring data/{name} with DVC.", file=sys.stderr)
    try:
        with open_dvc(workspace) as repo:
            restore = repo.pull if repo.config["core"].get("remote") else repo.checkout
            restore([str(_pointer(workspace, name))])
    except InputError as error:
        remedy = f"Run `dvc pull data/{name}`, or `nudgeflow data add {name} FILE`."
        raise InputError(f"data/{name} is missing and cannot be restored. {remedy}\n{error}") from error
