"""The record that every dataset layout is normalised to, and that graders and trainers consume."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, NotRequired, Required, TypedDict

from nudgeflow.system.lines import read_lines

Kind = Literal["math", "code", "dialogue", "general"]


class Message(TypedDict):
    role: str
    content: str  # empty where a turn only calls tools
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[dict[str, Any]]]  # in OpenAI's shape, but with `arguments` parsed
    tool_call_id: NotRequired[str]
    name: NotRequired[str]
    weight: NotRequired[float]  # 0 keeps an assistant's turn out of SFT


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
    answer: Any = None  # the gold: text for math, any JSON value for a general task
    tests: CodeTests | None = None
    solution: str | None = None  # a whole response to imitate; for math, its last line gives the answer
    rejected: str | None = None  # for dialogue, the reply that lost to `solution`
    dataset: str = ""
    meta: dict[str, str] = field(default_factory=dict)  # other short columns, to slice results by
    aliases: list[str] = field(default_factory=list)  # once prepared: its ids under other system prompts, or none
    columns: dict[str, Any] = field(default_factory=dict)  # other cells of any type, for graders and the template
    grader: str = ""  # the built-in one that fits its gold, where the settings name none
    choices: list[str] = field(default_factory=list)  # its options, lettered from A, or else its dataset's labels
    lettered: bool = False  # the prompt lists the choices by letter, and the gold is a letter
    tools: list[dict[str, Any]] = field(default_factory=list)  # in OpenAI's shape
    reply: Message | None = None  # the turn to imitate, where it has more than the text in `solution`
    rejected_reply: Message | None = None  # the turn that `rejected` spells out, where it calls tools
    group: str = ""  # once prepared: shared by rows that must stay in one split, and are one piece of evidence
    model_labelled: Literal["", "solution", "gold"] = ""  # what a teacher wrote: with `gold`, the solution too
    # The cells that the prompt and the gold were made of. With `columns`, they are the row as its file had it.
    cells: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def gold_value(self) -> Any:
        """The gold, parsed if it is JSON that the file held as text. `answer` keeps that text."""
        if self.grader == "json" and isinstance(self.answer, str) and self.answer.startswith(("{", "[")):
            with suppress(ValueError):
                return json.loads(self.answer)
        return self.answer

    @property
    def gold_text(self) -> str:
        """Equal for equal golds, whatever the order of their keys."""
        if (gold := self.gold_value) is None or isinstance(gold, str):
            return gold or ""
        return json.dumps(gold, ensure_ascii=False, sort_keys=True)

    @property
    def label(self) -> str:
        """Its class, if the task has classes. Option B of one question is not that of another, and a list is none."""
        return self.gold_text if self.choices and not self.lettered and self.grader != "labels" else ""

    @property
    def has_target(self) -> bool:
        """Whether SFT has something to learn from it."""
        return bool(self.solution or self.reply) or any(message.get("weight") for message in self.messages)

    @property
    def has_answer(self) -> bool:
        """Whether it is more than a prompt."""
        return self.answer is not None or bool(self.tests) or self.has_target

    @property
    def is_pair(self) -> bool:
        """Whether it prefers one reply to another."""
        return bool(self.solution and self.rejected)

    @property
    def taught_turn(self) -> Message:
        return self.reply or {"role": "assistant", "content": self.solution or ""}

    @property
    def task(self) -> str:
        """Its kind and any grader that fits it, as in `math` or `general:json`."""
        return f"{self.kind}:{self.grader}" if self.grader else self.kind

    @property
    def reference(self) -> Any:
        """What a response is compared with: the gold or, where there is none, the reply to imitate."""
        return self.solution if self.answer is None else self.answer

    @property
    def messages(self) -> list[Message]:
        return [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt

    @property
    def text(self) -> str:
        """The prompt as one string."""
        return "\n\n".join(message["content"] for message in self.messages)

    def to_dict(self) -> dict[str, Any]:
        values = {entry.name: getattr(self, entry.name) for entry in fields(self) if entry.compare}
        # 0, false and {} are golds.
        return {
            name: value for name, value in values.items() if value or (name == "answer" and value not in (None, ""))
        }


FIELDS = tuple(entry.name for entry in fields(Problem))


class LabelsOnce:
    """Turns a sequence of problems into rows and back, so that the rows hold each dataset's labels only once.

    A row whose `choices` is null has those of the last row of its dataset that listed any.
    """

    def __init__(self) -> None:
        self._latest: dict[str, list[str]] = {}

    def row(self, problem: Problem) -> dict[str, Any]:
        return {name: getattr(problem, name) for name in FIELDS} | self.repeated(problem)

    def repeated(self, problem: Problem) -> dict[str, None]:
        """What to overwrite in the problem's row: nothing, unless an earlier row has given its labels."""
        if problem.lettered or not problem.choices:
            return {}
        latest, self._latest[problem.dataset] = self._latest.get(problem.dataset), problem.choices
        return {"choices": None} if latest is problem.choices or latest == problem.choices else {}

    def restore(self, row: dict[str, Any]) -> dict[str, Any]:
        """Fills in the row's labels. The rows of a dataset share one list, which may be far larger than each."""
        dataset, choices = row.get("dataset", ""), row.get("choices", [])
        if choices is None:
            row["choices"] = self._latest[dataset]
        elif choices and not row.get("lettered"):
            if choices != self._latest.get(dataset):
                self._latest[dataset] = choices
            row["choices"] = self._latest[dataset]
        return row


def as_rows(problems: Iterable[Problem]) -> Iterator[dict[str, Any]]:
    """For storing as JSON. `from_rows` needs all of them, in order."""
    return map(LabelsOnce().row, problems)


def from_rows(rows: Iterable[dict[str, Any]]) -> Iterator[Problem]:
    return (Problem(**row) for row in map(LabelsOnce().restore, rows))


def read_problems(path: Path) -> Iterator[Problem]:
    """The rows of a set that `prepare` wrote, such as train.jsonl, even if it is stored as train.jsonl.zst."""
    return from_rows(map(json.loads, read_lines(path)))
