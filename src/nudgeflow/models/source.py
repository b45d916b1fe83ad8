"""Where a model's files are, and what identifies them. Imports no torch."""

import hashlib
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from nudgeflow.errors import InputError
from nudgeflow.system.files import digest_value, read_json

TINY, SMALL, VISION = "builtin:tiny", "builtin:small", "builtin:vision"
BUILTIN = (TINY, SMALL, VISION)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FOLDER = "adapter"  # in the folder of a model that was trained with LoRA


def fingerprint(name: str, revision: str | None = None) -> str:
    """The hub commit of a model, or a hash of its folder. That of a PEFT adapter covers its base, unless pinned."""
    if name in BUILTIN:
        return name
    if not Path(name).is_dir() and revision and re.fullmatch(r"[0-9a-f]{40}", revision):
        return revision
    own = _hash_folder(Path(name)) if Path(name).is_dir() else _hub_commit(name, revision)
    return digest_value([own, fingerprint(*base)]) if (base := adapter_base(name, revision)) else own


def adapter_base(name: str, revision: str | None = None) -> tuple[str, str | None] | None:
    """The name and revision of the model under a PEFT adapter. None for a whole model."""
    if (
        name in BUILTIN
        or model_file(name, revision, "config.json")
        or not (path := model_file(name, revision, ADAPTER_CONFIG))
    ):
        return None
    config = read_json(path)
    base = config.get("base_model_name_or_path") or ""
    if base == name or not (base in BUILTIN or model_file(base, config.get("revision"), "config.json")):
        raise InputError(
            f"{name} is a PEFT adapter of {base!r}, which is not to be found. "
            f"Correct base_model_name_or_path in its {ADAPTER_CONFIG}."
        )
    return base, config.get("revision")


def model_file(name: str, revision: str | None, file: str) -> Path | None:
    """One of a folder's or a hub model's files, if it can be had."""
    if Path(name).is_dir():
        return path if (path := Path(name, file)).is_file() else None
    return _hub_file(name, revision, file)


@cache
def _hub_file(name: str, revision: str | None, file: str) -> Path | None:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError

    with suppress(EntryNotFoundError, HfHubHTTPError, HFValidationError):  # whoever loads the model says what is wrong
        cached = try_to_load_from_cache(name, file, revision=revision)
        return Path(cached if isinstance(cached, str) else hf_hub_download(name, file, revision=revision))
    return None


def _hash_folder(folder: Path) -> str:
    if not (folder / "config.json").is_file() and not (folder / ADAPTER_CONFIG).is_file():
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
        file = ADAPTER_CONFIG if adapter_base(name, revision) else "config.json"
        return Path(hf_hub_download(name, file, revision=revision)).parent.name
    except (HfHubHTTPError, HFValidationError, LocalEntryNotFoundError) as error:
        at = f" at revision {revision!r}" if revision else ""
        raise InputError(
            f"The model {name!r}{at} is not a folder, and the hub did not serve it ({str(error).splitlines()[0]}). "
            "Check the name and the network, or set HF_TOKEN for a private model."
        ) from error
