"""The `environment:` block: what the policy acts in, where it does not just answer once."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from nudgeflow.config.base import Section
from nudgeflow.config.data import DatasetName
from nudgeflow.config.pipeline import SPLITS
from nudgeflow.system.plugins import IMPORT_PATH_PATTERN

BUILTIN_TOOLS = ("calculator", "python", "sql")
ImportPath = Annotated[str, Field(pattern=IMPORT_PATH_PATTERN)]


class ToolsEnvironment(Section):
    kind: Literal["tools"] = "tools"
    tools: list[Literal["calculator", "python", "sql"] | ImportPath] = []
    """Built-in tools, or `module:Class` for a class whose public methods are tools."""
    options: dict[str, Any] = {}
    """Keyword arguments for your classes, or for each reset of the server."""
    url: str | None = Field(default=None, pattern=r"^https?://[^@]+$")
    """An OpenEnv server, in place of `tools`."""
    max_turns: PositiveInt = 8
    """An episode that has not answered after this many turns fails."""
    max_output_chars: PositiveInt = 2000
    """A tool's longer output is cut."""
    call_seconds: PositiveFloat = 60
    """An environment that takes longer to answer has hung. Its episode is dropped."""
    success_reward: float = 1.0
    """Where the environment gives the rewards, an episode that earns this much scores 1 in evaluation."""
    withhold: bool = False
    """Answer every call with an error, to measure what the tools are worth."""
    concurrency: PositiveInt = 256
    """The most episodes that run at once on a rank. Each has a process, or a connection."""

    @property
    def plugins(self) -> list[str]:
        return [name for name in self.tools if name not in BUILTIN_TOOLS]

    @field_validator("tools", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _one_or_several(cls, tools: Any) -> Any:
        return [tools] if isinstance(tools, str) else tools

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if bool(self.tools) == bool(self.url):
            raise ValueError("set either `tools` or `url`")
        return self


class Shift(Section):
    options: dict[str, Any] = {}
    """Keyword arguments for the environment, laid over those of evaluation."""
    instruction: str | None = None
    """Another wording, in which `{instruction}` stands for the environment's own."""


class GymEnvironment(Section):
    kind: Literal["gymnasium"] = "gymnasium"
    id: str | None = None
    """A Gymnasium id. `package:Name-v0` imports the package first."""
    factory: ImportPath | None = None
    """In place of `id`, a `module:function` that returns an environment."""
    options: dict[str, Any] = {}
    """Keyword arguments for either."""
    evaluation_options: dict[str, Any] = {}
    """Laid over `options` wherever a model is scored."""
    image: str | None = None
    """The observation's key for the image, or `render`. By default `image`, `pixels`, or else what `render()` gives."""
    instruction: str | None = None
    """A fixed instruction. By default, the observation's `instruction` or `mission`."""
    max_steps: PositiveInt = 200
    """An episode is truncated after this many steps of the environment."""
    bins: int = Field(default=256, ge=2, le=4096)
    """The tokens that each dimension of a continuous action is binned into."""
    chunk: PositiveInt = 1
    """The actions that the policy gives for one frame."""
    training_seeds: PositiveInt = 20000
    """The seeds that RL draws its episodes from."""
    evaluation_seeds: PositiveInt = 300
    """The episodes of validation, of holdout and of each shift."""
    temperature: NonNegativeFloat = 0.0
    """Of the actions when a model is scored. 0 is greedy."""
    shifts: dict[DatasetName, Shift] = {}
    """Further sets, each a changed environment. `gate.guards` can name them."""
    concurrency: PositiveInt = 64
    """The most episodes that run at once on a rank. Each has an instance of the environment."""

    @property
    def plugins(self) -> list[str]:
        return [self.factory] if self.factory and not self.factory.startswith("nudgeflow.") else []

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.id) == bool(self.factory):
            raise ValueError("set either `id` or `factory`")
        if set(SPLITS) & set(self.shifts):
            raise ValueError("`validation` and `holdout` are the names of splits; give the shift another name")
        return self


Environment = Annotated[ToolsEnvironment | GymEnvironment, Field(discriminator="kind")]
