"""What appended files change in a dataset, and whether they can be read like the rest of it."""

import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from nudgeflow.config.data import DataSettings
from nudgeflow.data.duplicates import CONFLICT, NOT_FAULTS, REPLACED, DuplicateIndex
from nudgeflow.data.readers.folders import listed
from nudgeflow.data.records import column_name
from nudgeflow.data.roles import Roles, cell_at
from nudgeflow.data.rows import Dataset, Row, data_files
from nudgeflow.errors import InputError

KINDS = {"math": "maths", "code": "programming tasks", "dialogue": "prompts with no gold", "general": "a general task"}

MANY_NEW_LABELS = 20


@dataclass(frozen=True)
class Changes:
    """Each appended row is counted once."""

    new: int
    corrected: int
    repeated: int
    faulty: int
    new_labels: tuple[str, ...]

    def describe(self) -> str:
        faulty = f", {self.faulty:,} faulty (`nudgeflow data check` says why)" if self.faulty else ""
        labels = f" New labels: {listed(self.new_labels)}." if self.new_labels else ""
        return f"Rows: {self.new:,} new, {self.corrected:,} corrected, {self.repeated:,} repeated{faulty}.{labels}"


class _File:
    """What one file's rows are like."""

    def __init__(self, roles: Roles) -> None:
        self.roles = roles
        self.rows: list[int] = []  # the usable ones, by their number in the dataset
        self.columns: set[str] = set()
        self.kinds = Counter[str]()
        self.golds = Counter[str]()  # of a general task
        self.with_prompt = 0  # rows whose prompt is more than its title
        self.added = Counter[str]()  # the rows that fill each column of the title and the context
        self.has_labels = False
        self.unusable = 0
        self.first_fault = ""

    def add(self, row: Row, number: int) -> None:
        if problem := row.problem:
            self.rows.append(number)
            self.columns.update(row.record)
            self.kinds[problem.kind] += 1
            self.with_prompt += any(cell_at(row.record, name) for name in self.roles.get("prompt", ()))
            self.added.update(name for name in self.additions if cell_at(row.record, name))
            if problem.kind == "general" and not problem.lettered:
                self.golds.update(problem.answer if problem.grader == "labels" else [problem.gold_text])
                self.has_labels |= bool(problem.choices)
        elif row.fault and row.fault.reason not in NOT_FAULTS:
            self.unusable += 1
            self.first_fault = self.first_fault or f"{row.place}: {row.fault.reason}; {row.fault.detail}"

    @property
    def additions(self) -> list[str]:
        """The columns that join the prompt."""
        return [*self.roles.get("title", ()), *self.roles.get("context", ())]

    @property
    def gold(self) -> str:
        return next(iter(self.roles.get("answer", ())), "")

    def difference_from(self, earlier: "_File") -> str | None:
        """Why this file is not like an earlier one, and the remedy. A column may have been renamed."""
        kind, usual = (each.kinds.most_common(1)[0][0] for each in (self, earlier))
        if kind not in earlier.kinds:
            return (
                f"its rows read as {KINDS[kind]}, and the dataset's as {KINDS[usual]}. Give it the dataset's columns "
                f"({', '.join(sorted(earlier.columns))}) or, if it has them, give --layout"
            )
        if earlier.with_prompt and not self.with_prompt and (prompt := self.roles.get("prompt")):
            return f"its `{prompt[0]}`, which holds the dataset's prompts, is empty. Export it again"
        if len(self.additions) < len(earlier.additions) and (missing := earlier._usually_added(self)):
            return f"it has no `{missing}`, which is part of the dataset's prompts. Add that column"
        if len(self.additions) > len(earlier.additions) and (extra := self._usually_added(earlier)):
            return (
                f"its `{extra}` would be part of its prompts, and is not of the dataset's. Add --column unused={extra}"
            )
        return None

    def _usually_added(self, other: "_File") -> str | None:
        """A column that most of these rows add to their prompt, and the other file's do not."""
        return next(
            (name for name, rows in self.added.items() if rows > len(self.rows) / 2 and name not in other.additions),
            None,
        )


