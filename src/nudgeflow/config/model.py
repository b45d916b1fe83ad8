"""Which model is trained, how it is prompted, and on what hardware it runs."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field, HttpUrl, IPvAnyNetwork, PositiveFloat, PositiveInt, field_validator, model_validator

from nudgeflow.config.base import Section

# Any other brace is text, so that a template can show an example of JSON. `{{name}}` is the text `{name}`.
PLACEHOLDER = re.compile(r"\{(\{\w[\w .-]*\})\}|\{(\w[\w .-]*)\}")

ServerUrl = Annotated[str, Field(pattern=r"^https?://")]


@dataclass(frozen=True)
class PromptTemplate:
    """`Sort this.\\n{subject}: {body}\\nTeam:` has the opening `Sort this.\\n`, and the closing `\\nTeam:`.

    The part between is filled when a row is read, and identifies the row. The model's chat template adds the other two,
    so they go wherever the model goes, and rewording them moves no row to another split.
    """

    opening: str
    body: str
    closing: str

    @classmethod
    def parse(cls, text: str) -> "PromptTemplate":
        cells = [found for found in PLACEHOLDER.finditer(text) if found[2]]
        if not cells:
            raise ValueError("it has no place for the row. Add {prompt}, or the name of a column in single braces")
        start, end = cells[0].start(), cells[-1].end()
        return cls(PLACEHOLDER.sub(r"\1", text[:start]), text[start:end], PLACEHOLDER.sub(r"\1", text[end:]))

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(found[2] for found in PLACEHOLDER.finditer(self.body) if found[2]))

    def fill(self, cells: Mapping[str, Any]) -> str:
        """The body, with a cell for each of `columns`."""
        return PLACEHOLDER.sub(lambda found: found[1] or cell_text(cells[found[2]]), self.body)


def cell_text(cell: Any) -> str:
    if cell is None or isinstance(cell, str):
        return (cell or "").replace("\r\n", "\n").strip()
    return json.dumps(cell, ensure_ascii=False, default=str)


class LoraSettings(Section):
    rank: PositiveInt = 16
    """The rank of each adapter."""
    alpha: PositiveInt = 32
    """An adapter's output is scaled by alpha / rank."""
    modules: Literal["all-linear"] | list[str] = "all-linear"
    """The names of the linear layers to adapt. `experts` stands for the fused experts of a mixture."""


class ModelSettings(Section):
    name: str = Field(default="HuggingFaceTB/SmolLM2-135M-Instruct", min_length=1)
    """A hub name, a folder, or `builtin:tiny`, `builtin:small` or `builtin:vision` for a random model."""
    revision: str | None = None
    """A hub branch, tag or commit."""
    start_from: Literal["base", "champion"] | Annotated[int, Field(gt=0, strict=True)] = "base"
    """Where training starts: the base model, the champion (the base while there is none), or a version's number."""
    lora: LoraSettings | None = None
    """Train adapters instead of all weights. Each stage merges its adapters into the model it writes."""
    prompt_template: str | None = None
    """The user's message, with `{prompt}` or `{COLUMN}` for the row's cells. The trained model keeps it when served."""
    system_prompt: str | None = None
    """The system message of each conversation that has none. The trained model keeps this too."""
    chat_template: str | None = None
    """The text of a Jinja chat template, not a path, to use and to export in place of the model's own."""
    template_options: dict[str, bool | int | str] = {}
    """Variables fixed in the chat template, such as `enable_thinking: false`."""
    processor_options: dict[str, Any] = {}
    """For an action policy, arguments of its image processor, such as `do_image_splitting: false`."""
    trust_remote_code: bool = False
    """Let the model's repository run its own Python code."""

    @property
    def prompt(self) -> PromptTemplate | None:
        return None if self.prompt_template is None else PromptTemplate.parse(self.prompt_template)

    @field_validator("prompt_template")
    @classmethod
    def _has_a_placeholder(cls, text: str | None) -> str | None:
        if text is not None:
            PromptTemplate.parse(text)
        return text


