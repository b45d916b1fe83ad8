"""Downloads a dataset from the Hugging Face hub or from another DVC repository, or generates it."""

import re
import shutil
import sys
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from nudgeflow.config.data import Source
from nudgeflow.data.generator import write_chains
from nudgeflow.data.readers.folders import include, is_data_file, listed
from nudgeflow.errors import InputError
from nudgeflow.system.files import digest_file

SPLIT_NAME = re.compile(r"(?<![a-z])(train|test|validation|dev)(?![a-z])")


def fetch(source: Source, destination: Path) -> str:
    """Put the dataset's files in the folder `destination`, and return its commit, or a generated one's hash."""
    destination.mkdir(parents=True, exist_ok=True)
    if source.chains:
        write_chains(destination / "chains.jsonl", source.chains)
        return digest_file(destination / "chains.jsonl")
    return _fetch_from_hub(source, destination) if source.hub else _fetch_from_dvc(source, destination)


def _fetch_from_hub(source: Source, destination: Path) -> str:
    from huggingface_hub import HfApi, errors

    api, name = HfApi(), str(source.hub)
    try:
        info = api.dataset_info(name, revision=source.revision)
        for file in _choose_files(source, [sibling.rfilename for sibling in info.siblings or []]):
            api.hf_hub_download(name, file, repo_type="dataset", revision=info.sha, local_dir=destination)
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"The hub has no dataset {name!r} at revision {source.revision!r} that you may read. "
            "Check the source's `hub` and `revision`, and set HF_TOKEN for a private or gated one."
        ) from error
    shutil.rmtree(destination / ".cache", ignore_errors=True)  # download times, which would change the content hash
    return str(info.sha)


def _choose_files(source: Source, files: list[str]) -> list[str]:
    available = [file for file in files if is_data_file(Path(file))]
    pattern = (source.path or "*").strip("/")
    matching = [file for file in files if fnmatchcase(file, pattern) or fnmatchcase(file, f"{pattern}/*")]
    chosen = [file for file in matching if is_data_file(Path(file))]
    splits = {match[-1] for file in chosen if (match := SPLIT_NAME.findall(file))}
    if not chosen or len(splits) > 1:
        cause = f"mixes the splits {', '.join(sorted(splits))}" if chosen else "matches no data file"
        raise InputError(
            f"In {source.hub}, the path {pattern!r} {cause}. Set the source's `path` to a file, folder or pattern "
            f"among: {', '.join(available[:12]) or '(it has no data files)'}."
        )
    if others := [file for file in matching if not is_data_file(Path(file))]:
        print(f"Not downloaded from {source.hub}, as they are no data files: {listed(others)}.", file=sys.stderr)
    return chosen


def _fetch_from_dvc(source: Source, destination: Path) -> str:
    from dvc.api import DVCFileSystem
    from dvc.exceptions import DvcException
    from dvc_data.index.index import DataIndexDirError
    from scmrepo.exceptions import SCMError

    path = PurePosixPath("/", str(source.path))
    try:
        files = DVCFileSystem(source.repo, rev=source.revision, skip_instance_cache=True)
        try:
            files.get(str(path), str(destination / path.name), recursive=files.isdir(str(path)))
            include(destination, [path.name])
            return str(files.repo.get_rev())
        finally:
            files.close()
    except (DvcException, DataIndexDirError, SCMError, FileNotFoundError) as error:
        raise InputError(
            f"Cannot get {source.path!r} at {source.revision!r} from {source.repo}: {error}. "
            "Check the source's `repo`, `path` and `revision`, and that the data was pushed."
        ) from error
