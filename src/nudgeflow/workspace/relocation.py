"""Points the embedded MLflow store at its own files, after its workspace was moved or copied.

MLflow records where each run's and each model's files are as an absolute path.
"""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from nudgeflow.system.errors import FatalError

PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
    ("trace_tags", "value"),
)
EXPERIMENT_FOLDER = re.compile(r"(file://.*)/(\.nudgeflow/mlflow/artifacts/.+)")
BUSY_SECONDS = 120


def relocate_artifacts(database: Path, root: Path) -> None:
    """`root` is the workspace as it is placed now. Nothing is written unless a path has to change."""
    try:
        with closing(sqlite3.connect(database, timeout=BUSY_SECONDS)) as connection, connection:
            for old, new in list(_moves(connection, root)):
                for table, column in PATH_COLUMNS:
                    connection.execute(
                        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                        f"WHERE instr({column} || '/', :old || '/') = 1",
                        {"old": old, "new": new},
                    )
    except sqlite3.DatabaseError as error:
        remedy = "Check that it is whole and writable, and that its disk has room."
        raise FatalError(f"Cannot use MLflow's database {database}: {error}. {remedy}") from error


def _moves(connection: sqlite3.Connection, root: Path) -> Iterator[tuple[str, str]]:
    if not connection.execute("PRAGMA table_info(experiments)").fetchall():  # MLflow has yet to make its tables
        return
    for (location,) in connection.execute("SELECT artifact_location FROM experiments").fetchall():
        if (match := EXPERIMENT_FOLDER.fullmatch(location or "")) is None or match[1] == root.as_uri():
            continue
        ours = f"{root.as_uri()}/{match[2]}"
        if _path(ours).exists() or not _path(location).exists():  # or else another workspace shares this database
            yield location, ours
            yield str(_path(match[1]) / "mlruns"), str(root / "mlruns")  # where experiments go by default


def _path(uri: str) -> Path:
    return Path(url2pathname(urlsplit(uri).path))