def review_append(dataset: Dataset, appended: Path, name: str, settings: DataSettings) -> Changes:
    """`dataset` is one folder, which ends with the files under `appended`. Raises InputError if one does not fit."""
    files = {file.path: _File(dataset.source.of_file(file.name).roles) for file in data_files(dataset.paths)}
    before, after = DuplicateIndex(), DuplicateIndex()
    new_files = {path: file for path, file in files.items() if path.is_relative_to(appended)}
    for row in dataset.rows():
        files[row.file].add(row, len(after.places))
        if row.problem:
            after.add(row.problem, row.place, row.addition)
            if row.file not in new_files:
                before.add(row.problem, row.place, row.addition)
    old_files = [file for path, file in files.items() if path not in new_files and file.rows]
    known_ids = {before.problem_id(row) for row in range(len(before.places))}
    for path, file in new_files.items():
        has_new_rows = not known_ids.issuperset(map(after.problem_id, file.rows))
        group_by = settings.group_by if has_new_rows and name in settings.train_names else None
        if cause := _too_many_faults(file, settings) or _mismatch(file, old_files) or _missing_group(file, group_by):
            raise InputError(f"{path} was not appended: {cause.replace('.NAME.', f'.{name}.')}.")
    labels = {label for file in new_files.values() if file.has_labels for label in file.golds}
    counts = _count(before, after)
    return Changes(
        new=counts["new"],
        corrected=counts["corrected"],
        repeated=counts["repeated"],
        faulty=counts["faulty"] + sum(file.unusable for file in new_files.values()),
        new_labels=tuple(sorted(labels.difference(*(file.golds for file in old_files)))),
    )


def review_demonstrations(dataset: Path, appended: Path) -> str:
    """Episodes only accumulate. Reading them all shows that they share one codec."""
    from nudgeflow.data.demonstrations.ingest import ingest_demonstrations

    with tempfile.TemporaryDirectory() as scratch:
        counts = ingest_demonstrations({"all": dataset, "new": appended}, Path(scratch))["datasets"]["new"]
    if not counts["kept"]:
        raise InputError(f"No appended step is usable: {', '.join(counts['dropped']) or 'there are none'}.")
    return f"Steps: {counts['kept']:,} new, {counts['rows'] - counts['kept']:,} faulty."


def _count(before: DuplicateIndex, after: DuplicateIndex) -> Counter[str]:
    """How many appended rows are new, corrected, repeated and faulty."""
    kept_before = [row for row in range(len(before.places)) if not before.fault(row)]
    replaced = Counter(after.problem_id(row) for row in kept_before if _reason(after, row) == REPLACED)
    still_kept = Counter(after.problem_id(row) for row in range(len(after.places)) if not after.fault(row))
    added = still_kept - Counter(map(before.problem_id, kept_before))
    counts = Counter[str]()
    for row in range(len(before.places), len(after.places)):
        key = after.problem_id(row)
        if _reason(after, row) == CONFLICT:
            counts["faulty"] += 1
        elif replaced[key]:
            replaced[key] -= 1
            counts["corrected"] += 1
        elif added[key]:
            added[key] -= 1
            counts["new"] += 1
        else:
            counts["repeated"] += 1
    return counts


def _reason(index: DuplicateIndex, row: int) -> str | None:
    return fault.reason if (fault := index.fault(row)) else None


def _too_many_faults(file: _File, settings: DataSettings) -> str | None:
    """Each file meets the limit on faults alone, as a large dataset would hide a new file that is mostly faulty."""
    rows = len(file.rows) + file.unusable
    if not rows:
        return "it has no rows. Give a file with a row for each problem, under a header if a table"
    if not file.rows:
        return f"none of its {rows:,} rows is usable. {file.first_fault}"
    if file.unusable > settings.max_rejected_share * rows:
        remedy = "Correct them, or raise `data.max_rejected_share`"
        return f"{file.unusable:,} of its {rows:,} rows are faulty, such as {file.first_fault}. {remedy}"
    return None


def _mismatch(file: _File, old_files: list[_File]) -> str | None:
    differences = [file.difference_from(old) for old in old_files]
    if differences and all(differences):
        return differences[-1]
    old_labels = sum((old.golds for old in old_files), Counter[str]())
    if not old_labels or old_labels.total() < 3 * len(old_labels):  # they are no classes, or too few to tell
        return None
    gold, unknown = file.gold, file.golds.keys() - old_labels.keys()
    if len(unknown) >= max(MANY_NEW_LABELS, len(file.rows) / 2):
        return "most of its golds occur once, where the dataset has labels. Check that its columns match its header"
    if unknown and unknown == file.golds.keys() and all(gold != old.gold for old in old_files):
        usual = old_files[-1].gold
        return f"its gold would be `{gold}`, which has none of the dataset's labels. Put the labels in `{usual}`"
    return None


def _missing_group(file: _File, group_by: str | None) -> str | None:
    if group_by and column_name(group_by) not in file.columns:
        return f"it has no `{group_by}`, which `data.group_by` names. Add that column, empty where it is not known"
    return None
