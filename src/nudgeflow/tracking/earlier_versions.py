"""Opens versions of formats 1 and 2, which have their facts as tags, no task record and no record of their rows."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from nudgeflow.config.environment import ToolsEnvironment
from nudgeflow.config.task_record import IMPORTED_ROOM, TaskRecord, asking_roles
from nudgeflow.system.files import read_json
from nudgeflow.workspace.repository import Workspace

FACT_TAGS = re.compile(
    r"decision|reason|judged_against|gate_key|weights_sha256|shipped|precision|model_digest|started_from|settled"
    r"|rolled_back|approval|pin|reviewed_by|reviewed_at|weights|dataset\..+"
)


def recover_task(folder: Path, read: Callable[[str], Any]) -> TaskRecord:
    """From the version's files. `read` gives those of its run."""
    lineage, profile = read("lineage.json"), read("profile.json") or {}
    settings = lineage["settings"]
    sources, limit = settings["data"]["sources"], settings["evaluation"]["max_new_tokens"]
    trained_on = [each["name"] for each in lineage["datasets"] if each["role"] == "train"]
    environment = settings.get("environment") or {}
    return TaskRecord(
        max_new_tokens=max(limit, IMPORTED_ROOM) if lineage.get("imported") else limit,
        # The lineage has it too, but with anything masked that looks like a secret.
        prompt_template=read_json(folder / "tokenizer_config.json").get("prompt_template"),
        roles={name: asking_roles(sources.get(name, {}).get("columns", {})) for name in trained_on},
        environment=ToolsEnvironment(**environment) if environment.get("kind") == "tools" else None,
        labels=profile.get("labels", {}),
    )


def prepared_folder(workspace: Workspace, lineage: Mapping[str, Any]) -> Path | None:
    """The splits that a version was made from, if this workspace still has them."""
    keys = [stage["key"] for stage in lineage["stages"] if stage["name"] == "prepare"]
    return next((folder for key in keys if (folder := workspace.state("stages") / "prepare" / key).is_dir()), None)
