"""The commands that read the model registry, move its champion, and bring models into it and out of it."""

import getpass
import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from nudgeflow.cli.options import TEXT, Json, Overrides, load_settings
from nudgeflow.cli.tables import print_table
from nudgeflow.config.settings import Settings
from nudgeflow.errors import InputError
from nudgeflow.models.portability import make_portable
from nudgeflow.models.source import ADAPTER_CONFIG, ADAPTER_FOLDER, adapter_base, fingerprint
from nudgeflow.pipeline.store import MANIFEST
from nudgeflow.system.commands import exit_on_sigterm
from nudgeflow.system.files import read_json, write_json
from nudgeflow.tracking.notify import notify
from nudgeflow.workspace.repository import Workspace

if TYPE_CHECKING:
    from nudgeflow.tracking.registry import Registry, Version

MAX_CHARACTERS = 500  # MLflow limits a version's description, which quotes the name and the reason

Reviewer = Annotated[str | None, TEXT, Parameter(help="Who decides. By default git's user.email, or your login.")]


def show_lineage(model: str = "", /, *, dataset: str | None = None, as_json: Json = False) -> None:
    """Show where a registered model came from, and how to reproduce it.

    For example:
      nudgeflow lineage                   # the champion
      nudgeflow lineage nudgeflow@3       # version 3
      nudgeflow lineage --dataset mine

    Args:
        model: MODEL@ALIAS or MODEL@VERSION. By default, the champion.
        dataset: List the models that were trained on this dataset.
    """
    from nudgeflow.tracking.lineage import dataset_uses, read_lineage

    name, _, reference = model.removeprefix("models:/").replace("/", "@").partition("@")
    if dataset is not None and reference:
        raise InputError(f"--dataset looks through all versions. Leave out @{reference}, or leave out --dataset.")
    registry = _open_registry(name)
    if dataset is not None:
        uses = [use for use in dataset_uses(registry) if name in ("", use["name"])]
        _print_uses(dataset, uses, as_json)
    elif as_json:
        print(json.dumps(read_lineage(registry, reference or "champion")))
    else:
        _print_lineage(read_lineage(registry, reference or "champion"))


def _print_lineage(lineage: dict[str, Any]) -> None:
    model = lineage["model"]
    print(f"{model['name']}, version {model['version']}{' (rolled back)' if model['rolled_back'] else ''}")
    print(model["reason"], end="\n\n")
    print("".join(f"{label:<14}{fact}\n" for label, fact in _facts(lineage) if fact))
    if lineage.get("imported"):
        return
    print_table(
        ["dataset", "role", "from", "DVC hash", "revision"],
        [[each[key] or "" for key in ("name", "role", "uri", "dvc_hash", "revision")] for each in lineage["datasets"]],
    )
    print_table(
        ["stage", "key", "MLflow run"],
        [[s["name"], s["key"], s["mlflow_run_id"] + (" (cached)" if s["cached"] else "")] for s in lineage["stages"]],
    )
    print("To reproduce it, run this in a fresh clone. It ends by checking the weights' hash.\n")
    print(lineage["reproduce"], end="")


def _facts(lineage: dict[str, Any]) -> Iterator[tuple[str, str | None]]:
    from nudgeflow.tracking.pages import describe_teacher, describe_traffic

    yield "weights", lineage["model"]["weights_sha256"]
    yield "base model", "{name} at {fingerprint}".format(**lineage["base_model"])
    yield "started from", lineage["started_from"] and f"version {lineage['started_from']['version']}"
    yield "learnt from", describe_traffic(lineage)
    yield "model-labelled", describe_teacher(lineage)
    yield from (("other model", "{name} at {fingerprint}".format(**model)) for model in lineage["other_models"])
    yield "git commit", (lineage["git_commit"] or "none") + (", with uncommitted changes" * lineage["git_dirty"])
    yield from (("image", image) for image in dict.fromkeys(stage["image"] for stage in lineage["stages"]))
    yield "nudgeflow", lineage["nudgeflow_version"]
    yield "MLflow run", lineage["mlflow_run_id"]
    yield "Prefect run", lineage["prefect_flow_run_url"] or lineage["prefect_flow_run_id"]


def _print_uses(dataset: str, uses: list[dict[str, Any]], as_json: bool) -> None:
    found = [use for use in uses if use["dataset"] == dataset]
    if as_json:
        print(json.dumps(found))
    elif found:
        print_table(["model", "version", "status", "DVC hash or revision"], map(_use_row, found))
    else:
        others = ", ".join(sorted({use["dataset"] for use in uses}))
        print(f"No registered model was trained on {dataset!r}." + (f" Some were on: {others}." if others else ""))


