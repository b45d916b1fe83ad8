"""Works out, once, how files are to be read: their columns' roles, their layout and their grader."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, get_args

from nudgeflow.config.data import GRADED_BY_GOLDS, ColumnRole, GoldGrader, LayoutName, OptionNaming, Reading, Source
from nudgeflow.config.model import PromptTemplate
from nudgeflow.data import headers
from nudgeflow.data.columns import text_of
from nudgeflow.data.doubts import AmbiguousError, Review
from nudgeflow.data.layouts import LAYOUTS, PUBLISHED, first_fitting
from nudgeflow.data.layouts.choices import namings
from nudgeflow.data.layouts.golds import infer_grader
from nudgeflow.data.records import Record, column_name
from nudgeflow.data.roles import JOINED_ROLES, Arrangement, Roles, cell_at, check_shown, names_of, shown_columns
from nudgeflow.data.rows import DataFile, Dataset, Row, data_files
from nudgeflow.errors import InputError

HEAD_ROWS = 100
SAMPLE_ROWS = 10_000
MAX_NUMBERED_LABELS = 12
NUMBERS_OR_LABELS = {"problem-answer", "general"}
PUBLISHED_NAMES = {layout.name for layout in PUBLISHED}


def read_rows(path: Path, source: Source | None = None, template: PromptTemplate | None = None) -> Iterator[Row]:
    """Every row of a file or folder. Whatever the source leaves open is inferred."""
    yield from open_dataset([path], source or Source(), template).rows()


def open_dataset(
    paths: list[Path], source: Source, template: PromptTemplate | None = None, is_maths: bool | None = None
) -> Dataset:
    if not source.is_complete:
        source = Inference(template, is_maths).source(paths, source)
    return Dataset(paths, source, template, is_maths)


@dataclass
class Sample:
    """Of one file. It may be sorted, so its first rows are not enough."""

    file: DataFile
    head: list[Record]  # the first rows, and any that fills other columns than those before it
    spread: list[Record]  # evenly over the file

    @classmethod
    def of(cls, file: DataFile, source: Source, template: PromptTemplate | None) -> "Sample":
        records = (raw.record for raw in file.raw_rows(source, template) if not raw.fault)
        head = list(islice(records, HEAD_ROWS))
        if head and any("chosen" not in each.needs and each.needs - {"prompt"} <= head[0].keys() for each in PUBLISHED):
            return cls(file, head, head)  # the layout says it all, and the tests may run to gigabytes
        spread, stride, shapes = list(head), 1, set(map(_filled, head))
        for number, record in enumerate(records, len(head)):
            if len(head) < 2 * HEAD_ROWS and (shape := _filled(record)) not in shapes:
                shapes.add(shape)
                head.append(record)
            if number % stride == 0:
                spread.append(record)
            if len(spread) > SAMPLE_ROWS:
                spread, stride = spread[::2], 2 * stride
        return cls(file, head, spread)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for record in self.head for column in record))


def _filled(record: Record) -> frozenset[str]:
    return frozenset(column for column, cell in record.items() if cell is not None and cell != "")


@dataclass
class Inference:
    template: PromptTemplate | None = None
    is_maths: bool | None = None  # where the settings name a grader that tells
    by_headers_alone: bool = False  # as earlier releases read files
    shows_prompts: bool = True  # otherwise no text needs to reach a model
    samples: list[Sample] = field(default_factory=list)  # of the files that were looked at

    def source(self, paths: Sequence[Path], given: Source, earlier: Source | None = None) -> Source:
        """`given`, completed. The roles of an `earlier` source carry over, if the files have its columns."""
        self.samples = self._sample(data_files(paths), given)
        if not self.samples:  # there is no row to read
            return given.model_copy(update={"layout": given.layouts or "chat"})
        first = self._alike(self.samples[0])
        carried = earlier.roles if earlier and _has_main_columns(first, earlier.roles) else {}
        reading = self._reading(first, given, carried)
        if earlier and carried and not given.layout:
            _refuse_changed_kind(first.file, reading, earlier)
        source = given.model_copy(update={"layout": reading.layout, "columns": reading.columns})
        return self._with_task(self._with_files(source, given), paths)

    def extended(self, source: Source, folder: Path, files: Sequence[DataFile], flags: Reading) -> Source:
        """A dataset's source, with whatever differs for these new files. `flags` is what the user says of them."""
        told = flags.model_dump(include={"encoding", "delimiter", "sheet"})
        options = Reading(**{key: value for key, value in told.items() if value != getattr(source, key)})
        source = source.model_copy(update={"files": source.files | {file.name: options for file in files}})
        self.samples = self._sample(files, source)
        return self._with_task(self._with_files(source, flags, is_append=True), [folder])

    def _sample(self, files: Iterable[DataFile], source: Source) -> list[Sample]:
        return [sample for file in files if (sample := Sample.of(file, source, self.template)).head]

    def _alike(self, sample: Sample) -> Sample:
        """With the rows of all the files that have its columns, as one shard may be too small to judge."""
        spreads = [each.spread for each in self.samples if set(each.columns) == set(sample.columns)]
        rows = [record for spread in spreads for record in spread]
        return replace(sample, spread=rows[:: len(rows) // (SAMPLE_ROWS + 1) + 1])

    def _with_files(self, source: Source, given: Reading, is_append: bool = False) -> Source:
        """Notes for each file what differs from the dataset's reading."""
        files, unused = dict(source.files), list(source.roles["unused"])
        readings: dict[tuple[frozenset[str], str], dict[ColumnRole, list[str]]] = {}
        for sample in self.samples:
            own = files.get(sample.file.name, Reading())
            told = Reading(layout=own.layout or given.layout, columns=given.columns | own.columns)
            alike = (frozenset(sample.columns), told.model_dump_json())  # shards are reviewed once, together
            if alike not in readings:
                carries = is_append or (not self.by_headers_alone and _has_main_columns(sample, source.roles))
                carried = source.roles if carries else {}
                readings[alike] = self._roles(self._alike(sample), told.roles, carried)
            roles = readings[alike]
            layouts = self._layouts(sample, told, roles)
            is_same = layouts == source.layouts or (
                not told.layout and {*layouts, *source.layouts} == NUMBERS_OR_LABELS
            )
            layout = _one_or_all(layouts) if layouts and not is_same else None
            files[sample.file.name] = own.model_copy(update={"layout": layout, "columns": _differences(roles, source)})
            unused += roles["unused"]
        used = {column_name(name) for role, named in source.roles.items() if role != "unused" for name in named}
        columns = source.columns | {"unused": [name for name in dict.fromkeys(unused) if name not in used]}
        files = {name: reading for name, reading in files.items() if reading.model_dump(exclude_defaults=True)}
        return source.model_copy(update={"columns": columns, "files": files})

    def _reading(self, sample: Sample, given: Reading, carried: Roles) -> Reading:
        roles = self._roles(sample, given.roles, carried)
        if not (layouts := self._layouts(sample, given, roles)):
            flags = [("--column prompt=COLUMN --column answer=COLUMN", "")]
            raise AmbiguousError(str(sample.file.path), f"no layout has the columns {sample.columns}.", flags)
        return Reading(layout=_one_or_all(layouts), columns=_compact(roles))

    def _roles(self, sample: Sample, given: Roles, carried: Roles) -> dict[ColumnRole, list[str]]:
        _check_named(sample, given)
        shown, decided = shown_columns(self.template), _carry_over(carried, given, sample.columns)
        if not carried:  # otherwise the template's columns may have been renamed
            check_shown(self.template, sample.file.path, sample.columns)
        roles = headers.roles_by_headers(sample.head, decided, shown)
        is_published = not PUBLISHED_NAMES.isdisjoint(headers.layouts_of(sample.head, roles, shown, given))
        if not (self.by_headers_alone or is_published):
            review = Review(str(sample.file.path), sample.spread, roles, decided, shown)
            roles = review.completed()
            if self.shows_prompts:
                review.refuse_unused_text()
        used = {name for role, named in roles.items() if role != "unused" for each in named for name in names_of(each)}
        others = [name for name in sample.columns if name not in {*used, *shown} and not name.startswith("_")]
        return roles | {"unused": [] if is_published else others}

    def _layouts(self, sample: Sample, given: Reading, roles: Roles) -> list[LayoutName]:
        if given.layouts:
            return given.layouts
        is_inferred = not self.by_headers_alone and not set(roles.get("answer", ())) <= set(headers.GOLDS)
        named: Roles = {**given.roles, "answer": roles["answer"]} if is_inferred else given.roles
        layouts = headers.layouts_of(sample.head, roles, shown_columns(self.template), named)
        if len(layouts) == 1 and layouts[0] in NUMBERS_OR_LABELS and self.is_maths is not None:
            return ["problem-answer" if self.is_maths else "general"]
        if layouts == ["problem-answer"] and not self.by_headers_alone and _are_numbered_labels(sample, roles):
            return ["general"]
        return layouts

    def _with_task(self, source: Source, paths: Sequence[Path]) -> Source:
        """Adds what only all the rows together can tell."""
        rows: dict[LayoutName, list[Record]] = defaultdict(list)
        for sample in self.samples:
            own = source.of_file(sample.file.name)
            for cells in map(Arrangement(own.roles, self.template).cells, sample.spread):
                rows[first_fitting(own.layouts, cells).name].append(cells)
        layouts = {name for reading in (source, *source.files.values()) for name in reading.layouts}
        graded = next((name for name in GRADED_BY_GOLDS if name in layouts), None)
        if graded and not source.grader:
            source = source.model_copy(update={"grader": self._grader(graded, rows[graded], source, paths)})
        if "multiple-choice" in layouts and not source.option_naming:
            source = source.model_copy(update={"option_naming": self._option_naming(rows["multiple-choice"])})
        return source

    def _grader(self, name: LayoutName, sampled: list[Record], source: Source, paths: Sequence[Path]) -> GoldGrader:
        layout = LAYOUTS[name]
        is_named = not {*headers.LABELS, *headers.CLASSES, *headers.TOPICS}.isdisjoint(source.roles.get("answer", ()))
        grader = infer_grader(layout.golds(sampled), is_named and name == "general")
        if name != "general":  # a reply is taught as it was written, and is rarely the only right one
            return "chrf" if grader == "exact" else "json" if grader == "labels" else grader
        if grader == "exact" and len(sampled) > SAMPLE_ROWS / 2:  # thousands of labels recur only in all the rows
            return infer_grader(layout.golds(Dataset(list(paths), source, self.template).records(layout)), is_named)
        return grader

    def _option_naming(self, rows: Sequence[Record]) -> OptionNaming:
        """One row cannot tell whether its `2` is the second option, the third, or the one that says 2. A file can."""
        fitting = Counter(naming for row in rows for naming in namings(row))
        [(naming, count)] = fitting.most_common(1) or [("letter", 0)]
        if naming == "from-0" and fitting["from-1"] == count and not self.by_headers_alone:
            readings = [(f"--option-naming from-{n}", f"the first option is {n}") for n in (0, 1)]
            raise AmbiguousError(str(self.samples[0].file.path), "the answers may count from 0 or from 1.", readings)
        return naming


def _check_named(sample: Sample, given: Roles) -> None:
    for role, column in ((role, column) for role, named in given.items() for column in named if role != "unused"):
        if all(cell_at(record, column) is None for record in sample.head):
            raise InputError(
                f"{sample.file.path} has no filled column {column!r} for the {role}. "
                f"Name one of: {', '.join(sample.columns)}."
            )


def _carry_over(earlier: Roles, given: Roles, columns: Sequence[str]) -> dict[ColumnRole, list[str]]:
    """The earlier roles of those columns that the file has, unless the user now says otherwise."""
    free = set(columns) - {column_name(column) for named in given.values() for column in named}
    roles = {role: [name for name in named if not free.isdisjoint(names_of(name))] for role, named in earlier.items()}
    for role, named in given.items():
        roles[role] = [*roles.get(role, ()), *named] if role in ("context", "unused") else list(named)
    return {role: named for role, named in roles.items() if named}


def _has_main_columns(sample: Sample, roles: Roles) -> bool:
    present = _carry_over(roles, {}, sample.columns)
    return all(role in present for role in ("prompt", "answer") if roles.get(role))


def _differences(roles: Roles, usual: Reading) -> dict[ColumnRole, Any]:
    """A file need not have every column that a role may take its cell from."""
    found = {}
    for role in {*roles, *usual.roles} - {"unused"}:
        own, others = ([column_name(name) for name in each.get(role, ())] for each in (roles, usual.roles))
        if own != others and (role in JOINED_ROLES or not own or not set(own) <= set(others)):
            found[role] = roles.get(role, [])
    return _compact(found)


def _refuse_changed_kind(file: DataFile, reading: Reading, earlier: Reading) -> None:
    if reading.layouts == ["problem-answer"] and earlier.layouts == ["general"]:
        readings = [("--layout general", "they are labels or text"), ("--layout problem-answer", "they are maths")]
        raise AmbiguousError(str(file.path), "its answers look like maths, and the dataset's were not.", readings)


def _are_numbered_labels(sample: Sample, roles: Roles) -> bool:
    """A few whole numbers that answer questions without any are ratings or classes."""
    rows = list(map(Arrangement(roles).cells, sample.spread))
    golds = {text_of(row.get("answer")) for row in rows} - {""}
    are_few = 1 < len(golds) <= min(MAX_NUMBERED_LABELS, len(rows) / 10) and all(map(str.isdigit, golds))
    return are_few and sum(bool(re.search(r"\d", text_of(row.get("prompt")))) for row in rows) < len(rows) / 2


def _compact(roles: Roles) -> dict[ColumnRole, Any]:
    ordered = (role for role in get_args(ColumnRole) if role in roles)
    return {role: list(roles[role]) if role == "unused" else _one_or_all(roles[role]) for role in ordered}


def _one_or_all(names: Sequence[Any]) -> Any:
    """As one would write it in params.yaml."""
    return names[0] if len(names) == 1 else list(names)
