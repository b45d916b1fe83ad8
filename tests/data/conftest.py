import json
from pathlib import Path

import pytest
from inprocess import InProcess

from nudgeflow.config.data import DataSettings
from nudgeflow.data.ingest import ingest
from nudgeflow.data.prepare import prepare


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    """A new workspace, to copy."""
    return InProcess.init(tmp_path_factory.mktemp("template")).root


@pytest.fixture
def jsonl(tmp_path):
    def write(rows, name="rows"):
        path = tmp_path / f"{name}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return write


@pytest.fixture
def ingested(tmp_path_factory, jsonl):
    """Ingest datasets given as rows or paths. Returns the settings and the folder."""

    def run(datasets, **options):
        settings = DataSettings(**{"train": next(iter(datasets))} | options)
        locations = {name: rows if isinstance(rows, Path) else jsonl(rows, name) for name, rows in datasets.items()}
        folder = tmp_path_factory.mktemp("ingested")
        ingest(settings, locations, folder)
        return settings, folder

    return run


@pytest.fixture
def prepared(ingested, tmp_path_factory):
    def run(datasets, kept=None, **options):
        output = tmp_path_factory.mktemp("prepared")
        counts = prepare(
            *ingested(datasets, **options), output, lambda rows: [len(row.text.split()) for row in rows], kept
        )
        return counts, output

    return run