def _use_row(use: dict[str, Any]) -> list[str]:
    status = "rolled back" if use["rolled_back"] else "promoted" if use["decision"] == "promoted" else "not promoted"
    through = f", through version {use['through']}" if use["through"] else ""
    return [use["name"], str(use["version"]), ", ".join(use["aliases"]) or status, use["dataset_version"] + through]


def promote(version: str, /, *, reason: Annotated[str, TEXT], by: Reviewer = None, overrides: Overrides = ()) -> None:
    """Make any version the champion, and record why.

    The gate is not asked. After a rollback, this also lets the gate promote again.

    For example:
      nudgeflow promote 7 --reason "it alone knows the new team"
      nudgeflow promote champion --reason "the cause of the rollback is fixed"

    Args:
        version: A number, or an alias such as challenger.
        reason: It is stored with the version.
    """
    from nudgeflow.tracking import promotion

    reason = _one_line("--reason", reason) or ""
    registry, settings, person = _open_for_decision(by, overrides)
    _announce(settings, promotion.promote(registry, version, person, reason), person)


def approve(
    version: str | None = None,
    /,
    *,
    decline: Annotated[str | None, TEXT] = None,
    by: Reviewer = None,
    overrides: Overrides = (),
) -> None:
    """Promote or decline a version that awaits approval.

    With gate.require_approval, a model that passes the gate is registered and waits for this command.

    For example:
      nudgeflow approve
      nudgeflow approve 7 --by release-team
      nudgeflow approve 7 --decline "answers in the wrong language"

    Args:
        version: Needed only if several are waiting.
        decline: Keep the champion, and record this reason.
    """
    from nudgeflow.tracking import promotion

    registry, settings, person = _open_for_decision(by, overrides)
    if objection := _one_line("--decline", decline):
        decided = promotion.decline(registry, version, person, objection)
    else:
        decided = promotion.approve(registry, version, person)
    _announce(settings, decided, person)


def rollback(model: str = "", /) -> None:
    """Give the champion alias back to the version that had it before.

    For example:
      nudgeflow rollback
      nudgeflow rollback other-model

    Args:
        model: By default, tracking.model_name.
    """
    from nudgeflow.tracking.promotion import roll_back

    registry = _open_registry(model)
    withdrawn, restored = roll_back(registry)
    print(f"{registry.name}@champion is version {restored} again. Version {withdrawn} is withdrawn.")
    print("Runs go on, but promote nothing until you do, with `nudgeflow approve` or `nudgeflow promote`.")


def _open_registry(name: str = "", overrides: Sequence[str] = ()) -> "Registry":
    """Without a name, that of the workspace's own model."""
    from nudgeflow.tracking.registry import Registry

    workspace = Workspace.enter()
    return Registry(workspace, name or load_settings(workspace, overrides).tracking.model_name)


def _open_for_decision(by: str | None, overrides: Sequence[str]) -> tuple["Registry", Settings, str]:
    workspace = Workspace.enter()
    settings = load_settings(workspace, overrides)
    person = _one_line("--by", by) or workspace.git("config", "user.email") or _login()
    return _open_registry(settings.tracking.model_name), settings, person


def _announce(settings: Settings, version: "Version", person: str) -> None:
    is_promoted = version.facts["decision"] == "promoted"
    text = f"{version.name}, version {version.number}. {version.facts['reason']}"
    print(text, f"It is now models:/{version.name}@champion." if is_promoted else "The champion stays.", sep="\n")
    model = {"name": version.name, "version": version.number, "weights_sha256": version.facts["weights_sha256"]}
    notify(settings.notify, "promoted" if is_promoted else "kept", text, {"model": model, "reviewed_by": person})


def _one_line(option: str, text: str | None) -> str | None:
    if text is None:
        return None
    line = " ".join(text.split())
    if not 0 < len(line) <= MAX_CHARACTERS:
        raise InputError(f"{option} has {len(line)} characters. Give it 1 to {MAX_CHARACTERS}.")
    return line


def _login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        raise InputError("There is no name to record with this decision. Give one with --by NAME.") from None


