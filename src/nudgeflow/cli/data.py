"""`nudgeflow data`: the commands that version datasets, and those that look at them."""

import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter

from nudgeflow.cli.adding import Addition, as_named
from nudgeflow.cli.options import AT_LEAST_ONE, DETECT, TEXT, Json, ReadingOptions, load_settings
from nudgeflow.config.actions import CODEC_FILE, ActionRange
from nudgeflow.config.data import DataSettings, Source
from nudgeflow.config.model import PromptTemplate
from nudgeflow.config.settings import Settings
from nudgeflow.data.duplicates import NOT_FAULTS
from nudgeflow.data.identity import DECIMAL_COMMA
from nudgeflow.data.ingest import ingest_files, read_entries, read_rejects
from nudgeflow.data.profile import describe, diff
from nudgeflow.data.readers.folders import describe_unread
from nudgeflow.data.remote import fetch
from nudgeflow.errors import InputError
from nudgeflow.pipeline.limits import raise_limits
from nudgeflow.pipeline.scaffold import sync_dvc_file
from nudgeflow.pipeline.sources import source_of
from nudgeflow.system.files import read_json
from nudgeflow.workspace.datasets import add_dataset, append_dataset, has_dataset, train_on_if_first
from nudgeflow.workspace.params import editing_params
from nudgeflow.workspace.repository import Workspace

NAME = "files"  # of the dataset that the arguments make up
FAULTS_SHOWN = 5
JUDGES = "Set rewards.reward_model.name, or rewards.rubric."

Files = Annotated[Path, AT_LEAST_ONE, Parameter(help="Files or folders, read as one dataset.")]
Template = Annotated[str | None, TEXT, Parameter(help=r"As model.prompt_template, such as '{subject}\n{body}'.")]

app = App(
    name="data",
    version_flags=[],
    help="""Add, collect, check, show and compare datasets.

    For example:
      nudgeflow data check problems.xlsx
      nudgeflow data add mine problems.xlsx
      nudgeflow data diff mine newer.csv
    """,
)

for command in ("collect", "erase"):
    app.command(f"nudgeflow.cli.feedback:{command}", name=command)


@app.command
def add(
    name: str, /, *files: Annotated[Path, AT_LEAST_ONE], append: bool = False, reading: ReadingOptions = DETECT
) -> None:
    """Version files in DVC as a dataset, or append them to one.

    It works out how they are read, shows two rows, and writes the result into params.yaml.

    For example:
      nudgeflow data add mine january.csv february.xlsx
      nudgeflow data add mine march.csv --append

    Args:
        name: The dataset's name.
        files: Files or folders, the oldest first.
        append: Keep the dataset's rows. A later gold replaces an earlier one.
    """
    paths, workspace = as_named(files), Workspace.enter()
    settings = load_settings(workspace)
    if settings.gym:
        _add_demonstrations(workspace, settings, name, paths, append)
        return
    if name == settings.feedback.dataset:
        raise InputError(f"{name} holds the rated answers. `nudgeflow data collect {name} FILE` adds to those.")
    if settings.data.source(name).is_remote:
        raise InputError(f"data.sources.{name} names a remote or generated dataset. Remove it, or use another name.")
    addition = Addition(settings, name, reading.source())
    dvc_hash, changes = (_append if append else _replace)(workspace, addition, paths)
    if addition.survey.rows:  # none are read if the files were added before
        print(addition.describe(settings.model))
        with editing_params(workspace) as params:
            params.set_source(name, addition.source)
    if changes:
        print(changes)
    _use_dataset(workspace, settings, name)
    if addition.survey.rows and name in load_settings(workspace).data.names:
        with editing_params(workspace) as params:
            for change in raise_limits(params, addition.survey):
                print(change)
    _print_next_steps(name, dvc_hash)


def _add_demonstrations(workspace: Workspace, settings: Settings, name: str, files: list[Path], append: bool) -> None:
    from nudgeflow.data.appending import review_demonstrations

    if append:
        dvc_hash, changes = append_dataset(workspace, name, files, review_demonstrations)
        print(changes)
    else:
        dvc_hash = add_dataset(workspace, name, files)
    _use_dataset(workspace, settings, name)
    _print_next_steps(name, dvc_hash)


