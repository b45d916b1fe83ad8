"""Which of a dataset's files are later than which. The order is stored beside them, so every copy reads alike."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from nudgeflow.data.readers.folders import ORDER_LIST, find_files, list_folder
from nudgeflow.system.errors import InputError
from nudgeflow.system.files import read_json, write_json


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
    path = folder / ORDER_LIST
    try:
        order = read_json(path) if path.exists() else []
    except ValueError:
        order = None
    if not isinstance(order, list) or not all(map(_is_names, order)):
        raise InputError(f'{path} is damaged. List the additions, oldest first, as in [["old.csv"], ["new.csv"]].')
    present = {entry.name for entry in list_folder(folder)} - {ORDER_LIST}
    listed = [[name for name in names if name in present] for names in order]
    return list(filter(None, [*listed, sorted(present.difference(*listed))]))


def write_order(folder: Path, order: Sequence[Sequence[str]]) -> None:
    if len(order) > 1:
        write_json(folder / ORDER_LIST, order)


def _positions(folder: Path) -> dict[str, int]:
    order = read_order(folder) if (folder / ORDER_LIST).exists() else []
    return {name: position for position, names in enumerate(order) for name in names}


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)
