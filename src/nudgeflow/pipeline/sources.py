"""Writes down, once, how to read each dataset that `data add` did not bring in."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nudgeflow.config.data import Reading, Source
from nudgeflow.config.loading import parse_settings, read_params
from nudgeflow.config.pipeline import SAMPLE_DATASET
from nudgeflow.config.settings import Settings
from nudgeflow.errors import InputError
from nudgeflow.pipeline.store import MANIFEST
from nudgeflow.system.files import read_json
from nudgeflow.workspace.datasets import is_generated_sample
from nudgeflow.workspace.params import editing_params
from nudgeflow.workspace.repository import Workspace
from nudgeflow.workspace.revision import fetched_folder

FORMER_FALLBACK = "cp1252"  # what earlier releases took a file for that was not Unicode


def write_down_sources(workspace: Workspace, settings: Settings) -> dict[str, Source]:
    """Returns what it added to params.yaml. The local datasets must be on disk.

    Generated data and a source that `--set` changes have no place there, so `ingest` works those out.
    """
    names = [name for name in settings.data.names if not settings.data.source(name).is_complete]
    if settings.gym or not names:
        return {}
    written, found = parse_settings(read_params(workspace.params)).data, {}
    for name in names:
        if written.source(name) == settings.data.source(name) and not _is_generated(workspace, settings, name):
            with suppress(ConnectionError), _files(workspace, settings, name) as folder:  # `ingest` would try again
                found[name] = source_of(workspace, settings, name, folder)
    found = {name: source for name, source in found.items() if source.is_complete}
    with editing_params(workspace) as params:
        for name, source in found.items():
            params.set_source(name, source)
            print(f"params.yaml now says how {name} is read: {describe_source(source)}. Commit it.", file=sys.stderr)
    return found


def source_of(workspace: Workspace, settings: Settings, name: str, folder: Path) -> Source:
    """A dataset that an earlier release read keeps the columns that it was taken to have."""
    from nudgeflow.data.inference import Inference
    from nudgeflow.data.readers.text import UndecodableError
    from nudgeflow.data.rows import data_files

    source, was_read = settings.data.source(name), _was_guessed_at_each_run(workspace, name)
    inference = Inference(settings.model.prompt, settings.is_maths.get(name), by_headers_alone=was_read)
    while not source.is_complete:
        try:
            return inference.source([folder], source)
        except UndecodableError as error:
            file = next((each.name for each in data_files([folder]) if each.path == error.path), None)
            if not was_read or file is None or source.of_file(file).encoding:
                raise in_settings(error, name) from error
            source = source.model_copy(update={"files": source.files | {file: Reading(encoding=FORMER_FALLBACK)}})
        except InputError as error:
            raise in_settings(error, name) from error
    return source


def in_settings(error: InputError, name: str) -> InputError:
    example = "`--column answer=team` is `columns: {answer: team}`"
    return InputError(
        f"{error}\nFor the dataset {name}, options go under data.sources.{name} in params.yaml: {example}."
    )


def describe_source(source: Source) -> str:
    roles = [f"{role} {' and '.join(named)}" for role, named in source.roles.items() if named]
    encodings = sorted({f"encoding {each.encoding}" for each in source.files.values() if each.encoding})
    grader = [f"grader {source.grader}"] if source.grader else []
    return "; ".join([f"layout {' and '.join(source.layouts)}", *roles, *grader, *encodings])


def _is_generated(workspace: Workspace, settings: Settings, name: str) -> bool:
    if name == SAMPLE_DATASET and settings.sample_data:
        return is_generated_sample(workspace, settings.sample_data)
    return settings.data.source(name).chains is not None


def _was_guessed_at_each_run(workspace: Workspace, name: str) -> bool:
    """Those releases had no setting `files`."""
    for path in workspace.state("stages").glob(f"ingest/*/{MANIFEST}"):
        with suppress(OSError, ValueError, KeyError):
            if "files" not in read_json(path)["ingredients"]["settings"]["data"]["sources"][name]:
                return True
    return False


@contextmanager
def _files(workspace: Workspace, settings: Settings, name: str) -> Iterator[Path]:
    from nudgeflow.data.remote import fetch

    source, commit = settings.data.source(name), settings.schedule.commit
    if not source.is_remote:
        yield fetched_folder(workspace, commit, name) if commit else workspace.dataset(name)
        return
    with tempfile.TemporaryDirectory(dir=workspace.state("tmp")) as scratch:
        fetch(source, Path(scratch))
        yield Path(scratch)