class EngineSettings(Section):
    kind: Literal["auto", "builtin", "vllm"] = "auto"
    """What generates text. `auto` is vLLM where `url` is set, or where it is installed and a GPU is present."""
    memory_share: float = Field(default=0.3, gt=0, le=1)
    """The share of the device's memory that an engine may take while it generates. A local judge has its own."""
    tensor_parallel: PositiveInt = 1
    """The GPUs that each vLLM server of a stage is split over. It must divide `compute.processes`."""
    url: ServerUrl | Annotated[list[ServerUrl], Field(min_length=1)] | None = None
    """One or more running vLLM servers, with any key in VLLM_API_KEY. Without it, each stage starts its own."""
    private_networks: list[IPvAnyNetwork] = []
    """Networks such as `10.2.0.0/16`. If any is given, a `url` must be in one of them, or on loopback."""
    transfer: Literal["auto", "disk", "nccl"] = "auto"
    """How new weights reach vLLM. `auto` is memory for a server that the stage starts, and disk for one at `url`."""
    weights_folder: str | None = None
    """Where weights are written when they go by disk. The server must see it under the same path."""
    python: str | None = None
    """The interpreter that has vLLM, if it is not this one."""
    arguments: list[str] = []
    """More command-line arguments for a vLLM server that a stage starts."""
    timeout_seconds: PositiveFloat = 1800
    """The longest wait for vLLM to start, or to give its next answer to any request."""

    @property
    def urls(self) -> list[str]:
        return [self.url] if isinstance(self.url, str) else self.url or []

    @model_validator(mode="after")
    def _url_is_usable(self) -> Self:
        for url in self.urls:
            HttpUrl(url)
        if self.url and self.kind == "builtin":
            raise ValueError("url names a vLLM server, but kind is builtin; remove one of them")
        if self.transfer == "nccl" and not self.url:
            raise ValueError("NCCL reaches only a server on other GPUs; set url, or leave transfer at auto")
        return self


class ComputeSettings(Section):
    device: Literal["auto", "cuda", "mps", "cpu"] = "auto"
    """`auto` takes the first of these that is present."""
    precision: Literal["auto", "bfloat16", "float32"] = "auto"
    """The arithmetic. `auto` is bfloat16 where the hardware has it. Trained weights are always float32."""
    threads: PositiveInt | None = None
    """torch's CPU threads; by default, one a core. One suits a tiny model, or a machine that is busy."""
    engine: EngineSettings = EngineSettings()
    """The sampler."""
    token_budget: PositiveInt | None = None
    """The most tokens in one forward pass of training: by default 16,384 on CUDA and 1,536 elsewhere."""
    activation_checkpointing: bool = False
    """Recompute each layer's activations in the backward pass, to save memory."""
    compile: bool = False
    """Run the policy's feed-forward and normalisation layers through torch.compile."""
    processes: PositiveInt = 1
    """Train on this many GPUs (or CPU processes) of each host, with torchrun and FSDP2."""
    hosts: PositiveInt = 1
    """Train on this many hosts. The others share the workspace's disk, and run `nudgeflow join`."""
    address: str | None = Field(default=None, pattern=r"^[\w.:-]+$")
    """This host's name or address on the private network, for other hosts and for NCCL. By default, its host name."""
    checkpoint_seconds: float = Field(default=300, ge=0)
    """The time between checkpoints of a training stage."""

    @model_validator(mode="after")
    def _engines_divide_the_gpus(self) -> Self:
        if self.ranks > 1 and self.processes % self.engine.tensor_parallel:
            raise ValueError("engine.tensor_parallel must divide processes, so that each GPU has one engine")
        return self

    @property
    def ranks(self) -> int:
        return self.processes * self.hosts

    def budget_on(self, device: str) -> int:
        return self.token_budget or (16384 if device == "cuda" else 1536)

    def without_server(self) -> "ComputeSettings":
        """For models other than the policy: a server at `engine.url` holds only that."""
        return self.model_copy(update={"engine": self.engine.model_copy(update={"url": None, "transfer": "auto"})})
