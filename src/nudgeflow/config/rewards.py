"""The `rewards:` block: which grader scores which dataset, and under what limits."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from nudgeflow.config.base import Section
from nudgeflow.system.plugins import IMPORT_PATH_PATTERN

GENERAL_GRADERS = ("exact", "choice", "labels", "chrf", "json", "regex", "sql", "rubric")
BUILT_IN_GRADERS = ("math", "code", "reward-model", *GENERAL_GRADERS)
API_URL = r"^https?://[^@]+$"  # with no credentials in it


class EndpointSettings(Section):
    api_key_variable: str | None = None
    """The environment variable that holds the endpoint's key."""
    reasoning_tokens: NonNegativeInt = 4096
    """Further tokens for each reply, once the endpoint's model is seen to think before it answers."""
    concurrency: PositiveInt = 16
    """Requests to the endpoint in flight at once."""
    timeout_seconds: PositiveFloat = 60
    """The longest wait for one reply."""
    rate_limit_seconds: NonNegativeFloat = 900
    """How long one request waits while the endpoint answers 429, too many requests."""


class RubricSettings(EndpointSettings):
    url: str = Field(pattern=API_URL)
    """The base of an OpenAI-compatible API, such as `http://localhost:8000/v1`."""
    model: str
    """The endpoint's name for the judging model."""
    criteria: str = "The response does what the user asked, is correct, and agrees with the reference if there is one."
    """What a response must do to get full marks."""
    max_tokens: PositiveInt = 512
    """The longest judgement. Raise it for a model that thinks aloud."""
    cache: str | None = ".nudgeflow/rubric"
    """The folder that keeps each judgement, so that none is paid for twice. Delete it if the judge changes."""


class GraderOptions(Section):
    """What `rewards` sets for all graders, and each entry of a list may set for itself."""

    ignore_case: bool = False
    """`exact`, `json` and `regex` take upper and lower case for the same."""
    json_schema: dict[str, Any] | None = None
    """A JSON Schema. `json` gives nothing to a response that breaks it."""
    ordered_lists: bool = True
    """`json` compares lists position by position. Turn it off for sets, such as tags."""
    pattern: str | None = None
    """What `regex` looks for. If it has a group, the group must equal the gold. By default the gold is the pattern."""
    database: str | None = None
    """The SQLite file that `sql` runs queries on. `{COLUMN}` is the row's cell, as in `databases/{db_name}.sqlite`."""
    rubric: RubricSettings | None = None
    """The chat endpoint that `rubric` asks."""

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"this is no regular expression ({error})") from None
        return pattern

    @field_validator("json_schema")
    @classmethod
    def _is_a_schema(cls, schema: dict[str, Any] | None) -> dict[str, Any] | None:
        if schema is not None:
            import jsonschema

            try:
                jsonschema.validators.validator_for(schema).check_schema(schema)
            except jsonschema.SchemaError as error:
                raise ValueError(f"this is no JSON Schema: at {error.json_path}, {error.message}") from None
        return schema


class WeightedGrader(GraderOptions):
    grader: str
    """A built-in grader, or `package.module:function`."""
    weight: PositiveFloat = 1.0
    """Its share of the reward, relative to the other weights."""
    name: str | None = Field(default=None, pattern=r"^\w[\w-]*$")
    """The name of its curve. By default, the grader's."""

    @property
    def title(self) -> str:
        return self.name or self.grader.rpartition(":")[2]


def _as_entry(given: Any) -> Any:
    return {"grader": given} if isinstance(given, str) else given


GraderList = Annotated[list[Annotated[WeightedGrader, BeforeValidator(_as_entry)]], Field(min_length=1)]


def entries_of(chosen: str | list[WeightedGrader]) -> list[WeightedGrader]:
    return [WeightedGrader(grader=chosen)] if isinstance(chosen, str) else chosen


def _known_graders(graders: dict[str, str | list[WeightedGrader]]) -> dict[str, str | list[WeightedGrader]]:
    for dataset, entries in zip(graders, map(entries_of, graders.values()), strict=True):
        for name in (entry.grader for entry in entries):
            if name not in BUILT_IN_GRADERS and not re.match(IMPORT_PATH_PATTERN, name):
                choices = ", ".join(BUILT_IN_GRADERS)
                raise ValueError(f"{dataset}: {name!r} is no grader. Use {choices} or package.module:function.")
        if len({entry.title for entry in entries}) < len(entries):
            raise ValueError(f"{dataset}: two graders of the list have one name. Give each its own `name`.")
    return graders


