"""A git and DVC repository with params.yaml, and where nudgeflow keeps its state inside it."""

import os
import re
import shutil
import sqlite3
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from filelock import FileLock

from nudgeflow.errors import FatalError, InputError
from nudgeflow.redaction import without_credentials
from nudgeflow.system.files import write_text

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

STATE = ".nudgeflow"


def _relocate_artifacts(database: Path, root: Path) -> None:
    """Point MLflow's absolute artifact paths at `root`, where the workspace is now. It writes only if they differ.

    MLflow has no API that changes where an experiment, a run or a model keeps its files, so this edits its tables.
    """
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


@dataclass(frozen=True)
class Workspace:
    root: Path

    @classmethod
    def find(cls) -> "Workspace | None":
        """The one that the current folder is in."""
        here = Path.cwd()
        return next((cls(folder) for folder in (here, *here.parents) if (folder / "params.yaml").is_file()), None)

    @classmethod
    def enter(cls) -> "Workspace":
        """Move to the root of the current workspace, which the paths in its settings are relative to."""
        if (workspace := cls.find()) is None:
            remedy = "Make one with `nudgeflow init DIR`."
            raise InputError(f"{Path.cwd()} is not in a workspace: it has no params.yaml. {remedy}")
        os.chdir(workspace.root)
        workspace.relocate()
        return workspace

    @property
    def params(self) -> Path:
        return self.root / "params.yaml"

    def dataset(self, name: str) -> Path:
        return self.root / "data" / name

    def state(self, *parts: str) -> Path:
        """A folder of embedded state, made if need be. Git ignores all of it."""
        folder = self.root.joinpath(STATE, *parts)
        folder.mkdir(parents=True, exist_ok=True)
        if not (ignore := self.root / STATE / ".gitignore").exists():
            ignore.write_text("*\n")
        return folder

    @property
    def tracking_uri(self) -> str:
        self.relocate()  # here, as every way into MLflow begins with its address
        if os.environ.get("MLFLOW_TRACKING_URI", "").lower().startswith("databricks"):
            raise InputError(
                "MLFLOW_TRACKING_URI names Databricks, which nudgeflow does not support: its registry cannot search "
                "versions by tag. Give the http address of an MLflow server, or unset it."
            )
        return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{self.state('mlflow') / 'mlflow.db'}"

    def relocate(self) -> None:
        """See that a moved or copied workspace reads and writes its own files."""
        if (database := self.root / STATE / "mlflow" / "mlflow.db").exists():
            _relocate_artifacts(database, self.root.resolve())

    @property
    def registry_id_override(self) -> Path:
        """A file that only a pool worker's workspace has, as a worker may reach MLflow by another address."""
        return self.root / STATE / "registry-id"

    def registry_id(self) -> str:
        """Tells one MLflow store from another, including an embedded one that was deleted and made again."""
        if self.registry_id_override.exists():
            return self.registry_id_override.read_text()
        if uri := os.environ.get("MLFLOW_TRACKING_URI"):
            return without_credentials(uri)
        marker = self.state("mlflow") / "id"
        with self.lock("registry-id"):
            if not marker.exists():
                write_text(marker, uuid.uuid4().hex)
        return marker.read_text()

    def lock(self, name: str) -> FileLock:
        """Excludes other processes. The system releases it if its holder dies."""
        return FileLock(self.state("locks") / name)

    def git(self, *arguments: str) -> str | None:
        """What a git command prints, or None if it fails."""
        if shutil.which("git") is None:
            raise FatalError("A workspace needs git, which is not on the PATH. Install it.")
        done = subprocess.run(["git", *arguments], cwd=self.root, capture_output=True, text=True, check=False)
        return done.stdout.strip() if done.returncode == 0 else None