def import_model(model: str, /, *, overrides: Overrides = ()) -> None:
    """Register a model that was trained elsewhere as the champion.

    No gate judges the model. The next run must beat it to be promoted.

    For example:
      nudgeflow import ./production-model
      nudgeflow import my-team/ticket-router

    Args:
        model: A folder, or a hub name with an optional @REVISION.
    """
    from nudgeflow.pipeline.models import as_place, imported_task, model_settings, refuse_version
    from nudgeflow.tracking.importing import import_champion
    from nudgeflow.tracking.registry import ALIAS
    from nudgeflow.training.export import export_checked, weights_sha256

    exit_on_sigterm()
    refuse_version(model)
    place, workspace = as_place(model), Workspace.enter()
    settings = load_settings(workspace, overrides)
    source, registry = model_settings(place, settings.model), _open_registry(settings.tracking.model_name)
    origin = {"name": source.name, "fingerprint": fingerprint(source.name, source.revision)}
    before = registry.champion()
    with tempfile.TemporaryDirectory(dir=workspace.state("tmp")) as scratch:
        folder = Path(scratch, "model")
        export_checked(source, folder, settings.export.dtype)
        (task := imported_task(source, settings)).write(folder)
        version = import_champion(registry, settings, folder, origin, weights_sha256(folder))
    print(f"{model} is version {version.number}, and models:/{registry.name}@{ALIAS}.")
    print(f"Its answers may be {task.max_new_tokens:,} tokens long, wherever it is scored or served.")
    if source.prompt_template or source.system_prompt:
        print("It is scored and served with the prompt template and system prompt that the settings give now.")
    if before and before.number != version.number:
        print(f"No gate compared it with version {before.number}, which `nudgeflow rollback` would restore.")


def export(directory: Path, /, *, adapter: bool = False, version: str | None = None, overrides: Overrides = ()) -> None:
    """Write the champion to a folder.

    For example:
      nudgeflow export ../router
      nudgeflow export ../router-lora --version 7 --adapter

    Args:
        directory: A new or empty folder.
        adapter: Write only the LoRA adapter, for PEFT.
        version: This version, in place of the champion.
    """
    from nudgeflow.tracking.lineage import read_lineage
    from nudgeflow.tracking.pages import model_card
    from nudgeflow.tracking.registry import ALIAS

    exit_on_sigterm()
    target = directory.resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{directory} is there already. Name a new or empty folder.")
    registry = _open_registry(overrides=overrides)
    number = str(registry.own_version(version or ALIAS).number)
    lineage = read_lineage(registry, number)
    with registry.weights(int(number)) as folder:
        make_portable(folder)  # an earlier release wrote these files for transformers 5 alone
        files = _adapter_files(folder, lineage) if adapter else sorted(filter(Path.is_file, folder.iterdir()))
        template = read_json(folder / "tokenizer_config.json").get("prompt_template")
        card = model_card(lineage, _scores(registry, lineage), template, adapter)
        _write_folder(target, [file for file in files if file.name != MANIFEST], card)
    print(f"Wrote {'the adapter of ' * adapter}version {number} of {registry.name} to {directory}.")


def _adapter_files(folder: Path, lineage: dict[str, Any]) -> list[Path]:
    """With the tokenizer, whose chat template holds the prompt, and the tokens that end an answer."""
    adapter, base, version = folder / ADAPTER_FOLDER, lineage["base_model"], lineage["model"]["version"]
    if not adapter.is_dir():
        raise InputError(f"Version {version} has no adapter. Leave out --adapter, or set model.lora and train again.")
    config = read_json(adapter / ADAPTER_CONFIG)
    trained_on = config["base_model_name_or_path"]
    if ".nudgeflow" in Path(trained_on).parts[:1] or adapter_base(trained_on, config["revision"]):
        raise InputError(
            f"The adapter of version {version} continues weights that differ from the base model's, so it is of no "
            "use alone. Leave out --adapter."
        )
    if Path(trained_on).is_dir():
        config["base_model_name_or_path"] = str(Path(trained_on).resolve())
    elif trained_on == base["name"] and len(base["fingerprint"]) == 40:
        config["revision"] = base["fingerprint"]
    write_json(adapter / ADAPTER_CONFIG, config)
    beside = [file for file in folder.iterdir() if file.is_file() and not file.name.startswith(("model", "config."))]
    return [*adapter.iterdir(), *beside]


def _scores(registry: "Registry", lineage: dict[str, Any]) -> dict[str, Any]:
    run_id = next((stage["mlflow_run_id"] for stage in lineage["stages"] if stage["name"] == "evaluate"), None)
    return dict(registry.read(run_id, "summary.json")) if run_id else {}


def _write_folder(target: Path, files: list[Path], card: str) -> None:
    """All of it or nothing, and readable by all, as a server often runs as another user."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}-") as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        for file in files:
            shutil.move(file, draft / file.name)
        (draft / "README.md").write_text(card, encoding="utf-8")
        for path in [draft, *draft.iterdir()]:
            path.chmod(0o755 if path.is_dir() else 0o644)
        if not target.exists():
            draft.rename(target)
            return
        for path in draft.iterdir():  # the folder may be a mount, or someone's working directory
            shutil.move(path, target / path.name)
