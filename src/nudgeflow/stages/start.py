"""Fetches the registered version that training continues.

The champion is not part of this stage's key. So its cached output is what holds a run to its starting point,
through retries, a resumed run and the run's own promotion.
"""

import shutil
from typing import Any

from nudgeflow.models.chat import Chat
from nudgeflow.pipeline.context import Context
from nudgeflow.pipeline.store import MANIFEST
from nudgeflow.system.errors import InputError
from nudgeflow.system.files import write_json


def run(context: Context) -> dict[str, Any]:
    registry, model = context.registry, context.settings.model
    version = registry.champion() if model.start_from == "champion" else registry.resolve(str(model.start_from))
    if version is None:
        return _skip(context, "There was no champion yet")
    if "gate_key" not in version.tags:
        raise InputError(f"nudgeflow did not register version {version.version}. Set model.start_from to base.")
    base = registry.read(str(version.run_id), "lineage.json")["base_model"]
    if base["fingerprint"] != context.ingredients["models"][0]:
        cause = f"Version {version.version} comes from another base model ({base['name']} at {base['fingerprint']})"
        if model.start_from != "champion":
            raise InputError(f"{cause}. Name that one in model.name and model.revision, or change model.start_from.")
        return _skip(context, cause)
    folder = context.output / "model"
    with registry.weights(int(version.version)) as weights:
        shutil.move(weights, folder)
    (folder / MANIFEST).unlink(missing_ok=True)  # its export's
    if not context.settings.gym:
        Chat(model).save(folder)  # with the chat template that the settings now ask for
    write_json(context.output / "trained_on.json", registry.read(str(version.run_id), "trained_on.json"))
    context.notes.append(f"Training started from version {version.version}.")
    return {"version": int(version.version), "weights_sha256": version.tags["weights_sha256"]}


def _skip(context: Context, cause: str) -> dict[str, Any]:
    context.notes.append(f"{cause}, so training started from the base model.")
    return {"skipped": True}
