"""The `data:` block: which datasets a run uses, how they are read, and what is expected of them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, StringConstraints, field_validator, model_validator

from nudgeflow.config.base import Section
from nudgeflow.config.pipeline import SPLITS

DatasetName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$", max_length=100)]
LayoutName = Literal[
    "verl",
    "humaneval",
    "mbpp",
    "livecodebench",
    "apps",
    "deepcoder",
    "hh-rlhf",
    "preference",
    "multiple-choice",
    "gsm8k",
    "problem-answer",
    "general",
    "math",
    "alpaca",
    "chat",
]
ColumnRole = Literal[
    "prompt",
    "title",
    "context",
    "system",
    "history",
    "tools",
    "answer",
    "solution",
    "choices",
    "tests",
    "starter_code",
    "fn_name",
    "chosen",
    "rejected",
    "unused",
]
GoldGrader = Literal["choice", "labels", "json", "sql", "exact", "chrf"]
OptionNaming = Literal["letter", "text", "from-0", "from-1"]
GRADED_BY_GOLDS = ("general", "alpaca", "chat")  # the layouts that leave the kind of task open
ChainLength = Annotated[int, Field(ge=1, le=14)]


class Chains(Section):
    """Generated problems with worked solutions: `20+3+7>33` asks to add 3 and 7 in turn until the sum passes 33."""

    steps: tuple[ChainLength, ChainLength]
    """The fewest and the most additions in a problem."""
    rows: int = Field(ge=1)
    """How many distinct problems to generate."""
    seed: int = Field(default=0, ge=0)
    """The generator's own seed."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.steps[0] > self.steps[1]:
            raise ValueError("`steps` is [fewest, most]; swap them")
        return self


class Reading(Section):
    """How a file is read."""

    layout: LayoutName | Annotated[list[LayoutName], Field(min_length=1)] | None = None
    """The layout of the rows. From a list, each row takes the first whose columns it has."""
    columns: dict[ColumnRole, str | list[str]] = Field(default_factory=dict)
    """The columns of each role, such as `{prompt: task, answer: result.value}`. From a list, `context`, `choices` and
    `unused` take all, and the other roles the first that is filled."""
    encoding: str | None = None
    """The encoding of text that is not UTF-8 and has no byte-order mark, such as cp1252."""
    delimiter: str | None = Field(default=None, min_length=1, max_length=1, pattern=r'^[^"\r\n]$')
    """The character between the cells of a CSV file."""
    sheet: str | None = None
    """The worksheet of an xlsx file."""

    @property
    def layouts(self) -> list[LayoutName]:
        return [self.layout] if isinstance(self.layout, str) else self.layout or []

    @property
    def roles(self) -> dict[ColumnRole, list[str]]:
        return {role: [named] if isinstance(named, str) else named for role, named in self.columns.items()}

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str | None) -> str | None:
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError(f"unknown encoding {encoding!r}; use a Python codec name, such as cp1251") from None
        return encoding


class Source(Reading):
    """Where a dataset comes from and how it is read. `data add` infers how, and writes it here."""

    grader: GoldGrader | None = None
    """The kind of gold, by the grader that suits it. Maths and code need none. `rewards.graders` can name another."""
    option_naming: OptionNaming | None = None
    """How a multiple-choice gold names its option: by letter, by text, or by position from 0 or from 1."""
    files: dict[str, Reading] = Field(default_factory=dict)
    """What differs for single files, by their paths in the dataset."""
    max_row_mb: int = Field(default=64, ge=1, le=2000)
    """The size of the largest row that is read. A larger one stops the run."""
    hub: str | None = None
    """A Hugging Face dataset, such as `openai/gsm8k`."""
    repo: str | None = None
    """The URL or folder of another DVC repository."""
    path: str | None = None
    """The file or folder inside `repo`; or the file, folder or pattern inside `hub`, such as `main/train-*`."""
    revision: str | None = None
    """The commit or tag of `hub` or `repo`."""
    chains: Chains | None = None
    """Generate the rows, instead of reading any."""

    @property
    def is_remote(self) -> bool:
        """Whether the settings alone fix its rows, so that the workspace holds no copy."""
        return bool(self.hub or self.repo or self.chains)

    @property
    def is_complete(self) -> bool:
        """Whether nothing is left to infer. `unused` says that every other column is meant to be left out."""
        layouts = {layout for reading in (self, *self.files.values()) for layout in reading.layouts}
        has_grader = self.grader or layouts.isdisjoint(GRADED_BY_GOLDS)
        has_naming = self.option_naming or "multiple-choice" not in layouts
        return bool(self.layout and "unused" in self.columns and has_grader and has_naming)

    def of_file(self, name: str) -> Self:
        """With whatever `files` says of that file."""
        if (own := self.files.get(name)) is None:
            return self
        return self.model_copy(update=own.model_dump(exclude_none=True) | {"columns": self.columns | own.columns})

    @model_validator(mode="after")
    def _one_pinned_origin(self) -> Self:
        if self.hub and self.repo:
            raise ValueError("set `hub` or `repo`, not both")
        if self.chains and (self.hub or self.repo):
            raise ValueError("`chains` generates the rows; remove it, or `hub` and `repo`")
        if (self.hub or self.repo) and not self.revision:
            raise ValueError("set `revision` to a commit or tag, so that every run reads the same rows")
        if self.repo and not self.path:
            raise ValueError("set `path` to the file or folder inside `repo`")
        if not (self.hub or self.repo) and (self.path or self.revision):
            raise ValueError("`path` and `revision` need `hub` or `repo`; add local files with `nudgeflow data add`")
        return self


