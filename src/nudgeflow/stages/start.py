"""Fetches the registered version that training continues, and finds the rows that are new to it.

The champion is not part of this stage's key. So its cached output keeps a run's starting point the same
through retries, a resumed run and the run's own promotion.
"""

import shutil
from dataclasses import replace
from typing import Any

from nudgeflow.config.task_record import TASK_FILE
from nudgeflow.data.ingest import read_entries
from nudgeflow.errors import InputError
from nudgeflow.models.chat import Chat
from nudgeflow.pipeline.context import Context
from nudgeflow.pipeline.store import MANIFEST
from nudgeflow.system.files import write_json
from nudgeflow.tracking.registry import LINEAGE
from nudgeflow.tracking.version_rows import VersionRows, gold_hashes


def run(context: Context) -> dict[str, Any]:
    registry, model = context.registry, context.settings.model
    version = registry.champion() if model.start_from == "champion" else registry.resolve(str(model.start_from))
    if version is None:
        return _skip(context, "There was no champion yet")
    if not version.is_ours:
        raise InputError(f"nudgeflow did not register version {version.number}. Set model.start_from to base.")
    base = registry.read(version.run_id, LINEAGE)["base_model"]
    if base["fingerprint"] != context.key_inputs["models"][0]:
        cause = f"Version {version.number} comes from another base model ({base['name']} at {base['fingerprint']})"
        if model.start_from != "champion":
            raise InputError(f"{cause}. Name that one in model.name and model.revision, or change model.start_from.")
        return _skip(context, cause)
    rows = VersionRows.fetch(registry, version.run_id)
    if model.start_from == "champion" and (withdrawal := _withdrawal(context, rows, version.number)):
        return _skip(context, withdrawal)
    folder = context.output / "model"
    with registry.weights(version.number) as weights:
        shutil.move(weights, folder)
    for name in (MANIFEST, TASK_FILE):  # they describe that version's export
        (folder / name).unlink(missing_ok=True)
    if not context.settings.gym:
        Chat(model).save(folder)  # with the chat template that the settings now ask for
    replace(rows, judged=[]).write(context.output)
    golds = {} if context.settings.gym else gold_hashes(context.problems("sft"))
    new = (golds.keys() - rows.trained_on) | rows.changed(golds)
    write_json(context.output / "new.json", sorted(new))
    mix = f", on {len(new):,} new or corrected rows mixed with old ones" if new and context.settings.sft else ""
    context.notes.append(f"Training started from version {version.number}{mix}.")
    return {"version": version.number, "weights_sha256": version.facts["weights_sha256"], "new_rows": len(new)}


def _withdrawal(context: Context, rows: VersionRows, number: int) -> str | None:
    """A model cannot be made to forget a row, so one that has learnt a withdrawn row is not continued."""
    if context.settings.gym:
        return None
    if rows.golds is None:
        return f"Version {number} has no record of its rows" if rows.trained_on else None
    # A row that `prepare` drops has not been withdrawn. Any that it kept is in this stage's key.
    ingested, names = context.earlier["ingest"].folder, context.settings.data.names
    present = {entry.problem.id for name in names for entry in read_entries(ingested, name)}
    gone = len(rows.trained_on.intersection(rows.golds) - present)
    return f"The data no longer has {gone:,} rows that version {number} was trained on" if gone else None


def _skip(context: Context, cause: str) -> dict[str, Any]:
    context.notes.append(f"{cause}, so training started from the base model.")
    return {"skipped": True}