def _use_dataset(workspace: Workspace, settings: Settings, name: str) -> None:
    trained_on = ", ".join(settings.data.train_names)
    if train_on_if_first(workspace, name, settings):
        sync_dvc_file(workspace)
        print(f"Runs now train on {name}: data.train in params.yaml names it, in place of {trained_on}.")
        print("The other settings are still the recipe's. `nudgeflow init DIR --data FILE` chooses them from the rows.")
    elif name not in settings.data.names:
        print(f"Runs still train on {trained_on}. To use {name}, name it in data.train or data.benchmarks.")


def _print_next_steps(name: str, dvc_hash: str) -> None:
    print(f"data/{name} is now DVC version {dvc_hash}. Next:")
    print(f"  git add data/{name}.dvc data/.gitignore params.yaml dvc.yaml && git commit")
    print("  nudgeflow run")


def _replace(workspace: Workspace, addition: Addition, files: list[Path]) -> tuple[str, str]:
    """Returns the DVC hash, and what was withdrawn."""
    name, remedy = addition.name, "To keep a dataset's rows and add to them, use --append."
    if not has_dataset(workspace, name):
        return add_dataset(workspace, name, files, addition.read_whole), ""
    before = _prompt_ids(workspace, addition)
    dvc_hash = add_dataset(workspace, name, files, addition.read_whole)
    if not before:
        return dvc_hash, f"This replaces all that data/{name} held. {remedy}"
    withdrawn = before - addition.survey.ids
    return dvc_hash, f"This withdraws {len(withdrawn):,} of the {len(before):,} rows that data/{name} held. {remedy}"


def _prompt_ids(workspace: Workspace, addition: Addition) -> set[str]:
    folder = workspace.dataset(addition.name)
    try:
        source = source_of(workspace, addition.settings, addition.name, folder)
        return {row.problem.id for row in addition.dataset(folder, source).rows() if row.problem}
    except InputError:  # adding anew is the remedy for a dataset that is missing or unreadable
        return set()


def _append(workspace: Workspace, addition: Addition, files: list[Path]) -> tuple[str, str]:
    """Returns the DVC hash, and what changed."""
    from nudgeflow.data.appending import review_append

    name, settings = addition.name, addition.settings

    def review(draft: Path, appended: Path) -> str:
        if appended != draft and (source := source_of(workspace, settings, name, workspace.dataset(name))).is_complete:
            addition.read_appended(draft, appended, source)
        else:
            addition.read_whole(draft)
        return review_append(addition.dataset(draft), appended, name, settings.data).describe()

    return append_dataset(workspace, name, files, review)


@app.command(name="import")
def import_episodes(
    name: str,
    /,
    *folders: Annotated[Path, AT_LEAST_ONE],
    image: str | None = None,
    instruction: Annotated[str | None, TEXT] = None,
    codec: Path | None = None,
) -> None:
    """Convert Minari or LeRobot v3 episodes, and version them as a dataset.

    For example:
      nudgeflow data import demos ~/.minari/datasets/fetch/expert-v0
      nudgeflow data import demos ./pick-and-place --image observation.images.top

    Args:
        name: The dataset's name.
        folders: Each the root of one dataset.
        image: The camera's key, if there are several.
        instruction: For episodes that have none.
        codec: A model's action_codec.json, whose range to keep.
    """
    from nudgeflow.data.demonstrations.files import write_demonstrations
    from nudgeflow.data.demonstrations.importers import Choices, read_episodes

    roots, actions = [path.resolve() for path in folders], None
    if codec:
        try:
            fields = read_json(codec)["codec"]
            actions = ActionRange(**{field: fields[field] for field in ActionRange.model_fields})
        except (KeyError, OSError, TypeError, ValueError) as error:
            raise InputError(f"--codec {codec} is not a model's {CODEC_FILE} ({error!r}).") from error
    workspace = Workspace.enter()
    with tempfile.TemporaryDirectory(dir=workspace.state("tmp")) as scratch:
        file = Path(scratch, "demonstrations.parquet")
        steps = write_demonstrations(file, read_episodes(roots, Choices(image, instruction)), actions)
        print(f"Read {steps:,} steps.")
        _add_demonstrations(workspace, load_settings(workspace), name, [file], append=False)


