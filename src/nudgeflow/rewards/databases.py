"""Which files `rewards.database` names."""

import glob
import hashlib
import re
from pathlib import Path

from nudgeflow.config.prompt_template import PLACEHOLDER, cell_text
from nudgeflow.problem import Problem
from nudgeflow.system.errors import InputError


def database_of(problem: Problem, setting: str) -> Path:
    def cell(found: re.Match[str]) -> str:
        name = cell_text(problem.columns.get(re.sub(r"[\s-]+", "_", found[2] or "").casefold()))
        if not re.fullmatch(r"\w[\w .-]*", name):
            raise InputError(
                f"rewards.database has {found[0]}, but the row {problem.text[:60]!r} has {name!r} there. Give each row "
                f"a plain name in that column, or use one of: {', '.join(problem.columns) or '(none)'}."
            )
        return name

    if not (path := Path(PLACEHOLDER.sub(cell, setting))).is_file():
        raise InputError(f"There is no database {path}. Put it there, or correct rewards.database.")
    return path.resolve()


def digest_databases(setting: str) -> str:
    """Of every file that it may name, so that changed data is graded anew."""
    digest = hashlib.sha256()
    names = sorted(glob.glob(PLACEHOLDER.sub("*", glob.escape(setting))))  # noqa: PTH207, as it may be absolute
    if not (files := [Path(name) for name in names if Path(name).is_file()]):
        raise InputError(f"There is no database {setting}. Put it there, or correct rewards.database.")
    for path in files:
        for part in filter(Path.is_file, (path, path.with_name(f"{path.name}-wal"))):
            with part.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").digest()
                digest.update(part.name.encode() + content if file.tell() else b"")  # reading may leave an empty log
    return digest.hexdigest()
