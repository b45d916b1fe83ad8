"""Puts a folder into DVC's cache, and proves that it is there.

`dvc add` alone is no proof. It takes a file with the same size and time for unchanged, passes over links to folders
and whatever .dvcignore matches, and succeeds when it could not copy a file.
"""

import hashlib
import os
import shutil
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from nudgeflow.data.readers.folders import files_read, listed, printable
from nudgeflow.errors import InputError
from nudgeflow.system.files import rename_durably


def check_storable(folder: Path) -> None:
    """Refuse what would be read but neither keyed nor stored, and what DVC would fail on."""
    for path in folder.rglob("*"):
        if fault := _fault(path):
            raise InputError(f"{printable(path)} {fault}")


def unstored_files(repo: Any, folder: Path) -> set[Path]:
    """The files that DVC skips."""
    return set(filter(Path.is_file, folder.rglob("*"))) - set(_stored_files(repo, folder))


def store_folder(repo: Any, folder: Path) -> str:
    """Returns the folder's DVC hash, once the cache holds all that it stands for. No .dvc file is written."""
    from dvc_data.hashfile.hash_info import HashInfo

    check_storable(folder)
    if ignored := sorted(unstored_files(repo, folder).intersection(files_read(folder))):
        names = listed([printable(path.relative_to(folder)) for path in ignored])
        raise InputError(
            f"DVC would not store these files of data/{folder.name}: {names}. "
            "Remove the line of .dvcignore that matches them, or the .dvc or .git folder that they lie by."
        )
    hashes = {path: md5_of(path) for path in _stored_files(repo, folder)}
    for path, md5 in hashes.items():
        _store_object(repo.cache.local, md5, partial(shutil.copyfile, path))
    listing = _listing(folder, hashes)
    _store_object(repo.cache.local, listing.oid, lambda target: target.write_bytes(listing.as_bytes()))
    # So that DVC's own commands see an edit that kept the size and time.
    repo.state.save_many([(str(path), HashInfo("md5", md5), None) for path, md5 in hashes.items()], repo.fs)
    return str(listing.oid)


def check_restored(folder: Path, version: str) -> None:
    """DVC trusts its cache, so a damaged object there would be read as if it were the recorded version."""
    from dvc_data.hashfile.hash import hash_file
    from dvc_objects.fs.local import localfs

    files = list(filter(Path.is_file, folder.rglob("*")))
    for algorithm in ("md5", "md5-dos2unix"):  # DVC 2 hashed text without its carriage returns
        hashes = {path: hash_file(str(path), localfs, algorithm)[1].value for path in files}
        if _listing(folder, hashes).oid == version:
            return
    raise InputError(
        f"What DVC holds for data/{folder.name} is not version {version}: its cache or remote is damaged. "
        f"Add the original files again with `nudgeflow data add {folder.name} FILE`, or `dvc pull` into an empty cache."
    )


def _fault(path: Path) -> str | None:
    if path.is_symlink() and path.is_dir():
        return "is a link to a folder, which DVC cannot store. Put a copy there, as `nudgeflow data add` does."
    if not (path.is_file() or path.is_dir()):
        return "is a broken link, a pipe or a device, which DVC cannot store. Remove it."
    if not os.access(path, os.R_OK):
        return "cannot be read. Check its permissions."
    if path.name == ".dvcignore":
        return "is inside a dataset, where DVC does not allow it. Remove it."
    if os.fsencode(path.name).decode(errors="replace") != path.name:
        return "has a name that is not UTF-8, which DVC cannot store. Rename it."
    return None


def _stored_files(repo: Any, folder: Path) -> list[Path]:
    return [Path(path) for path in repo.dvcignore.find(repo.fs, str(folder))]


def _listing(folder: Path, hashes: Mapping[Path, str | None]) -> Any:
    """DVC's object for a folder: the names and hashes of its files."""
    from dvc_data.hashfile.hash_info import HashInfo
    from dvc_data.hashfile.tree import Tree

    tree = Tree()
    for path, md5 in hashes.items():
        tree.add(path.relative_to(folder).parts, None, HashInfo("md5", md5))
    tree.digest()
    return tree


def _store_object(cache: Any, oid: str, write: Callable[[Path], object]) -> None:
    """An object that is there already is checked, and replaced if it is damaged.

    The cache's own `add` trusts any read-only object, and leaves partial files behind on a full disk.
    """
    target, md5 = Path(cache.oid_to_path(oid)), oid.removesuffix(".dir")
    if target.exists() and md5_of(target) == md5:
        return
    cache.makedirs(str(target.parent))
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        write(draft)
        if md5_of(draft) != md5:
            raise RuntimeError("A dataset changed while it was being stored.")
        cache.protect(str(draft))
        rename_durably(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def md5_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, partial(hashlib.md5, usedforsecurity=False)).hexdigest()