@app.command
def check(
    *files: Files,
    rejects: Path | None = None,
    template: Template = None,
    reading: ReadingOptions = DETECT,
    as_json: Json = False,
) -> None:
    """Report the layout, row counts and faults of files.

    For example:
      nudgeflow data check problems.xlsx --sheet Week2
      nudgeflow data check export.csv --column prompt=task --rejects rejects.jsonl

    Args:
        rejects: Write every dropped row to this new file.
    """
    with _ingested(list(files), reading.source(), _parse_template(template)) as (folder, counts):
        if rejects:
            _write_new(rejects, read_rejects(folder, NAME))
        faults, warnings = _first_faults(folder), list(_warnings(folder, counts))
    if not counts["kept"]:
        raise _nothing_kept(list(files), counts, faults)
    if as_json:
        print(json.dumps(counts | {"faults": faults, "warnings": warnings}))
        return
    kinds = " and ".join(counts["kinds"])
    print(f"layout     {counts['layout']} ({kinds})\nrows       {counts['rows']:,}\nkept       {counts['kept']:,}")
    if graders := _graders(counts):
        print(f"grader     {graders}" + (f", with {counts['labels']:,} labels" if "labels" in counts else ""))
    print(f"solutions  {counts['solutions']:,}" + ("" if counts["solutions"] else " (these rows serve RL, not SFT)"))
    for reason, count in counts["dropped"].items():
        print(f"dropped    {count:,} {reason}")
    for fault in faults:
        print(f"  {_describe(fault)}")
    for warning in warnings:
        print(f"warning: {warning}")


@app.command
def show(*files: Files, template: Template = None, reading: ReadingOptions = DETECT) -> None:
    """Print the kept rows, normalised, as JSON Lines.

    For example:
      nudgeflow data show problems.xlsx | head -3
    """
    with _ingested(list(files), reading.source(), _parse_template(template)) as (folder, counts):
        if not counts["kept"]:
            raise _nothing_kept(list(files), counts, _first_faults(folder))
        warnings = list(_warnings(folder, counts))
        for entry in read_entries(folder, NAME):
            if not entry.reason:
                row = entry.problem.to_dict() | {"solution": entry.problem.solution}
                del row["dataset"]
                print(json.dumps(row, ensure_ascii=(sys.stdout.encoding or "").lower() != "utf-8"))
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if dropped := ", ".join(f"{count:,} {reason}" for reason, count in counts["dropped"].items()):
        print(f"Dropped: {dropped}. `nudgeflow data check` says where.", file=sys.stderr)


@app.command(name="diff")
def show_diff(
    old: str, new: str, /, *, template: Template = None, reading: ReadingOptions = DETECT, as_json: Json = False
) -> None:
    """Show what swapping one dataset for another changes.

    For example:
      nudgeflow data diff mine newer.csv

    Args:
        old: A file, a folder, or a dataset of this workspace.
        new: The same.
    """
    prompt, workspace = _parse_template(template), Workspace.find()
    if prompt is None and workspace and not (Path(old).exists() and Path(new).exists()):
        prompt = load_settings(workspace).model.prompt

    def problems(name: str) -> Iterator[Any]:
        with (
            _dataset_at(name, reading.source()) as (path, source),
            _ingested([path], source, prompt) as (folder, counts),
        ):
            if not counts["kept"]:
                raise _nothing_kept([path], counts, _first_faults(folder))
            if "unread" in counts:
                print(f"warning: {describe_unread(name, counts['unread'])}", file=sys.stderr)
            yield from (entry.problem for entry in read_entries(folder, NAME) if not entry.reason)

    changes = diff(problems(old), problems(new))
    print(json.dumps(changes) if as_json else describe(changes))


