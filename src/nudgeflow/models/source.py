"""Where a model's files are, and what identifies them. Imports no torch."""

import hashlib
import re
from pathlib import Path

from nudgeflow.system.errors import InputError

TINY, SMALL = "builtin:tiny", "builtin:small"
BUILTIN = (TINY, SMALL)


def fingerprint(name: str, revision: str | None = None) -> str:
    """The hub commit of a model, or a hash of its folder."""
    if name in BUILTIN:
        return name
    if Path(name).is_dir():
        return _hash_folder(Path(name))
    if revision and re.fullmatch(r"[0-9a-f]{40}", revision):
        return revision
    return _hub_commit(name, revision)


def _hash_folder(folder: Path) -> str:
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} has no config.json. Name a folder written by save_pretrained, or a hub model.")
    digest = hashlib.sha256()
    for path in sorted(path for path in folder.iterdir() if path.is_file()):
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _hub_commit(name: str, revision: str | None) -> str:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

    try:
        # The cache names a snapshot's folder after its commit, and answers by itself when the hub is away.
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
    except (HfHubHTTPError, HFValidationError, LocalEntryNotFoundError) as error:
        at = f" at revision {revision!r}" if revision else ""
        raise InputError(
            f"The model {name!r}{at} is not a folder, and the hub did not serve it ({str(error).splitlines()[0]}). "
            "Check the name and the network, or set HF_TOKEN for a private model."
        ) from error
