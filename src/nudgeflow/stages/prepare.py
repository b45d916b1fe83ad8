"""Deduplicates and splits the data, and removes from training whatever is evaluated on."""

from typing import Any

from nudgeflow.data.prepare import REMOVALS, prepare
from nudgeflow.data.removals import describe_removals
from nudgeflow.models.chat import prompt_token_counter
from nudgeflow.pipeline.context import Context
from nudgeflow.pipeline.kept_splits import KEPT_SPLITS, read_kept_splits


def run(context: Context) -> dict[str, Any]:
    count_tokens = prompt_token_counter(context.settings.model)
    kept = read_kept_splits(context.workspace)
    counts = prepare(context.settings.data, context.inputs["ingest"].folder, context.output, count_tokens, kept)
    context.run.attach(context.output / "rejects.jsonl")
    context.run.attach(context.output / REMOVALS)
    if kept:
        context.notes.append(f"Rows keep the splits that {KEPT_SPLITS} records. Commit it, so that clones split alike.")
    if overlap := [f"{count} in {name}" for name, count in counts["overlap"].items() if count]:
        context.notes.append(f"Rows were removed because they occur in an evaluation set: {', '.join(overlap)}.")
    if counts["removals"]:
        context.notes.append(describe_removals(counts["removals"]))
    return counts
