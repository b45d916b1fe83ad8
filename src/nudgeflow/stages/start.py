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
from nudgeflow.feedback.records import ERASED, RATED
from nudgeflow.models.chat import Chat
from nudgeflow.pipeline.context import Context
from nudgeflow.pipeline.stage import UP_TO_DATE, recipe_digest
from nudgeflow.pipeline.store import MANIFEST
from nudgeflow.system.files import read_json, read_json_lines, write_json
from nudgeflow.system.links import share_weights
from nudgeflow.tracking.registry import LINEAGE
from nudgeflow.tracking.version_rows import VersionRows, gold_hashes


def run(context: Context) -> dict[str, Any]:
    registry, model = context.registry, context.settings.model
    version = registry.champion() if model.start_from == "champion" else registry.resolve(str(model.start_from))
    if version is None:
        return _skip(context, "There was no champion yet")
    if not version.is_ours:
        raise InputError(f"nudgeflow did not register version {version.number}. Set model.start_from to base.")
    lineage = registry.read(version.run_id, LINEAGE)
    base = lineage["base_model"]
    if base["fingerprint"] != context.key_inputs["models"][0]:
        cause = f"Version {version.number} comes from another base model ({base['name']} at {base['fingerprint']})"
        if model.start_from != "champion":
            raise InputError(f"{cause}. Name that one in model.name and model.revision, or change model.start_from.")
        return _skip(context, cause)
    rows = VersionRows.fetch(registry, version.run_id)
    if model.start_from == "champion" and (withdrawal := _withdrawal(context, rows, version.number)):
        return _skip(context, withdrawal)
    if version.facts.get("erased") or _erased(context, rows):
        cause = f"Version {version.number} has learnt from answers that were erased"
        if model.start_from != "champion":
            raise InputError(f"{cause}, so it cannot be continued. Change model.start_from.")
        return _skip(context, cause)
    folder = context.output / "model"
    with registry.weights(version.number) as weights:
        shutil.move(weights, folder)
    if stored := registry.local_weights(version.number):
        share_weights(stored, folder)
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
    if context.settings.feedback.dataset and not new and _is_up_to_date(context, rows, lineage):
        (context.output / UP_TO_DATE).touch()
    result = {"version": version.number, "weights_sha256": version.facts["weights_sha256"], "new_rows": len(new)}
    if ratings := context.inputs.get("ratings"):
        result["learnt_ratings"] = sum(row["id"] in rows.ratings for row in read_json_lines(ratings.folder / RATED))
    return result


def _is_up_to_date(context: Context, rows: VersionRows, lineage: dict[str, Any]) -> bool:
    """Whether SFT and RL would only repeat what the version has had, and undo part of what ratings have taught it."""
    golds = gold_hashes(context.problems("train"))
    has_rows = golds.keys() <= rows.trained_on and not rows.changed(golds)
    return has_rows and lineage.get("recipe") == recipe_digest(context.key_inputs)


def _erased(context: Context, rows: VersionRows) -> int:
    ratings = context.inputs.get("ratings")
    return len(rows.ratings.keys() & read_json(ratings.folder / ERASED)) if ratings else 0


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