def _parse_template(text: str | None) -> PromptTemplate | None:
    try:
        return None if text is None else PromptTemplate.parse(text.replace("\\n", "\n"))
    except ValueError as error:
        raise InputError(f"--template: {error}.") from None


@contextmanager
def _ingested(
    paths: list[Path], source: Source, template: PromptTemplate | None
) -> Iterator[tuple[Path, dict[str, Any]]]:
    workspace = Workspace.find()
    if workspace and source == Source() and [path.resolve().parent for path in paths] == [workspace.dataset("")]:
        source = load_settings(workspace).data.source(paths[0].name)  # one of its datasets is read as it says
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch), ingest_files(NAME, paths, source, Path(scratch), template=template)


@contextmanager
def _dataset_at(name: str, options: Source) -> Iterator[tuple[Path, Source]]:
    """A path as it is; or a dataset of the workspace, with the reading options of its settings."""
    workspace = Workspace.find()
    if Path(name).exists() or workspace is None or "/" in name:
        yield Path(name), options
        return
    source = load_settings(workspace).data.sources.get(name, options)
    if source.is_remote:
        with tempfile.TemporaryDirectory() as scratch:
            fetch(source, Path(scratch))
            yield Path(scratch), source
    elif workspace.dataset(name).is_dir():
        yield workspace.dataset(name), source
    else:
        raise InputError(f"{name!r} is neither a path nor a dataset in {workspace.root}. Check it, or run `dvc pull`.")


def _graders(counts: dict[str, Any]) -> str:
    return ", ".join(sorted({task.partition(":")[2] for task in counts.get("tasks", ())} - {""}))


def _warnings(folder: Path, counts: dict[str, Any]) -> Iterator[str]:
    if "unread" in counts:
        yield describe_unread("the folder", counts["unread"])
    faults = sum(count for reason, count in counts["dropped"].items() if reason not in NOT_FAULTS)
    faulty = faults / counts["rows"] if counts["kept"] else 0
    if faulty > DataSettings().max_rejected_share:
        yield f"{faulty:.0%} of the rows are faulty, which stops a run unless `data.max_rejected_share` is raised."
    tasks = counts.get("tasks", counts["kinds"])
    if "dialogue" in tasks and not counts["solutions"]:
        yield f"No answers were found, so a judge must grade these. {JUDGES} If there are some: --column answer=COLUMN"
    if any(task.endswith(":sql") for task in tasks):
        yield "Set rewards.database to a SQLite file to grade queries by result. Until then their text must match."
    for entry in read_entries(folder, NAME):
        if entry.problem.kind == "math" and DECIMAL_COMMA.match(entry.problem.gold_text):
            yield f"{entry.place}: {entry.problem.answer} is graded as a list. If it is a decimal, write a point."
            return


def _first_faults(folder: Path) -> list[dict[str, str]]:
    faults = (reject for reject in read_rejects(folder, NAME) if reject["reason"] not in NOT_FAULTS)
    return [{key: fault[key] for key in ("place", "reason", "detail")} for fault in islice(faults, FAULTS_SHOWN)]


def _nothing_kept(paths: list[Path], counts: dict[str, Any], faults: list[dict[str, str]]) -> InputError:
    files = ", ".join(map(str, paths))
    if not faults:
        return InputError(f"{files} has no rows. Give a file with a row for each problem, under a header if a table.")
    return InputError(f"None of the {counts['rows']:,} rows of {files} is usable. {_describe(faults[0])}")


def _describe(fault: dict[str, str]) -> str:
    return f"{fault['place']}: {fault['reason']}; {fault['detail']}."


def _write_new(path: Path, rejects: Iterator[dict[str, str]]) -> None:
    try:
        with path.open("x", encoding="utf-8") as lines:
            for reject in rejects:
                del reject["dataset"]
                lines.write(json.dumps(reject, ensure_ascii=False) + "\n")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Give --rejects the name of a new file.") from None
