"""The shortest length limits that leave room for a workspace's rows, for `plan` to suggest."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from nudgeflow.data.ingest import ingest, read_entries
from nudgeflow.data.lengths import longest_answer, longest_prompt
from nudgeflow.errors import InputError
from nudgeflow.models.chat import Chat
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.problem import Problem

HEADROOM = 1.25  # for next week's rows, and for answers that are longer than the solutions
MULTIPLE = 32


def shorter_limits(pipeline: Pipeline) -> dict[str, int]:
    """By their dotted keys. Empty if the rows are not on disk or cannot be read, which a run would explain."""
    settings = pipeline.settings
    locations = {name: pipeline.workspace.dataset(name) for name in settings.data.names}
    if settings.environment:  # later turns need room too
        return {}
    with suppress(InputError), tempfile.TemporaryDirectory(dir=pipeline.workspace.state("tmp")) as scratch:
        if pipeline.find(pipeline.stage("ingest")):
            return _limits_for(pipeline, pipeline.folder("ingest"))
        if all(location.is_dir() for location in locations.values()):
            ingest(settings.data, locations, Path(scratch), settings.model.prompt, settings.is_maths)
            return _limits_for(pipeline, Path(scratch))
    return {}


def _limits_for(pipeline: Pipeline, ingested: Path) -> dict[str, int]:
    settings, chat = pipeline.settings, Chat(pipeline.settings.model)

    def rows(names: Sequence[str]) -> Iterator[Problem]:
        return (entry.problem for name in names for entry in read_entries(ingested, name) if not entry.reason)

    prompts = {"data.max_prompt_tokens": settings.data.max_prompt_tokens}
    limits = _lowered(prompts, longest_prompt(rows(settings.data.names), chat))
    # Only a model that is taught every row's solution answers at that length. A bare gold says nothing of the working.
    if settings.sft and settings.rl.start == "sft" and all(row.has_target for row in rows(settings.data.names)):
        limits |= _lowered(_answer_limits(pipeline), longest_answer(rows(settings.data.names), chat))
    return limits


def _answer_limits(pipeline: Pipeline) -> dict[str, int]:
    settings, written = pipeline.settings, pipeline.params.get("rl")
    limits = {"evaluation.max_new_tokens": settings.evaluation.max_new_tokens}
    are_listed = isinstance(written, dict) and "phases" in written  # --set cannot reach into the default list
    for number, phase in enumerate(settings.rl.phases):
        limits[f"rl.phases.{number}.max_new_tokens" if are_listed else "rl.max_new_tokens"] = phase.max_new_tokens
    return limits


def _lowered(limits: dict[str, int], longest: int) -> dict[str, int]:
    enough = MULTIPLE * math.ceil(HEADROOM * longest / MULTIPLE)
    return {key: enough for key, limit in limits.items() if 0 < enough < limit}