class WeightedDataset(Section):
    name: DatasetName
    """The dataset."""
    weight: float = Field(default=1.0, gt=0)
    """Its share of the prompts drawn, relative to the other weights."""


class Expectation(Section):
    type: str = Field(pattern=r"^expect_[a-z_]+$")
    """The name of a Great Expectations expectation, such as `expect_column_values_to_match_regex`."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Its arguments. The columns are prompt, answer, solution, kind, prompt_length and the dataset's short ones."""
    datasets: list[DatasetName] = Field(default_factory=list)
    """The datasets that must meet it. By default, those that are trained on."""
    severity: Literal["stop", "warn"] = "stop"
    """What happens when it is not met."""


class DataSettings(Section):
    train: DatasetName | list[DatasetName | WeightedDataset] = "sample"
    """The dataset to train on, or a list of names or of `{name, weight}`."""
    sft: DatasetName | None = None
    """Another dataset for SFT. By default SFT uses the training rows that have a worked solution."""
    benchmarks: list[DatasetName] = Field(default_factory=list)
    """Datasets that are only scored. Rows that occur in them are removed from everything else."""
    sources: dict[DatasetName, Source] = Field(default_factory=dict)
    """Reading options and remote origins, by dataset name."""
    validation_share: float = Field(default=0.05, gt=0, lt=1)
    """The share of the training data on which checkpoints are chosen."""
    holdout_share: float = Field(default=0.1, gt=0, lt=1)
    """The share of the training data on which promotion is decided."""
    group_by: str | None = Field(default=None, min_length=1)
    """A column of the training data, such as a customer's id. Rows with one value in it share a split."""
    max_prompt_tokens: int = Field(default=1024, ge=1)
    """Longer prompts are dropped, never cut."""
    max_rejected_share: float = Field(default=0.1, ge=0, le=1)
    """The run stops when more of a dataset is faulty. Duplicates, replaced rows and overlap are not faults."""
    near_duplicate_threshold: float = Field(default=0.75, gt=0, le=1)
    """The share of wording in common from which two prompts with the same numbers count as one problem."""
    solutions_checked: int = Field(default=100, ge=0)
    """How many reference solutions of each training dataset are graded during validation."""
    on_drift: Literal["stop", "warn"] = "warn"
    """What happens when the training data differs much from the champion's in size, length or kind."""
    expectations: list[Expectation] = Field(default_factory=list)
    """Your own expectations, checked beside the built-in ones."""

    @property
    def train_names(self) -> list[str]:
        return [entry if isinstance(entry, str) else entry.name for entry in self._entries]

    @property
    def names(self) -> list[str]:
        """Every dataset that the run needs."""
        return list(dict.fromkeys([*self.train_names, *([self.sft] if self.sft else []), *self.benchmarks]))

    @property
    def weights(self) -> dict[str, float] | None:
        """The weight of each training dataset, or None to draw rows in their natural proportion."""
        given = {entry.name: entry.weight for entry in self._entries if not isinstance(entry, str)}
        return {name: given.get(name, 1.0) for name in self.train_names} if given else None

    @property
    def _entries(self) -> list[str | WeightedDataset]:
        return [self.train] if isinstance(self.train, str) else self.train

    def source(self, name: str) -> Source:
        return self.sources.get(name, Source())

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.train_names:
            raise ValueError("`train` needs at least one dataset")
        for names in (self.train_names, self.benchmarks):
            if len(set(names)) < len(names):
                raise ValueError(f"list each dataset once, not {names}")
        if both := sorted({*self.train_names, self.sft or ""} & set(self.benchmarks)):
            raise ValueError(f"{both[0]!r} cannot be both trained on and a benchmark; add its test file separately")
        if set(SPLITS) & set(self.benchmarks):
            raise ValueError("`validation` and `holdout` are the names of splits; give the benchmark another name")
        if self.validation_share + self.holdout_share >= 1:
            raise ValueError("`validation_share` and `holdout_share` leave nothing to train on; lower them")
        return self
