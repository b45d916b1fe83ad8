"""Which of a folder's files are read, and in what order. The order is stored beside them, so every copy agrees."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from nudgeflow.errors import InputError
from nudgeflow.system.files import read_json, write_json

SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".xlsx")
NOT_DATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "metadata.json"}
SET_ASIDE = (".", "_", "~$")  # how hidden files, Spark's working files and Excel's locks begin
INCLUDE_LIST = ".nudgeflow-include"  # the files and folders beside it that are read whatever they are called
ORDER_LIST = ".nudgeflow-order"  # the files and folders beside it, in the order that they were added
APPS_FILES = {
    "question": "question.txt",
    "input_output": "input_output.json",
    "solutions": "solutions.json",
    "starter_code": "starter_code.py",
    "metadata": "metadata.json",
}
SAVED_STATE, SAVED_SPLITS = "state.json", "dataset_dict.json"  # of the `datasets` library's save_to_disk
NAMES_SHOWN = 10


def find_files(path: Path) -> list[Path]:
    """The file itself, or the shards and APPS problem folders under a folder, in a fixed order."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"{path} is a pipe or a device. Save the rows to a file first.")
    files = [entry for entry, is_read in _entries(path) if is_read]
    if not files:
        raise no_data_files(str(path), unread_names(path))
    return files


def unread_names(path: Path) -> list[str]:
    """What `find_files` leaves out of a folder. A folder that is left out whole has a slash after its name."""
    unread = [entry for entry, is_read in _entries(path) if not is_read] if path.is_dir() else []
    return [printable(entry.relative_to(path)) + ("/" if entry.is_dir() else "") for entry in unread]


def files_read(folder: Path) -> Iterator[Path]:
    """Every file that reading the folder opens."""
    for entry in (entry for entry, is_read in _entries(folder) if is_read):
        if entry.is_dir():
            yield from filter(Path.is_file, (entry / name for name in APPS_FILES.values()))
        else:
            yield entry
    yield from (state for state in folder.rglob(SAVED_STATE) if _saved_shards(state.parent))
    yield from folder.rglob(INCLUDE_LIST)
    yield from folder.rglob(ORDER_LIST)


def include(folder: Path, names: Sequence[str]) -> None:
    """Have these entries of the folder read, even if their names would leave them out."""
    if needed := [name for name in names if not is_read_by_name(folder / name)]:
        write_json(folder / INCLUDE_LIST, sorted({*_included(folder), *needed}))


def is_read_by_name(entry: Path) -> bool:
    return not entry.name.startswith(SET_ASIDE) and (entry.is_dir() or is_data_file(entry))


def is_data_file(path: Path) -> bool:
    return suffix(path) in SUFFIXES and path.name not in NOT_DATA


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def describe_unread(where: str, names: Sequence[str]) -> str:
    return f"Not read in {where}: {listed(names)}. If one holds rows, give it a name such as rows.jsonl or rows.csv."


def no_data_files(where: str, unread: Sequence[str]) -> InputError:
    rule = f"Their names end in {', '.join(SUFFIXES)}, or that and .gz, and do not begin with '.' or '_'."
    return InputError(f"{where} holds no data files{f', only {listed(unread)}' if unread else ''}. {rule}")


def listed(names: Sequence[str]) -> str:
    more = len(names) - NAMES_SHOWN
    return ", ".join(names[:NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def printable(path: Path) -> str:
    """A name may hold line breaks, or bytes that are no text."""
    return str(path) if str(path).isprintable() else repr(os.fsencode(path))[1:]


def leads_back(entry: Path, parents: Sequence[Path]) -> bool:
    """Whether it is a link to a folder above it, which would never end."""
    return entry.is_symlink() and any(parent.resolve().is_relative_to(os.path.realpath(entry)) for parent in parents)


def list_folder(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except PermissionError as error:
        raise InputError(f"Cannot read {folder}. Check its permissions.") from error


def additions(path: Path) -> list[list[Path]]:
    """The files to read, the oldest addition first. The files of one addition have no order among themselves."""
    positions = cache(_positions)
    found = defaultdict(list)
    for file in find_files(path):
        folder, rank = path, []
        for name in file.relative_to(path).parts:
            if order := positions(folder):
                rank.append(order[name])
            folder /= name
        found[tuple(rank)].append(file)
    return [found[rank] for rank in sorted(found)]


def read_order(folder: Path) -> list[list[str]]:
    """The names of the folder's entries, by addition. Those that no addition lists were put there last."""
    order = _read_list(path := folder / ORDER_LIST)
    if order is None or not all(map(_is_names, order)):
        raise InputError(f'{path} is damaged. List the additions, oldest first, as in [["old.csv"], ["new.csv"]].')
    present = {entry.name for entry in list_folder(folder)} - {ORDER_LIST}
    listed = [[name for name in names if name in present] for names in order]
    return list(filter(None, [*listed, sorted(present.difference(*listed))]))


def write_order(folder: Path, order: Sequence[Sequence[str]]) -> None:
    if len(order) > 1:
        write_json(folder / ORDER_LIST, order)


def _entries(folder: Path, parents: Sequence[Path] = ()) -> Iterator[tuple[Path, bool]]:
    """Each entry, and whether it is read."""
    entries, parents = list_folder(folder), [*parents, folder]
    if (folder / APPS_FILES["question"]).is_file():
        yield folder, True
        yield from ((entry, False) for entry in entries if entry.name not in APPS_FILES.values())
        return
    _refuse_splits(folder, entries)
    shards = _saved_shards(folder)
    included = [*_included(folder), *shards]
    for entry in entries:
        is_read = (entry.name in included or is_read_by_name(entry)) and not leads_back(entry, parents)
        if is_read and entry.is_dir():
            yield from _entries(entry, parents)
        elif entry.name not in (INCLUDE_LIST, ORDER_LIST) and not (shards and entry.name in NOT_DATA):
            yield entry, is_read


def _refuse_splits(folder: Path, entries: Sequence[Path]) -> None:
    splits = [entry.name for entry in entries if _saved_shards(entry)] if folder / SAVED_SPLITS in entries else []
    if len(splits) > 1:
        example = Path(folder.name, "train" if "train" in splits else splits[0])
        raise InputError(
            f"{folder} holds the splits {listed(splits)}, which must not be mixed. "
            f"Name one subfolder, such as {example}."
        )


def _saved_shards(folder: Path) -> list[str]:
    """The Arrow files of a saved dataset. Others beside them are caches of changed copies."""
    if not (state := folder / SAVED_STATE).is_file():
        return []
    try:
        shards = [shard["filename"] for shard in read_json(state)["_data_files"]]
    except (ValueError, KeyError, TypeError):  # another program's
        return []
    if missing := [name for name in shards if not (folder / name).is_file()]:
        raise InputError(f"{folder} lacks {listed(missing)}, which its {SAVED_STATE} lists. Copy the whole folder.")
    return shards


def _included(folder: Path) -> list[str]:
    if (names := _read_list(path := folder / INCLUDE_LIST)) is None:
        raise InputError(f'{path} is damaged. Make it a JSON list of the names to read, such as ["rows.txt"].')
    return names


def _read_list(path: Path) -> list[Any] | None:
    """Empty if there is no such file, and None if it holds no JSON list."""
    try:
        value = read_json(path) if path.exists() else []
    except ValueError:
        return None
    return value if isinstance(value, list) else None


def _positions(folder: Path) -> dict[str, int]:
    order = read_order(folder) if (folder / ORDER_LIST).exists() else []
    return {name: position for position, names in enumerate(order) for name in names}


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)
