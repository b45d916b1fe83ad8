"""Which of a file's columns make its prompts and golds, so that two files can be checked to mean the same."""

from collections import Counter
from dataclasses import dataclass, field

from nudgeflow.data.layouts.cells import PROMPT_COLUMNS, TEXT_COLUMNS
from nudgeflow.data.layouts.general import GOLD_COLUMNS
from nudgeflow.data.layouts.problems import CONTEXT_COLUMNS
from nudgeflow.data.prompts import HEADINGS
from nudgeflow.data.records import Record
from nudgeflow.problem import Problem

KINDS = {"math": "maths", "code": "programming tasks", "dialogue": "prompts with no gold", "general": "a general task"}


@dataclass
class FileColumns:
    """Watches one file's usable rows go by."""

    has_own_prompt: bool  # false where the settings say which columns make the prompt
    filled: Counter[str] = field(default_factory=Counter)  # every column, with the rows that fill it
    kinds: Counter[str] = field(default_factory=Counter)
    golds: Counter[str] = field(default_factory=Counter)

    def see(self, record: Record, problem: Problem) -> None:
        for column, cell in record.items():
            self.filled[column] += cell not in (None, "")
        self.kinds[problem.kind] += 1
        if problem.answer is not None:
            named = (name for name in GOLD_COLUMNS if name in problem.cells and name != self.prompt)
            self.golds[next(named, "")] += 1

    @property
    def gold(self) -> str:
        return self.golds.most_common(1)[0][0] if self.golds else ""

    @property
    def prompt(self) -> str:
        return next((name for name in (*PROMPT_COLUMNS, *TEXT_COLUMNS) if name in self.filled), "")

    def difference_from(self, earlier: "FileColumns") -> str | None:
        """Why this file is not read like an earlier one, and the remedy. A column may have been renamed."""
        kind, usual = (each.kinds.most_common(1)[0][0] for each in (self, earlier))
        if kind not in earlier.kinds:
            return (
                f"its rows read as {KINDS[kind]}, and the dataset's as {KINDS[usual]}. Give it the dataset's columns "
                f"({', '.join(earlier.filled)}) or, if it has them, set `data.sources.NAME.layout`"
            )
        roles = [("gold", self.gold, earlier.gold)]
        if self.has_own_prompt:
            roles.append(("prompt", self.prompt, earlier.prompt))
        for role, new, old in roles:
            if new and old and new != old and (old in self.filled or new in earlier.filled):
                return f"its {role} would be `{new}`, and the dataset's is `{old}`. Rename or remove `{new}`"
        if earlier.filled[self.prompt] and not self.filled[self.prompt]:
            return f"its `{self.prompt}`, which holds the dataset's prompts, is empty. Export it again"
        if missing := earlier._joined().difference(self.filled):
            return f"it has no `{min(missing)}`, which is part of the dataset's prompts. Add that column"
        if extra := self._joined().difference(earlier.filled):
            return f"its `{min(extra)}` would be part of its prompts, and is not of the dataset's. Remove that column"
        return None

    def _joined(self) -> set[str]:
        """The columns that most rows add to their prompt."""
        names = {*CONTEXT_COLUMNS, *(HEADINGS if self.prompt in TEXT_COLUMNS else ())} - {self.prompt}
        return {name for name in names if self.has_own_prompt and self.filled[name] > self.kinds.total() / 2}
