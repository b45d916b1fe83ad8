"""The record that every dataset layout is normalised to, and that graders and trainers consume."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Required, TypedDict

Kind = Literal["math", "code", "dialogue"]


class Message(TypedDict):
    role: str
    content: str


class CodeTests(TypedDict, total=False):
    style: Required[Literal["stdin", "call", "assert"]]
    inputs: list[str]  # stdin: the text fed in; call: the argument list as JSON
    outputs: list[str]  # stdin: the text expected; call: the return value as JSON
    function: str  # the function, or method of `Solution`, under test
    asserts: list[str]  # Python source that raises if the program is wrong
    setup: str  # Python source that the asserts need
    starter: str  # code that a response may continue instead of repeating


@dataclass(frozen=True, slots=True)
class Problem:
    id: str  # a hash of the normalised prompt
    prompt: str | list[Message]
    kind: Kind = "math"
    answer: str | None = None
    tests: CodeTests | None = None
    solution: str | None = None  # a whole response to imitate; for math, its last line gives the answer
    rejected: str | None = None  # for dialogue, the reply that lost to `solution`
    dataset: str = ""
    meta: dict[str, str] = field(default_factory=dict)  # other short columns, to slice results by
    aliases: list[str] = field(default_factory=list)  # once prepared: its ids under other system prompts, or none

    @property
    def messages(self) -> list[Message]:
        return [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt

    @property
    def text(self) -> str:
        """The prompt as one string."""
        return "\n\n".join(message["content"] for message in self.messages)

    def to_dict(self) -> dict[str, Any]:
        return {entry.name: value for entry in fields(self) if (value := getattr(self, entry.name))}


def read_problems(path: Path) -> Iterator[Problem]:
    with path.open(encoding="utf-8") as lines:
        for line in lines:
            yield Problem(**json.loads(line))
