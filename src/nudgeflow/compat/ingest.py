"""`ingest_files` under its released name, whose last argument was `whole`."""

from pathlib import Path
from typing import Any

from nudgeflow.config.data import Source
from nudgeflow.data.ingest import ingest_files


def ingest_dataset(name: str, paths: list[Path], source: Source, output: Path, whole: bool = False) -> dict[str, Any]:
    return ingest_files(name, paths, source, output, keep_duplicates=whole)
