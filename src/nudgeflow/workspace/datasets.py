"""A workspace's datasets: each is the folder data/NAME, versioned by DVC through data/NAME.dvc."""

import logging
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nudgeflow.config.actions import ActionRange
from nudgeflow.config.loading import read_params, suggest
from nudgeflow.config.pipeline import SAMPLE_DATASET, SampleDataSettings
from nudgeflow.config.settings import Settings
from nudgeflow.data.readers.folders import describe_unread, files_read
from nudgeflow.errors import InputError
from nudgeflow.system.files import digest_files, digest_value, read_json, write_json
from nudgeflow.workspace.dvc_cache import check_restored, check_storable, store_folder, unstored_files
from nudgeflow.workspace.params import editing_params
from nudgeflow.workspace.repository import Workspace
from nudgeflow.workspace.revision import dvc_hash, fetch_dataset, fetched_pointer


def local_names(settings: Settings) -> list[str]:
    return [name for name in settings.data.names if not settings.data.source(name).is_remote]


def dataset_digests(workspace: Workspace, settings: Settings) -> dict[str, str]:
    """What is on disk now, whatever DVC last recorded. Nobody edits a commit's datasets, so their hashes serve."""
    if commit := settings.schedule.commit:
        return {name: dvc_hash(fetched_pointer(workspace, commit, name)) for name in local_names(settings)}
    return {name: dataset_digest(workspace, name) for name in local_names(settings)}


def dataset_digest(workspace: Workspace, name: str) -> str:
    return digest_value(digest_files(workspace.dataset(name)))


def add_dataset(
    workspace: Workspace, name: str, sources: Sequence[Path], review: Callable[[Path], None] = lambda draft: None
) -> str:
    """Make the files the dataset's whole content, and return its DVC hash. If that fails, the dataset is as it was.

    What it held stays in DVC's cache. If it had changes that no version recorded, its folder is kept as well.
    `review` is given a draft of the dataset, and may raise InputError.
    """
    from nudgeflow.data.copying import copy_sources

    _check_addition(workspace, name, sources)
    folder = workspace.dataset(name)
    with workspace.lock(f"add-{name}"), tempfile.TemporaryDirectory(dir=workspace.state("tmp")) as scratch:
        fresh = Path(scratch, "fresh")
        fresh.mkdir()
        unread = copy_sources(sources, fresh)
        with naming_files_in(fresh):
            review(fresh)
        unrecorded = folder.exists() and not _store_replaced(workspace, name)
        old = workspace.state("replaced") / f"{name}-{uuid.uuid4().hex[:8]}"
        with _replacing(folder, fresh, old):
            version = record_dataset(workspace, name)
        if unrecorded:
            kept = old.relative_to(workspace.root)
            print(f"data/{name} had changes that no version records. They are kept in {kept}.", file=sys.stderr)
        elif old.exists():
            shutil.rmtree(old)
    if unread:
        print(f"warning: {describe_unread(f'data/{name}', unread)}", file=sys.stderr)
    return version


def append_dataset(
    workspace: Workspace, name: str, sources: Sequence[Path], review: Callable[[Path, Path], str]
) -> tuple[str, str]:
    """Add the files after all that the dataset holds. Returns its DVC hash, and what changed.

    `review` is given a draft of the dataset and the new part of it. It says what changes, or raises InputError.
    """
    from nudgeflow.data.copying import copy_sources, ends_with, new_append_folder

    _check_addition(workspace, name, sources)
    folder = workspace.dataset(name)
    with workspace.lock(f"add-{name}"), tempfile.TemporaryDirectory(dir=workspace.state("tmp")) as scratch:
        if not folder.exists() and _pointer(workspace, name).exists():
            _restore(workspace, name)
        draft = appended = Path(scratch, "draft")
        if folder.exists():
            _check_recorded(workspace, name)
        if has_files := folder.exists() and any(files_read(folder)):
            shutil.copytree(folder, draft, copy_function=shutil.copyfile)
            appended = new_append_folder(draft)
        elif folder.exists() and any(folder.iterdir()):
            raise InputError(f"data/{name} holds no data files to append to. To replace it, leave out --append.")
        else:
            draft.mkdir()
        try:
            unread = copy_sources(sources, appended)
            if has_files and ends_with(folder, appended):
                return record_dataset(workspace, name), "Nothing changes: these are the files that were added last."
            _check_named_files_are_read(sources, unread)
            changes = review(draft, appended)
        except InputError as error:  # the draft is gone by the time that this is read
            cause = str(error).replace(f"{appended}/", "").replace(f"{appended.name}/", "")
            cause = cause.replace(str(draft), f"data/{name}")
            raise InputError(f"{cause}\ndata/{name} is as it was.") from error
        with _replacing(folder, draft, Path(scratch, "old")):
            version = record_dataset(workspace, name)
    if unread:
        print(f"warning: {describe_unread('what was appended', unread)}", file=sys.stderr)
    return version, changes + (f" They are in data/{name}/{appended.name}." if has_files else "")


