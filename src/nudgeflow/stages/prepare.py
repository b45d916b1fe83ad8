"""Deduplicates and splits the data, and removes from training whatever is evaluated on."""

from typing import Any

from nudgeflow.data.prepare import prepare
from nudgeflow.models.chat import prompt_token_counter
from nudgeflow.stages.context import Context


def run(context: Context) -> dict[str, Any]:
    count_tokens = prompt_token_counter(context.settings.model)
    counts = prepare(context.settings.data, context.pipeline.folder("ingest"), context.output, count_tokens)
    context.run.attach(context.output / "rejects.jsonl")
    if overlap := [f"{count} in {name}" for name, count in counts["overlap"].items() if count]:
        context.notes.append(f"Rows were removed because they occur in an evaluation set: {', '.join(overlap)}.")
    return counts
