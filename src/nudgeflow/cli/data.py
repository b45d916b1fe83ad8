"""`nudgeflow data check`, `show` and `diff`: look at datasets without running anything."""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from nudgeflow.cli.sources import source_of, template_of
from nudgeflow.config.data import DataSettings, Source
from nudgeflow.config.loading import parse_settings, read_params
from nudgeflow.config.model import PromptTemplate
from nudgeflow.data.duplicates import NOT_FAULTS
from nudgeflow.data.identity import DECIMAL_COMMA
from nudgeflow.data.ingest import ingest_files, read_entries, read_rejects
from nudgeflow.data.profile import describe, diff
from nudgeflow.data.readers.folders import describe_unread
from nudgeflow.data.remote import fetch
from nudgeflow.errors import InputError
from nudgeflow.workspace.repository import Workspace

NAME = "files"  # of the dataset that the arguments make up
FAULTS_SHOWN = 5
JUDGES = "Set rewards.reward_model.name, or rewards.rubric."


@contextmanager
def _ingested(
    paths: list[Path], source: Source, template: PromptTemplate | None
) -> Iterator[tuple[Path, dict[str, Any]]]:
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch), ingest_files(NAME, paths, source, Path(scratch), template=template)


def check(arguments: argparse.Namespace) -> None:
    with _ingested(arguments.files, source_of(arguments), template_of(arguments)) as (folder, counts):
        if arguments.rejects:
            _write_new(arguments.rejects, read_rejects(folder, NAME))
        faults, warnings = _first_faults(folder), list(_warnings(folder, counts))
    if not counts["kept"]:
        raise _nothing_kept(arguments.files, counts, faults)
    if arguments.json:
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


def _graders(counts: dict[str, Any]) -> str:
    return ", ".join(sorted({task.partition(":")[2] for task in counts.get("tasks", ())} - {""}))


def _warnings(folder: Path, counts: dict[str, Any]) -> Iterator[str]:
    if "unread" in counts:
        yield describe_unread("the folder", counts["unread"])
    faults = sum(count for reason, count in counts["dropped"].items() if reason not in NOT_FAULTS)
    faulty = faults / counts["rows"] if counts["kept"] else 0
    if faulty > DataSettings().max_rejected_share:
        yield f"{faulty:.0%} of the rows are faulty, which stops a run unless `data.max_rejected_share` is raised."
    yield from counts.get("warnings", ())
    tasks = counts.get("tasks", counts["kinds"])
    if "dialogue" in tasks:
        remedy = " If there are some: --column answer=COLUMN" if counts["layout"] == "chat" else ""
        yield f"No answers were found, so a reward model or a chat model must grade these. {JUDGES}{remedy}"
    if any(task.endswith(":sql") for task in tasks):
        yield "Set rewards.database to a SQLite file to grade queries by result. Until then their text must match."
    for entry in read_entries(folder, NAME):
        if entry.problem.kind == "math" and DECIMAL_COMMA.match(entry.problem.gold_text):
            yield f"{entry.place}: {entry.problem.answer} is graded as a list. If it is a decimal, write a point."
            return


def show(arguments: argparse.Namespace) -> None:
    with _ingested(arguments.files, source_of(arguments), template_of(arguments)) as (folder, counts):
        if not counts["kept"]:
            raise _nothing_kept(arguments.files, counts, _first_faults(folder))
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


def show_diff(arguments: argparse.Namespace) -> None:
    template, workspace = template_of(arguments), Workspace.find()
    if template is None and workspace and not (Path(arguments.old).exists() and Path(arguments.new).exists()):
        template = parse_settings(read_params(workspace.params)).model.prompt

    def problems(name: str) -> Iterator[Any]:
        with (
            _dataset_at(name, source_of(arguments)) as (path, source),
            _ingested([path], source, template) as (folder, counts),
        ):
            if not counts["kept"]:
                raise _nothing_kept([path], counts, _first_faults(folder))
            if "unread" in counts:
                print(f"warning: {describe_unread(name, counts['unread'])}", file=sys.stderr)
            yield from (entry.problem for entry in read_entries(folder, NAME) if not entry.reason)

    changes = diff(problems(arguments.old), problems(arguments.new))
    print(json.dumps(changes) if arguments.json else describe(changes))


@contextmanager
def _dataset_at(name: str, options: Source) -> Iterator[tuple[Path, Source]]:
    """A path as it is; or a dataset of the workspace, with the reading options of its settings."""
    workspace = Workspace.find()
    if Path(name).exists() or workspace is None or "/" in name:
        yield Path(name), options
        return
    source = parse_settings(read_params(workspace.params)).data.sources.get(name, options)
    if source.is_remote:
        with tempfile.TemporaryDirectory() as scratch:
            fetch(source, Path(scratch))
            yield Path(scratch), source
    elif workspace.dataset(name).is_dir():
        yield workspace.dataset(name), source
    else:
        raise InputError(f"{name!r} is neither a path nor a dataset in {workspace.root}. Check it, or run `dvc pull`.")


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
