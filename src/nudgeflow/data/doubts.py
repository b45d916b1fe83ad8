"""Checks the roles that a file's headers suggest against its cells, and completes them.

Where two readings are plausible, or real text would go unused, it stops and gives the flag for each reading.
"""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from nudgeflow.config.data import ColumnRole
from nudgeflow.data import headers
from nudgeflow.data.columns import MIN_TEXT_WORDS, Column, columns_of, determine_each_other, tells_golds_apart, text_of
from nudgeflow.data.layouts.golds import count_words
from nudgeflow.data.records import Record, column_name
from nudgeflow.data.roles import Arrangement, Roles, is_conversation, names_of
from nudgeflow.errors import InputError

EXAMPLE_CHARACTERS = 50
PROFILED_ROWS = 2000
FIRM_GOLDS = frozenset({*headers.ANSWERS, *headers.LABELS, *headers.TARGETS})


class AmbiguousError(InputError):
    """A file has several plausible readings, or none."""

    def __init__(self, file: str, doubt: str, readings: Sequence[tuple[str, str]]) -> None:
        """Each reading is its flags, and what they mean."""
        width = max(len(flags) for flags, _ in readings)
        lines = [f"  {flags:{width}}    {meaning}".rstrip() for flags, meaning in readings]
        super().__init__("\n".join([f"{file}: {doubt} Say how to read it:", *lines]))