@contextmanager
def naming_files_in(draft: Path) -> Iterator[None]:
    """The draft is gone by the time that an error is read."""
    try:
        yield
    except InputError as error:
        raise InputError(str(error).replace(f"{draft}/", "")) from error


def has_dataset(workspace: Workspace, name: str) -> bool:
    """On disk, or where DVC can restore it from."""
    return workspace.dataset(name).is_dir() or _pointer(workspace, name).exists()


def train_on_if_first(workspace: Workspace, name: str, settings: Settings) -> bool:
    """Make a user's first dataset data.train in params.yaml, if that names a placeholder. Returns whether it did."""
    added = {pointer.stem for pointer in workspace.root.glob("data/*.dvc")}
    others = added - {name, SAMPLE_DATASET, settings.feedback.dataset, *settings.data.names}
    if name in settings.data.names or others or not _trains_on_placeholder(workspace, settings):
        return False
    try:
        with editing_params(workspace) as params:
            params.set("data.train", name)
    except InputError:  # other settings need the dataset that is named now
        return False
    return True


def track_dataset(workspace: Workspace, name: str) -> str:
    """The DVC hash of the dataset as it is now. Edits are recorded first, so the hash can always be restored."""
    recorded = _recorded(workspace, name)
    if recorded and name == SAMPLE_DATASET and _sample_settings(workspace):
        # Settings made it, perhaps through --set, so there is no edit for git to know of.
        with open_dvc(workspace) as repo:
            version = store_folder(repo, workspace.dataset(name))
        if version != recorded:
            print(
                "data/sample is generated from sample_data, and is not the version in data/sample.dvc. "
                "To train on that one, remove sample_data from the settings and delete the folder.",
                file=sys.stderr,
            )
        return version
    version = record_dataset(workspace, name)
    if recorded not in (None, version):
        print(f"data/{name} has changed. data/{name}.dvc records the new version: commit it.", file=sys.stderr)
    return version


def provide_datasets(workspace: Workspace, settings: Settings) -> None:
    """See that every local dataset of the run is on disk: generated, or restored by DVC."""
    for name in local_names(settings):
        if settings.schedule.commit:
            fetch_dataset(workspace, settings.schedule.commit, name)
            continue
        if name == SAMPLE_DATASET and settings.sample_data:
            generate_sample(workspace, settings.sample_data)
        provide_dataset(workspace, name)
    if settings.feedback.dataset:  # it is collected here, so no commit has it
        provide_dataset(workspace, settings.feedback.dataset, "`nudgeflow data collect {}`")


def provide_dataset(workspace: Workspace, name: str, command: str = "`nudgeflow data add {} FILE`") -> None:
    if workspace.dataset(name).is_dir():
        check_storable(workspace.dataset(name))
    elif _pointer(workspace, name).exists():
        _restore(workspace, name)
    else:
        known = [pointer.stem for pointer in sorted(workspace.root.glob("data/*.dvc"))]
        hint = f" {suggest(name, known)}" if known else ""
        raise InputError(f"There is no dataset {name!r}.{hint} To add it: {command.format(name)}.")


