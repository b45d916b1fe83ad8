"""Copies the files and folders that a user names into a dataset's folder."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from nudgeflow.config.data import Source
from nudgeflow.data.inference import HEAD_ROWS, Inference
from nudgeflow.data.readers.folders import (
    additions,
    files_read,
    include,
    is_read_by_name,
    leads_back,
    list_folder,
    no_data_files,
    printable,
    read_order,
    unread_names,
    write_order,
)
from nudgeflow.data.rows import Dataset
from nudgeflow.errors import InputError
from nudgeflow.system.files import digest_file

# Inside a dataset, DVC would take these for its own and leave out the data beside them.
VERSION_CONTROL = (".git", ".hg", ".dvc", ".dvcignore", "dvc.yaml", "dvc.lock")
APPENDED = re.compile(r"append-(\d+)")


def copy_sources(sources: Sequence[Path], folder: Path) -> list[str]:
    """Links become copies. Returns the names of what will not be read, whether it was copied or not."""
    left_out = []
    # Listed before anything is copied, as a source may contain the new folder.
    for path, name in [found for source in sources for found in _walk(source, Path(source.name), [])]:
        if _is_version_control(path) or path.is_dir():
            left_out.append(printable(name) + ("/" if path.is_dir() else ""))
        else:
            _copy(path, folder / name)
    copies = [folder / source.name for source in sources]
    include(folder, [copy.name for copy in copies if not is_read_by_name(copy) and _holds_rows(copy)])
    unread = sorted([*left_out, *unread_names(folder)])
    if not any(files_read(folder)):
        raise no_data_files("What you named", unread)
    write_order(folder, [[copy.name] for copy in copies if copy.exists()])
    return unread


def new_append_folder(dataset: Path) -> Path:
    """An empty folder in the dataset, which is read after all that it holds."""
    order = read_order(dataset)
    numbers = [int(found[1]) for names in order for name in names if (found := APPENDED.fullmatch(name))]
    folder = dataset / f"append-{max(numbers, default=0) + 1:04}"
    folder.mkdir()
    write_order(dataset, [*order, [folder.name]])
    return folder


def ends_with(dataset: Path, appended: Path) -> bool:
    """Whether the dataset's latest files have the same bytes as these, under any names."""

    def contents(files: list[Path]) -> list[str]:
        return sorted(digest_file(file) for path in files for file in (files_read(path) if path.is_dir() else [path]))

    new = additions(appended)
    return list(map(contents, additions(dataset)[-len(new) :])) == list(map(contents, new))


def _walk(path: Path, name: Path, parents: Sequence[Path]) -> Iterator[tuple[Path, Path]]:
    """Each file, and each folder that is not entered, with its name in the dataset."""
    if path.is_dir() and not _is_version_control(path) and not leads_back(path, parents):
        for entry in list_folder(path):
            yield from _walk(entry, name / entry.name, [*parents, path])
    else:
        yield path, name


def _is_version_control(path: Path) -> bool:
    return path.name in VERSION_CONTROL or path.suffix == ".dvc"


def _copy(path: Path, target: Path) -> None:
    if not path.is_file():
        raise InputError(f"{printable(path)} is a broken link, a pipe or a device. Remove it, or put a file there.")
    if not os.access(path, os.R_OK):
        raise InputError(f"Cannot read {printable(path)}. Check its permissions.")
    if target.exists():  # the workspace's disk ignores case, and the source's does not
        raise InputError(f"Two of the files are called {printable(Path(target.name))}. Rename one.")
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(path, target)


def _holds_rows(path: Path) -> bool:
    """A shell's `*` names the README too, so being named is not enough to be read."""
    try:
        dataset = Dataset([path], Inference(by_headers_alone=True).source([path], Source()))
        return any(row.problem for row in islice(dataset.rows(), HEAD_ROWS))
    except InputError:
        return False