@dataclass
class Review:
    """One file's rows, and the roles of its columns so far."""

    file: str
    records: Sequence[Record]
    roles: dict[ColumnRole, list[str]]
    given: Roles  # the user has decided these
    shown: Sequence[str]  # by the prompt template

    def __post_init__(self) -> None:
        self._profiled = self.records[:: len(self.records) // PROFILED_ROWS + 1]
        self.columns = columns_of(self._profiled)

    def completed(self) -> dict[ColumnRole, list[str]]:
        self._doubt_ratings()
        self._doubt_system_prompt()
        self._doubt_prompt()
        if not self.roles.get("prompt") and not self.shown:
            self._find_prompt()
        if "answer" in self.roles:
            self._doubt_gold()
        elif "solution" not in self.roles and not self._is_conversation():
            self._find_gold()
        if "answer" in self.roles and not self.shown and not self._is_conversation():
            self._find_title()
            self._find_context()
        return self.roles

    def refuse_unused_text(self) -> None:
        """Text that the prompt repeats is used."""
        prompts = [" ".join(prompt.split()) for prompt in self._prompts(self._profiled)]
        for column in self._free("text", "media"):
            texts = (" ".join(text_of(record.get(column.name)).split()) for record in self._profiled)
            left_out = [text for text, prompt in zip(texts, prompts, strict=True) if text not in prompt]
            if column.kind == "media":
                doubt = f"`{column.name}` holds pictures or sound, and the model reads only text."
                raise AmbiguousError(self.file, doubt, [(_flag("unused", column), "train without it")])
            if any(count_words(text) >= MIN_TEXT_WORDS for text in left_out):
                readings = [(_flag("context", column), "show it to the model, after the prompt")]
                if "solution" not in self.roles:
                    readings.append((_flag("solution", column), "it is the reply to teach"))
                readings.append((_flag("unused", column), "leave it out"))
                raise AmbiguousError(self.file, f"the text in {_described(column)} would go unused.", readings)

    def _doubt_ratings(self) -> None:
        """In KTO's layout, a column says which of the answers are bad ones."""
        decided = {column_name(name) for named in self.given.values() for name in named}.union(self.shown)
        has_answers = self._is_conversation() or not self.columns.keys().isdisjoint(headers.RATED_COLUMNS["answer"])
        for name in headers.RATED_COLUMNS["score"] if has_answers else ():
            values = {text_of(record.get(name)).casefold() for record in self._profiled} - {""}
            if name not in decided and len(values) > 1 and values <= {*headers.THUMBS, "0", "1", "0.0", "1.0"}:
                readings = [
                    ("nudgeflow data collect NAME FILE", "learn from the liked answers and the disliked ones"),
                    (_flag("answer", self.columns[name]), "learn to give the rating"),
                    (_flag("unused", self.columns[name]), "imitate every answer"),
                ]
                raise AmbiguousError(self.file, f"`{name}` may say which answers are good.", readings)

    def _doubt_system_prompt(self) -> None:
        """A helpdesk's `system` is the one that broke."""
        cells = [text for record in self._profiled if (text := text_of(record.get("system")))]
        if "system" not in self.given and cells and all(_is_name(cell) for cell in cells):
            self.roles.pop("system", None)

    def _doubt_prompt(self) -> None:
        """A `ticket` may be only the ticket's number."""
        column = self._column("prompt")
        if "prompt" not in self.given and column and column.kind in ("reference", "number") and self._free("text"):
            del self.roles["prompt"]

    def _find_prompt(self) -> None:
        texts = self._free("text") or [each for each in self._playing("context", "title") if each.kind == "text"][:1]
        texts = [column for column in texts if column.name not in headers.TITLES] or texts
        if len(texts) != 1:
            candidates = texts or self._free("short", "structure", "label", "number", "reference")
            raise self._either("prompt", candidates, "could be the prompt" if texts else "")
        self._assign("prompt", texts[0])

    def _doubt_gold(self) -> None:
        if "answer" in self.given or "choices" in self.roles or (gold := self._column("answer")) is None:
            return
        is_firm = gold.name in FIRM_GOLDS or gold.kind == "structure"
        if is_firm:
            named = FIRM_GOLDS.difference(headers.ANSWERS) if gold.name not in headers.ANSWERS else ()
            rivals = [column for column in self._free("label", "short", "number") if column.name in named]
        else:
            rivals = self._possible_labels()
        rivals = [
            each for each in rivals if not (gold.recurs and determine_each_other(self.records, gold.name, each.name))
        ]
        if rivals:
            raise self._either("answer", [gold, *rivals], "could be the answer")

    def _find_gold(self) -> None:
        prompt = self._column("prompt")
        if prompt and prompt.name == "prompt":  # prompts alone are a dataset too, and other columns describe them
            if "response" in self._free_names("text", "short", "label") and not self._free("number"):
                self._assign("solution", self.columns["response"])
            elif named := [column for column in self._possible_labels() if column.name in headers.GOLDS]:
                readings = [(_flag("answer", each), _such_as(each)) for each in named]
                readings.append((" ".join(_flag("unused", each) for each in named), "the rows are prompts alone"))
                raise AmbiguousError(self.file, f"`{named[0].name}` could be the answer.", readings)
            return
        golds = [*self._possible_labels(), *self._free("structure")]
        golds = golds or self._free("text", "short", "number")
        golds = golds or ([] if "title" in self.given else self._playing("title"))
        if len(golds) != 1:
            raise self._either("answer", golds, "could be the answer" if golds else "")
        self._assign("answer", golds[0])

    def _find_title(self) -> None:
        """A ticket's subject may say as much as its text. That of a sum is only its school subject."""
        gold = self._column("answer")
        is_labelled = gold and gold.name not in headers.ANSWERS and gold.kind in ("label", "short", "number")
        if is_labelled and "choices" not in self.roles and "title" not in self.roles:
            titles = [name for name in headers.TITLES if name in self._free_names("text", "short", "label")]
            self.roles |= {"title": titles} if titles else {}

    def _find_context(self) -> None:
        """Without a column that decides the gold, rows with one prompt would contradict each other."""
        gold, prompts = self._column("answer"), self._prompts(self.records)
        if gold is None or len(set(prompts)) == len(prompts):
            return
        golds = [text_of(record.get(gold.name)) for record in self.records]
        for column in self._free("label"):
            if tells_golds_apart(prompts, golds, [text_of(record.get(column.name)) for record in self.records]):
                if gold.kind != "structure":  # it may be a finer label, which is not known when the model is asked
                    doubt = f"rows with one prompt have different answers, by {_described(column)}."
                    readings = [(_flag("context", column), "show it to the model, after the prompt")]
                    raise AmbiguousError(self.file, doubt, [*readings, (_flag("unused", column), "leave it out")])
                self.roles.setdefault("context", []).append(column.name)

    def _possible_labels(self) -> list[Column]:
        """Those with a few values, or with a label's name where there are too few rows to tell."""
        free = self._free("label", "short", "number")
        found = [each for each in free if each.kind == "label" or each.name in headers.GOLDS]
        return [each for each in found if each.name not in headers.TITLES]

    def _prompts(self, records: Sequence[Record]) -> list[str]:
        arrangement = Arrangement(self.roles)
        return [text_of(arrangement.cells(record).get("prompt")) for record in records]

    def _is_conversation(self) -> bool:
        return any(
            is_conversation(record.get(name)) for record in self.records[:5] for name in self.roles.get("prompt", ())
        )

    def _column(self, role: ColumnRole) -> Column | None:
        return next(iter(self._playing(role)), None)

    def _playing(self, *roles: ColumnRole) -> list[Column]:
        names = (column_name(name) for role in roles for name in self.roles.get(role, ()))
        return [self.columns[name] for name in names if name in self.columns]

    def _free(self, *kinds: str) -> list[Column]:
        used = {name for named in self.roles.values() for column in named for name in names_of(column)}
        used.update(self.shown)
        return [column for column in self.columns.values() if column.kind in kinds and column.name not in used]

    def _free_names(self, *kinds: str) -> list[str]:
        return [column.name for column in self._free(*kinds)]

    def _assign(self, role: ColumnRole, column: Column) -> None:
        others = {each: [name for name in named if name != column.name] for each, named in self.roles.items()}
        self.roles = {each: named for each, named in others.items() if named} | {role: [column.name]}

    def _either(self, role: ColumnRole, candidates: Sequence[Column], could: str) -> AmbiguousError:
        names = [f"`{column.name}`" for column in candidates]
        listed = ", ".join(f"`{name}`" for name in self.columns)
        doubt = f"each of {', '.join(names)} {could}." if could else f"none of {listed} looks like the {role}."
        readings = [(_flag(role, column), _such_as(column)) for column in candidates]
        return AmbiguousError(self.file, doubt, readings or [(f"--column {role}=COLUMN", "")])


def _is_name(text: str) -> bool:
    return count_words(text) <= MIN_TEXT_WORDS and bool(re.fullmatch(r"[^\W\d][\w ./-]*(?<!\.)", text))


def _flag(role: ColumnRole, column: Column) -> str:
    return f"--column {shlex.quote(f'{role}={column.name}')}"


def _such_as(column: Column) -> str:
    example = column.example
    return f"such as {example[:EXAMPLE_CHARACTERS] + '…' * (len(example) > EXAMPLE_CHARACTERS)!r}"


def _described(column: Column) -> str:
    return f"`{column.name}` ({_such_as(column)})"
