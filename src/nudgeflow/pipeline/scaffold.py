"""Makes a new workspace, and generates its dvc.yaml from the graph.

DVC tracks only a small receipt for each stage. The outputs stay in the stage cache, which DVC and the flow share.
The scores and training curves are copied to small files for git, so that DVC can compare them between commits.
"""

import io
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from nudgeflow.config.loading import parse_settings, parse_yaml, read_params
from nudgeflow.config.pipeline import SAMPLE_DATASET
from nudgeflow.errors import InputError
from nudgeflow.evaluation.scores import final_scores
from nudgeflow.pipeline.graph import build_graph
from nudgeflow.pipeline.stage import Stage
from nudgeflow.pipeline.store import Manifest, slug
from nudgeflow.system.files import write_json, write_text
from nudgeflow.workspace.datasets import add_dataset, generate_sample, local_names, open_dvc, track_dataset
from nudgeflow.workspace.repository import STATE, Workspace

COMMAND = "nudgeflow stage "
HEADER = (
    "# nudgeflow generates its stages, metrics and plots here from params.yaml. It keeps any others that you add.\n"
)

METRICS = "dvc-metrics"
SCORES = f"{METRICS}/scores.json"

OURS = ("params.yaml", "dvc.yaml", ".dvcignore", ".dvc", "data/.gitignore", f"data/{SAMPLE_DATASET}.dvc")
FALLBACK_IDENTITY = {"user.name": "nudgeflow", "user.email": "nudgeflow@localhost"}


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


def curve_file(stage: Stage) -> str:
    return f"{METRICS}/{stage.slug}.csv"


def write_dvc_metrics(workspace: Workspace, stage: Stage, manifest: Manifest) -> None:
    """Write the finished stage's share of the metrics and plots that dvc.yaml declares."""
    if stage.name == "evaluate":
        write_json(workspace.root / SCORES, final_scores(manifest.result))
    if manifest.curve:
        rows = "".join(f"{step},{value}\n" for step, value in manifest.curve)
        write_text(workspace.root / curve_file(stage), f"step,{stage.curve}\n{rows}")
    elif stage.curve:  # it was skipped, so an earlier run's curve would mislead
        (workspace.root / curve_file(stage)).unlink(missing_ok=True)


def sync_dvc_file(workspace: Workspace) -> bool:
    """Bring dvc.yaml into step with params.yaml (never with `--set`). Returns whether it had to change."""
    path = workspace.root / "dvc.yaml"
    current = (parse_yaml(path.read_bytes(), path.name) if path.exists() else None) or {}
    stages = build_graph(parse_settings(read_params(workspace.params)))
    theirs = {k: v for k, v in (current.get("stages") or {}).items() if not str(v.get("cmd")).startswith(COMMAND)}
    plots = [{curve_file(stage): {"x": "step", "y": stage.curve}} for stage in stages if stage.curve]
    wanted = {key: value for key, value in current.items() if key != "stages"} | {
        "metrics": [SCORES, *_users_own(current.get("metrics"))],
        "plots": [*plots, *_users_own(current.get("plots"))],
        "stages": dvc_stages(stages) | theirs,  # last, so that a user can append a stage to the file
    }
    workspace.dataset("").mkdir(exist_ok=True)
    if wanted != current:
        text = io.StringIO()
        YAML().dump(wanted, text)
        write_text(path, HEADER + text.getvalue())
    return wanted != current


def _users_own(entries: list[Any] | None) -> list[Any]:
    """An entry of `metrics` or `plots` is a path, or a mapping from one to its options."""
    paths = ((entry, next(iter(entry), "") if isinstance(entry, dict) else entry) for entry in entries or ())
    return [entry for entry, path in paths if not str(path).startswith(f"{METRICS}/")]


def create_workspace(
    directory: Path, params: str, origin: str, datasets: Mapping[str, Sequence[Path]] | None = None
) -> list[str]:
    """`params` is the text of params.yaml. Returns the datasets that it needs and the user has yet to add."""
    settings, workspace = parse_settings(parse_yaml(params, "params.yaml")), new_workspace(directory)
    try:
        workspace.root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {directory}: {error.strerror}. Choose another.") from error
    _init_repositories(workspace)
    for name, files in (datasets or {}).items():  # first, so that a failure leaves no params.yaml to stop another try
        add_dataset(workspace, name, files)
    write_text(workspace.params, params)
    sync_dvc_file(workspace)
    (workspace.root / "data" / ".gitignore").touch()  # so that a clone has the folder, which dvc.yaml depends on
    new_ignores = _ignore_bytecode(workspace)
    if settings.sample_data:
        generate_sample(workspace, settings.sample_data)
        track_dataset(workspace, SAMPLE_DATASET)
    pointers = [f"data/{name}.dvc" for name in datasets or ()]
    _commit(workspace, f"Start a nudgeflow workspace from {origin}", [*OURS, *pointers, *new_ignores])
    return [name for name in local_names(settings) if not workspace.dataset(name).is_dir()]


def new_workspace(directory: Path) -> Workspace:
    if (workspace := Workspace(directory.resolve())).params.exists():
        raise InputError(f"{directory} already has a params.yaml. Choose another folder, or run nudgeflow there.")
    return workspace


def _init_repositories(workspace: Workspace) -> None:
    from dvc.repo import Repo

    if not (workspace.root / ".git").exists():
        workspace.git("init")
    if not (workspace.root / ".dvc").exists():
        logging.getLogger("dvc").setLevel(logging.ERROR)
        Repo.init(str(workspace.root)).close()
        with open_dvc(workspace) as repo, repo.config.edit() as config:
            config["core"].update(analytics=False, check_update=False)


def _ignore_bytecode(workspace: Workspace) -> list[str]:
    """Importing a user's grader leaves some, which would make the tree dirty. Returns the files that it made."""
    if (path := workspace.root / ".gitignore").exists():
        return []
    path.write_text("__pycache__/\n")
    return [path.name]


def _commit(workspace: Workspace, message: str, ours: list[str]) -> None:
    paths = [path for path in ours if (workspace.root / path).exists()]
    unset = [f"{key}={value}" for key, value in FALLBACK_IDENTITY.items() if not workspace.git("config", key)]
    identity = [word for setting in unset for word in ("-c", setting)]
    workspace.git("add", "--", *paths)
    workspace.git(*identity, "commit", "-m", message, "--", *paths)