GradersByDataset = Annotated[dict[str, GraderList | str], AfterValidator(_known_graders)]


class CodeSettings(Section):
    sandbox: Literal["bubblewrap", "none"] = "bubblewrap"
    """`none` runs generated programs with your own rights, files and network."""
    processes: int = Field(default=16, ge=1)
    """Processes and threads that a program may have at once."""
    output_mb: int = Field(default=16, ge=1)
    """The most that a program may print, return or write to /tmp."""
    packages: tuple[str, ...] = ("numpy", "sortedcontainers")
    """Packages that a program may import beside the standard library, where they are installed."""


class RewardTrainingSettings(Section):
    epochs: int = Field(default=1, ge=1)
    """Passes over the preference pairs."""
    max_steps: int | None = Field(default=None, ge=1)
    """Stop after this many optimiser steps, even within an epoch."""
    batch_size: int = Field(default=8, ge=1)
    """Pairs in an optimiser step."""
    learning_rate: float = Field(default=2e-5, gt=0)
    """AdamW's first learning rate, which falls linearly to zero."""


class RewardModelSettings(Section):
    name: str
    """A sequence classifier, by hub name or folder. With `train`, the model to start from: any language model."""
    revision: str | None = None
    """The hub commit, tag or branch."""
    max_tokens: int = Field(default=1024, ge=8)
    """A longer conversation loses its beginning, so that the reply is always scored."""
    device: str = "auto"
    """A torch device; `auto` is the GPU where there is one."""
    train: RewardTrainingSettings | None = None
    """Set this, even to `{}`, to train the reward model on the data's preference pairs first."""


class RewardSettings(GraderOptions):
    graders: GradersByDataset = Field(default_factory=dict)
    """By dataset, a built-in grader, `package.module:function`, or a weighted list. Others go by their golds."""
    seconds: float = Field(default=5.0, gt=0)
    """CPU time for one answer, one stdin test, or all of a program's calls. Four times that may pass on the clock."""
    wait_seconds: float | None = Field(default=None, gt=0)
    """The longest wait for a grader of your own, such as one that asks a judge. By default, four times `seconds`."""
    memory_mb: int = Field(default=1024, ge=128)
    """Memory for each grading process."""
    workers: int | None = Field(default=None, ge=1)
    """Responses graded at once; by default, one for each usable core, up to 16."""
    max_error_rate: float = Field(default=0.05, ge=0, le=1)
    """The stage stops when a grader fails on a larger share of a phase's responses, or of one model's on one set."""
    retries: int = Field(default=3, ge=0, le=10)
    """Further tries of a response whose grader met an outage or waited too long. Then it is left out."""
    retry_delay_seconds: float = Field(default=1.0, ge=0)
    """The wait before the first of those. It doubles each time."""
    code: CodeSettings = CodeSettings()
    """The sandbox for generated programs."""
    reward_model: RewardModelSettings | None = None
    """The grader of dialogue, in place of `chrf`."""

    @model_validator(mode="after")
    def _reward_model_is_named(self) -> Self:
        if "reward-model" in self.named and self.reward_model is None:
            raise ValueError("The reward-model grader needs a model. Set rewards.reward_model.name.")
        self.check_options()
        return self

    def check_options(self) -> None:
        if any(entry.grader == "rubric" and not self.of(entry).rubric for entry in self.entries):
            raise ValueError("The rubric grader needs an endpoint. Set rewards.rubric.url and rewards.rubric.model.")
        if any(entry.grader == "sql" and not self.of(entry).database for entry in self.entries):
            raise ValueError("The sql grader needs a database. Set rewards.database to a SQLite file.")

    def of(self, entry: WeightedGrader) -> Self:
        """With the options that the entry sets for itself."""
        own = entry.model_fields_set.intersection(GraderOptions.model_fields)
        return self.model_copy(update={option: getattr(entry, option) for option in own})

    @property
    def entries(self) -> list[WeightedGrader]:
        return [entry for chosen in self.graders.values() for entry in entries_of(chosen)]

    @property
    def named(self) -> set[str]:
        return {entry.grader for entry in self.entries}

    @property
    def databases(self) -> list[str]:
        return sorted({path for options in (self, *self.entries) if (path := options.database)})

    @property
    def plugins(self) -> list[str]:
        """The import paths of the user's own graders."""
        return sorted(self.named - set(BUILT_IN_GRADERS))
