"""Keeps rows in the splits that an earlier release gave them, when a row's id still hashed its system prompt.

Today's data does not say which system prompt that was. So the old ids are copied once, from the stored splits, into
a file of the workspace that git can carry to its clones.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from nudgeflow.data.identity import KeptSplits, bare_id
from nudgeflow.errors import InputError
from nudgeflow.pipeline.store import MANIFEST
from nudgeflow.problem import read_problems
from nudgeflow.system.files import read_json, write_text
from nudgeflow.workspace.repository import Workspace

KEPT_SPLITS = "kept-splits.json"
ID = re.compile(r"[0-9a-f]{16}")


def kept_splits_files(workspace: Workspace) -> list[Path]:
    """The file, which is written first if old outputs call for one. Most workspaces need none."""
    path, searched = workspace.root / KEPT_SPLITS, workspace.state() / "no-kept-splits"
    if not path.exists() and not searched.exists() and (outputs := _split_by_whole_prompt(workspace)):
        if kept := _stored_ids(outputs):
            lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(ids)}" for key, ids in sorted(kept.items()))
            write_text(path, f"{{\n{lines}\n}}\n")
        else:
            searched.touch()
    return [path] if path.exists() else []


def read_kept_splits(workspace: Workspace) -> KeptSplits:
    for path in kept_splits_files(workspace):
        with suppress(ValueError, TypeError, AttributeError):
            kept: KeptSplits = read_json(path)
            if all(ids and all(map(ID.fullmatch, ids)) for ids in kept.values()):
                return kept
        raise InputError(f"{path} is damaged. Restore it from git, or delete it to have it written again.")
    return {}


def _split_by_whole_prompt(workspace: Workspace) -> list[Path]:
    """The outputs of `prepare` from that release, the newest first. Later ones all have a removals.json."""
    manifests = workspace.state("stages").glob(f"prepare/*/{MANIFEST}")
    old = [path for path in manifests if not path.with_name("removals.json").exists()]
    return [path.parent for path in sorted(old, key=lambda path: (path.stat().st_mtime_ns, path), reverse=True)]


def _stored_ids(outputs: list[Path]) -> dict[str, list[str]]:
    found: dict[str, dict[str, None]] = defaultdict(dict)
    for path in _stored_files(outputs):
        for problem in read_problems(path):
            found[bare_id(problem)][problem.id] = None
    return {bare: list(ids) for bare, ids in found.items() if list(ids) != [bare]}


def _stored_files(outputs: list[Path]) -> Iterator[Path]:
    """A separate SFT dataset was trained on but never split, so it must not decide where a row goes."""
    for splits in (("holdout", "validation", "train"), ("sft",)):
        yield from filter(Path.exists, (output / f"{split}.jsonl" for output in outputs for split in splits))
