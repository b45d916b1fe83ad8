"""The rows that the settings keep out of training or scoring after `prepare`, each with the setting to change.

They are worked out at each run, since those settings are not in the key of `prepare`.
"""

from collections.abc import Iterator
from typing import Any

from nudgeflow.config.pipeline import SPLITS
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.store import LENGTHS
from nudgeflow.system.files import read_json


def omissions(pipeline: Pipeline) -> list[str]:
    if pipeline.settings.gym or "prepare" not in pipeline.finished:
        return []
    return [*_from_training(pipeline), *_from_scoring(pipeline)]


def set_sizes(prepared: dict[str, Any]) -> dict[str, int]:
    """The rows of each set that is scored, from the result of `prepare`."""
    return {name: prepared[name] for name in SPLITS} | prepared["benchmarks"]


def _from_training(pipeline: Pipeline) -> Iterator[str]:
    settings, sizes = pipeline.settings, pipeline.finished["prepare"].result
    if settings.distil:
        sizes = pipeline.finished["distil"].result if "distil" in pipeline.finished else {"sft": 0}
    if settings.sft and not settings.data.sft and 0 < sizes["sft"] < sizes["train"]:
        skipped = sizes["train"] - sizes["sft"]
        yield f"SFT skips {skipped:,} of the {sizes['train']:,} training rows, as they have no solution."
    if settings.sft and (cap := settings.sft.max_rows) and cap < sizes["sft"]:
        yield f"SFT uses at most {cap:,} of its {sizes['sft']:,} rows. To use them all, remove sft.max_rows."
    for name, manifest in pipeline.finished.items():
        if name.startswith("rl:") and (overlong := manifest.result.get("overlong_rows")):
            yield f"{name} left out a pair {overlong:,} times, as it is longer than the context of model.name."


def _from_scoring(pipeline: Pipeline) -> Iterator[str]:
    evaluation = pipeline.settings.evaluation
    for name, rows in set_sizes(pipeline.finished["prepare"].result).items():
        if (cap := evaluation.cap(name)) and cap < rows:
            yield f"Only {cap:,} of the {rows:,} rows of {name} are scored. For more, raise evaluation.max_problems."
    lengths = dict(read_json(pipeline.folder("prepare") / LENGTHS)["scored_answers"])
    if too_long := sum(rows for length, rows in lengths.items() if length > evaluation.max_new_tokens):
        yield (
            f"{too_long:,} of the {sum(lengths.values()):,} golds or solutions in the scored sets have over "
            f"{evaluation.max_new_tokens:,} tokens, so an answer like them is cut. "
            f"To leave room for all, set evaluation.max_new_tokens to {max(lengths)}."
        )
