"""Generates dvc.yaml from the graph.

DVC tracks only a small receipt for each stage. The outputs stay in the stage cache, which DVC and the flow share.
"""

import io
from collections.abc import Sequence
from typing import Any

from ruamel.yaml import YAML

from nudgeflow.config.loading import parse_settings, parse_yaml, read_params
from nudgeflow.pipeline.graph import Stage, build_graph, slug
from nudgeflow.system.files import write_text
from nudgeflow.workspace.repository import STATE, Workspace

COMMAND = "nudgeflow stage "
HEADER = "# nudgeflow generates its stages here from params.yaml. It keeps any others that you add.\n"


def receipt(stage: str) -> str:
    return f"{STATE}/receipts/{slug(stage)}.json"


def dvc_stages(stages: Sequence[Stage]) -> dict[str, Any]:
    entries = {}
    for index, stage in enumerate(stages):
        # The stage before counts too, as a model must not be trained on data that failed validation.
        earlier = dict.fromkeys([*stage.inputs, stages[index - 1].name]) if index else {}
        entries[stage.slug] = {
            "cmd": f"{COMMAND}{stage.slug} --dvc",
            "deps": [receipt(name) for name in earlier] or ["data"],
            "params": [{"params.yaml": None}],
            "outs": [{receipt(stage.name): {"cache": False, "persist": True}}],
        }
    return entries


def sync_dvc_file(workspace: Workspace) -> bool:
    """Bring dvc.yaml into step with params.yaml (never with `--set`). Returns whether it had to change."""
    path = workspace.root / "dvc.yaml"
    current = (parse_yaml(path.read_bytes(), path.name) if path.exists() else None) or {}
    ours = dvc_stages(build_graph(parse_settings(read_params(workspace.params))))
    theirs = {k: v for k, v in (current.get("stages") or {}).items() if not str(v.get("cmd")).startswith(COMMAND)}
    wanted = current | {"stages": ours | theirs}
    workspace.dataset("").mkdir(exist_ok=True)
    if wanted != current:
        text = io.StringIO()
        YAML().dump(wanted, text)
        write_text(path, HEADER + text.getvalue())
    return wanted != current
