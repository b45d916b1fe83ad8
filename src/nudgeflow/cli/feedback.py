"""`nudgeflow data collect` and `data erase`: the commands on recorded answers."""

import json
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from pydantic import ValidationError

from nudgeflow.cli.adding import as_named
from nudgeflow.cli.options import DETECT, Json, Overrides, ReadingOptions, load_settings
from nudgeflow.config.feedback import FeedbackSettings
from nudgeflow.config.settings import Settings
from nudgeflow.errors import InputError
from nudgeflow.feedback.dataset import TrafficDataset, dataset_name
from nudgeflow.feedback.files import RatedFiles
from nudgeflow.feedback.log import TrafficLog, log_path
from nudgeflow.pipeline.scaffold import sync_dvc_file
from nudgeflow.workspace.datasets import has_dataset
from nudgeflow.workspace.repository import Workspace


def collect(
    name: str, /, *files: Path, as_json: Json = False, overrides: Overrides = (), reading: ReadingOptions = DETECT
) -> None:
    """Add the recorded requests and their feedback to a dataset, which runs then learn from.

    For example:
      nudgeflow data collect traffic
      nudgeflow data collect traffic thumbs.csv
      nudgeflow data collect traffic other-server.jsonl --column score=liked

    Args:
        name: The dataset's name.
        files: Rows with a `score` or a `correction`, and either a recorded answer's `id` or a `prompt` and an `answer`.
    """
    try:
        FeedbackSettings(dataset=name)
    except ValidationError:
        raise InputError(f"{name!r} cannot name a dataset. Use letters, digits, `_`, `.` and `-`.") from None
    paths, workspace = as_named(files), Workspace.enter()
    settings = load_settings(workspace, overrides)
    if not (paths or has_dataset(workspace, name) or log_path(workspace, settings.tracking.model_name).exists()):
        raise InputError("Nothing has been recorded. Run `nudgeflow serve --record`, or name a file of rated answers.")
    with closing(TrafficLog(workspace, settings.tracking.model_name)) as log:
        dataset = TrafficDataset(workspace, settings, log, name)
        dataset.check_name()
        if paths:
            _add_files(log, paths, reading)
        collected = dataset.collect()
        dataset.use_in_runs()
    sync_dvc_file(workspace)
    print(json.dumps(asdict(collected)) if as_json else collected.describe())


def _add_files(log: TrafficLog, paths: Sequence[Path], reading: ReadingOptions) -> None:
    named = dict(pair.partition("=")[::2] for pair in reading.column)
    rated = RatedFiles(log, replace(reading, column=()).source(), named)
    rated.read(paths)
    left_out = " ".join(f"{count:,} rows {reason}, and are left out." for reason, count in rated.left_out.items())
    if not rated.feedback:
        raise InputError(f"The files have no usable rating. {left_out}".strip())
    log.add(rated.answers, rated.feedback)
    print(f"Read {len(rated.feedback):,} ratings. {left_out}".strip(), file=sys.stderr)


def erase(*ids: str, user: Annotated[Sequence[str], Parameter(metavar="USER")] = (), overrides: Overrides = ()) -> None:
    """Erase recorded conversations. If the champion has learnt from them, the next model starts from the base.

    For example:
      nudgeflow data erase chatcmpl-5f0c1e
      nudgeflow data erase --user customer-17

    Args:
        ids: The id of any answer in each.
        user: All whose requests had this `user`. May be repeated.
    """
    if not (ids or user) or "" in user:
        raise InputError("Name what to erase: the ids of answers, or a --user.")
    workspace = Workspace.enter()
    settings = load_settings(workspace, overrides)
    with closing(TrafficLog(workspace, settings.tracking.model_name)) as log:
        dataset = TrafficDataset(workspace, settings, log, dataset_name(workspace, settings))
        count, erased = len(dataset.erase(set(ids), set(user))), log.erased()
    print(f"Erased {count:,} answers from the log, the dataset, and this workspace's caches.")
    if has_dataset(workspace, dataset.name):
        print("Copies in a DVC remote, in another clone or in a backup are yours to remove.")
        _mark_versions(workspace, settings, erased)


def _mark_versions(workspace: Workspace, settings: Settings, erased: set[str]) -> None:
    from nudgeflow.tracking.promotion import withdraw_challenger
    from nudgeflow.tracking.registry import ALIAS, Registry
    from nudgeflow.tracking.version_rows import ROWS

    registry = Registry(workspace, settings.tracking.model_name)
    stored = ((each.number, registry.read_if_stored(each.run_id, ROWS) or {}) for each in registry.versions())
    taught = [number for number, rows in stored if not erased.isdisjoint(rows.get("ratings", ()))]
    for number in taught:
        registry.set_facts(registry.resolve(str(number)), erased="true")
        withdraw_challenger(registry, number, "it has learnt from answers that were erased")
    print(f"These versions have learnt from erased answers: {', '.join(map(str, taught)) or 'none'}.")
    if registry.aliases().get(ALIAS) in taught:
        print("The next model starts from the base. `nudgeflow promote` can put it in the champion's place.")