def generate_sample(workspace: Workspace, sample: SampleDataSettings) -> None:
    """Write data/sample if it is absent, or was generated from other settings. A user's own files are left alone."""
    folder = workspace.dataset(SAMPLE_DATASET)
    with workspace.lock("sample"):
        if folder.exists() and _sample_settings(workspace) in (None, sample.model_dump()):
            return
        fresh = _write_sample(workspace.state("tmp"), sample)
        folder.mkdir(parents=True, exist_ok=True)
        for old in {*folder.iterdir()} - {folder / fresh.name}:  # of another style
            old.unlink()
        shutil.move(fresh, folder / fresh.name)
        write_json(_sample_record(workspace), {"settings": sample.model_dump(), "files": digest_files(folder)})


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


def _trains_on_placeholder(workspace: Workspace, settings: Settings) -> bool:
    """A placeholder is the generated sample, or a recipe's name for the only dataset that has yet to be added."""
    names = settings.data.train_names
    if names == [SAMPLE_DATASET] and settings.sample_data:
        return is_generated_sample(workspace, settings.sample_data)
    missing = [name for name in local_names(settings) if not has_dataset(workspace, name)]
    # A grader or reading options under the old name would silently stop applying.
    return len(names) == 1 and missing == names and not _has_own_settings(read_params(workspace.params), names[0])


def is_generated_sample(workspace: Workspace, sample: SampleDataSettings) -> bool:
    """Whether data/sample holds nothing of the user's own."""
    folder = workspace.dataset(SAMPLE_DATASET)
    if not folder.exists() or _sample_settings(workspace):
        return True
    # A clone has the files from DVC, and no record of having generated them.
    with tempfile.TemporaryDirectory(dir=workspace.state("tmp")) as scratch:
        _write_sample(Path(scratch), sample)
        return digest_files(Path(scratch)) == digest_files(folder)


def _has_own_settings(params: Any, name: str) -> bool:
    if isinstance(params, list):
        return any(_has_own_settings(each, name) for each in params)
    if not isinstance(params, dict):
        return False
    by_dataset = (params.get(key) for key in ("sources", "graders", "datasets"))
    is_named = any(isinstance(each, dict | list) and name in each for each in by_dataset)
    return is_named or _has_own_settings(list(params.values()), name)


def _pointer(workspace: Workspace, name: str) -> Path:
    return workspace.dataset(f"{name}.dvc")


def _write_sample(folder: Path, sample: SampleDataSettings) -> Path:
    from nudgeflow.data.generator import write_sample_data

    if sample.style == "gridworld":
        from nudgeflow.data.demonstrations.files import write_demonstrations
        from nudgeflow.envs.gridworld import expert_steps

        file = folder / "demonstrations.parquet"
        write_demonstrations(file, expert_steps(sample.rows, sample.seed * sample.rows), ActionRange(discrete=4))
    else:
        file = folder / "problems.jsonl"
        write_sample_data(file, sample.style, sample.rows, sample.seed)
    return file


def _sample_record(workspace: Workspace) -> Path:
    return workspace.state() / "sample.json"


def _sample_settings(workspace: Workspace) -> dict[str, Any] | None:
    """What data/sample was generated from. None if it has been edited, or is the user's own."""
    made = read_json(record) if (record := _sample_record(workspace)).exists() else {}
    return made["settings"] if made.get("files") == digest_files(workspace.dataset(SAMPLE_DATASET)) else None


def _recorded(workspace: Workspace, name: str) -> str | None:
    return dvc_hash(pointer) if (pointer := _pointer(workspace, name)).exists() else None


def record_dataset(workspace: Workspace, name: str) -> str:
    """Stores the dataset as it is now, and returns its DVC hash."""
    with open_dvc(workspace) as repo:
        version = store_folder(repo, workspace.dataset(name))
        if version != _recorded(workspace, name):
            with _restored_on_failure(_pointer(workspace, name)):
                repo.add(str(workspace.dataset(name)), relink=False)  # relinking would write over the user's files
                if version != _recorded(workspace, name):
                    raise RuntimeError("A dataset changed while it was being stored.")
    return version


