"""Writes the final model as a plain Hugging Face folder."""

import hashlib
from pathlib import Path
from typing import Any

from nudgeflow.stages.context import Context
from nudgeflow.training import export_model


def run(context: Context) -> dict[str, Any]:
    (last,) = context.stage.inputs
    source = context.pipeline.folder(last) / "model"
    export_model(context.settings.model, source, context.output, context.settings.export.dtype)
    return {"weights_sha256": _weights_sha256(context.output)}


def _weights_sha256(folder: Path) -> str:
    """The same as `cat *.safetensors | sha256sum`."""
    digest = hashlib.sha256()
    for shard in sorted(folder.glob("*.safetensors")):
        with shard.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()
