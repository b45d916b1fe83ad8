"""What `init --data` and `data add` share: work out how new files are read, and show what that makes of them."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nudgeflow.config.data import Reading, Source
from nudgeflow.config.model import ModelSettings
from nudgeflow.config.settings import Settings
from nudgeflow.data.duplicates import NOT_FAULTS
from nudgeflow.data.inference import Inference
from nudgeflow.data.rows import Dataset, Row, data_files
from nudgeflow.data.survey import Survey
from nudgeflow.errors import InputError
from nudgeflow.problem import Message, Problem

SHOWN_CHARACTERS = 400
SHOWN_TURNS = 4
READING = {"layout", "columns", "grader", "option_naming", "files"}  # what is inferred, and the rest is the user's


def as_named(files: Sequence[Path]) -> list[Path]:
    """Absolute, but a link to a file keeps its own name."""
    return [path.parent.resolve() / path.name if path.is_file() else path.resolve() for path in files]


@dataclass
class Addition:
    """New files for one dataset. `flags` is what the command line says of them."""

    settings: Settings
    name: str
    flags: Source
    source: Source = field(init=False)  # of the dataset, with the new files
    survey: Survey = field(default_factory=Survey)  # of the new rows
    read: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    first_fault: str = ""

    def read_whole(self, draft: Path) -> None:
        """The files in the draft are all that the dataset is to hold."""
        known = self.settings.data.source(self.name)
        earlier = known if known.is_complete else None
        given = known.model_dump(exclude=READING if earlier else None, exclude_defaults=True)
        flags = self.flags.model_dump(exclude={"encoding"}, exclude_defaults=True)
        given |= flags | {"columns": given.get("columns", {}) | self.flags.columns}
        if self.flags.encoding:  # of these files only, or it would garble a later one
            given["files"] = {file.name: Reading(encoding=self.flags.encoding) for file in data_files([draft])}
        self.source = self._inference().source([draft], Source(**given), earlier)
        self._survey(draft, draft)

    def read_appended(self, draft: Path, appended: Path, source: Source) -> None:
        """`source` is that of the other files in the draft."""
        limit = self.flags.model_dump(include={"max_row_mb", "option_naming"}, exclude_defaults=True)
        if "option_naming" in limit and source.option_naming not in (None, limit["option_naming"]):
            raise InputError(f"The dataset's answers name their options as {source.option_naming}. Write these alike.")
        new = [file for file in data_files([draft]) if file.path.is_relative_to(appended)]
        self.source = self._inference().extended(source.model_copy(update=limit), draft, new, self.flags)
        self._survey(draft, appended)

    def refuse_many_faults(self) -> None:
        """As the first run would."""
        faults = sum(count for reason, count in self.dropped.items() if reason not in NOT_FAULTS)
        if faults > self.settings.data.max_rejected_share * self.read:
            remedy = "Correct or remove them: `nudgeflow data check FILE --rejects LIST` lists them all."
            raise InputError(f"{faults:,} of the {self.read:,} rows are faulty, such as {self.first_fault} {remedy}")

    def dataset(self, folder: Path, source: Source | None = None) -> Dataset:
        prompt, is_maths = self.settings.model.prompt, self.settings.is_maths.get(self.name)
        return Dataset([folder], source or self.source, prompt, is_maths)

    def describe(self, model: ModelSettings) -> str:
        """How the files are read, and two rows as the model will see them."""
        roles = {str(role): ", ".join(named) for role, named in self.source.roles.items() if named}
        facts = {"layout": ", ".join(self.source.layouts), **roles, "grader": self.source.grader}
        dropped = "".join(f", {count:,} dropped ({reason})" for reason, count in self.dropped.items())
        lines = [f"{name:10} {value}" for name, value in facts.items() if value]
        lines += [f"{'rows':10} {self.survey.rows:,} distinct{dropped}", "", "The model will see rows such as these:"]
        for problem in self.survey.examples.values():
            lines += ["", *_as_seen(problem, model)]
        return "".join(each if each.isprintable() or each == "\n" else " " for each in "\n".join([*lines, ""]))

    def _inference(self) -> Inference:
        return Inference(self.settings.model.prompt, self.settings.is_maths.get(self.name))

    def _survey(self, draft: Path, new: Path) -> None:
        self.survey = Survey.of(self._problems(self.dataset(draft).rows(under=new)))
        if not self.survey.rows and not self.dropped:
            raise InputError("What you named has no rows. Give a row for each problem, under a header if a table.")
        if not self.survey.rows:
            raise InputError(f"None of the {self.dropped.total():,} rows is usable. {self.first_fault}")

    def _problems(self, rows: Iterable[Row]) -> Iterator[Problem]:
        for row in rows:
            self.read += 1
            if row.problem:
                yield row.problem
            elif row.fault:
                self.dropped[row.fault.reason] += 1
                if not self.first_fault and row.fault.reason not in NOT_FAULTS:
                    self.first_fault = f"{row.place}: {row.fault.reason}; {row.fault.detail}."


def _as_seen(problem: Problem, model: ModelSettings) -> Iterator[str]:
    turns = list(problem.messages)
    if model.system_prompt and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": model.system_prompt})
    if (template := model.prompt) and isinstance(problem.prompt, str):
        turns[-1] = {"role": "user", "content": template.opening + problem.prompt + template.closing}
    if len(turns) > SHOWN_TURNS:
        yield f"  ({len(turns) - SHOWN_TURNS} earlier turns)"
    for turn in turns[-SHOWN_TURNS:]:
        yield _line(turn["role"], _said(turn))
    if problem.reply or problem.solution:
        yield _line("to learn", _said(problem.reply) if problem.reply else problem.solution or "")
    if problem.answer is not None and problem.kind == "math":
        yield _line("gold", problem.gold_text)
    if problem.rejected:
        yield _line("to avoid", problem.rejected)


def _said(turn: Message) -> str:
    calls = [f"{call['function']['name']}({call['function']['arguments']})" for call in turn.get("tool_calls", ())]
    return "\n".join(filter(None, [turn["content"], *calls]))


def _line(speaker: str, text: str) -> str:
    half = SHOWN_CHARACTERS // 2
    text = f"{text[:half]} … {text[-half:]}" if len(text) > SHOWN_CHARACTERS else text
    return f"  {speaker + ':':11}" + textwrap.indent(text, " " * 13).lstrip(" ")