def _store_replaced(workspace: Workspace, name: str) -> bool:
    """Store a dataset that is about to be replaced. Returns whether its recorded version brings all of it back."""
    folder = workspace.dataset(name)
    try:
        with open_dvc(workspace) as repo:
            return store_folder(repo, folder) == _recorded(workspace, name) and not unstored_files(repo, folder)
    except InputError:  # adding it anew is the remedy for a folder that DVC cannot store
        return False


@contextmanager
def _replacing(folder: Path, fresh: Path, old: Path) -> Iterator[None]:
    """Move the folder to `old` and `fresh` into its place, and undo both if the block fails."""
    folder.parent.mkdir(exist_ok=True)
    if folder.exists():
        shutil.move(folder, old)
    try:
        shutil.move(fresh, folder)
        yield
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        if old.exists():
            shutil.move(old, folder)
        raise


@contextmanager
def _restored_on_failure(pointer: Path) -> Iterator[None]:
    before = pointer.read_bytes() if pointer.exists() else None
    try:
        yield
    except BaseException:
        if before is None:
            pointer.unlink(missing_ok=True)
        else:
            pointer.write_bytes(before)
        raise


def _check_addition(workspace: Workspace, name: str, sources: Sequence[Path]) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}", name) or name.endswith(".dvc"):
        raise InputError(f"{name!r} cannot name a dataset. Use letters, digits, '-' and '_', and give the name first.")
    if (folder := workspace.dataset(name)).is_symlink() or folder.is_file():
        raise InputError(f"data/{name} is a file or a link, not a dataset's folder. Move it, or choose another name.")
    check_named_files(workspace, sources)


def check_named_files(workspace: Workspace, sources: Sequence[Path]) -> None:
    names = [source.name for source in sources]
    for source in sources:
        if not source.exists():
            raise InputError(f"{source} does not exist. Check the path.")
        if workspace.root.is_relative_to(source):
            raise InputError(f"{source} contains the workspace. Name the data files, or their own folder.")
        if names.count(source.name) > 1:
            raise InputError(f"Two of the files are called {source.name}. Rename one.")


def _check_recorded(workspace: Workspace, name: str) -> None:
    """After `git pull` the folder may be behind its pointer, and appending to it would undo a colleague's append."""
    recorded = _recorded(workspace, name)
    if recorded is None or (name == SAMPLE_DATASET and _sample_settings(workspace)):
        return
    with open_dvc(workspace) as repo:
        if store_folder(repo, workspace.dataset(name)) != recorded:
            raise InputError(
                f"data/{name} is not the version that data/{name}.dvc records. Before you append, run "
                f"`dvc pull data/{name}` to get that version, or `dvc add data/{name}` to keep the folder as it is."
            )


def _check_named_files_are_read(sources: Sequence[Path], unread: Sequence[str]) -> None:
    if skipped := [source.name for source in sources if source.name in unread]:
        raise InputError(f"{skipped[0]} cannot be read as rows. `nudgeflow data check` on it says why.")


def _restore(workspace: Workspace, name: str) -> None:
    """The folder appears whole or not at all, since a part of it would pass for an edit."""
    from dvc_data.index.index import DataIndexDirError

    print(f"Restoring data/{name} with DVC.", file=sys.stderr)
    try:
        with open_dvc(workspace) as repo, tempfile.TemporaryDirectory(dir=workspace.state("tmp")) as scratch:
            if workspace.dataset(name).is_dir():  # another run was quicker
                return
            if repo.config["core"].get("remote"):
                repo.fetch([str(_pointer(workspace, name))])
            repo.dvcfs.get(f"/data/{name}", str(Path(scratch, name)))
            check_restored(Path(scratch, name), dvc_hash(_pointer(workspace, name)))
            shutil.move(Path(scratch, name), workspace.dataset(name))
    except (InputError, DataIndexDirError, FileNotFoundError) as error:
        remedy = f"Run `dvc pull data/{name}`, or `nudgeflow data add {name} FILE`."
        raise InputError(f"data/{name} is missing and cannot be restored. {remedy}\n{error}") from error
