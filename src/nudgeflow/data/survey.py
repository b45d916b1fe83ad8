"""What the settings for a dataset depend on, from one pass over its rows."""

import heapq
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from nudgeflow.problem import Problem

if TYPE_CHECKING:
    from nudgeflow.models.chat import Chat

Family = Literal["labels", "records", "reasoning", "text"]

LONGEST_KEPT = 500  # rows, by their bytes, among which the longest in tokens is looked for


@dataclass
class Survey:
    ids: set[str] = field(default_factory=set)
    with_target: int = 0
    pairs: int = 0
    gradable: int = 0  # with a gold or tests, and no target
    conversations: int = 0
    thinking: int = 0
    examples: dict[str, Problem] = field(default_factory=dict)  # two, by their targets
    families: Counter[Family] = field(default_factory=Counter)
    longest_prompts: list[tuple[int, int, Problem]] = field(default_factory=list)  # heaps, by bytes
    longest_targets: list[tuple[int, int, str]] = field(default_factory=list)

    @classmethod
    def of(cls, problems: Iterable[Problem]) -> "Survey":
        survey = cls()
        for problem in problems:
            if problem.id not in survey.ids:
                survey._add(problem)
        return survey

    @property
    def rows(self) -> int:
        """Distinct ones."""
        return len(self.ids)

    @property
    def family(self) -> Family:
        return self.families.most_common(1)[0][0]

    def _add(self, problem: Problem) -> None:
        self.ids.add(problem.id)
        self.with_target += problem.has_target
        self.pairs += problem.rejected is not None
        self.gradable += not problem.has_target and (problem.answer is not None or bool(problem.tests))
        self.conversations += not isinstance(problem.prompt, str) or bool(problem.tools)
        self.thinking += "reasoning_content" in (problem.reply or {}) or "<think>" in (problem.solution or "")
        self.families[_family(problem)] += 1
        prompt, target = problem.text + (json.dumps(problem.tools) if problem.tools else ""), _target(problem)
        if len(self.examples) < 2:
            self.examples.setdefault(target or problem.gold_text or problem.id, problem)
        _keep_longest(self.longest_prompts, (len(prompt.encode(errors="replace")), self.rows, problem))
        _keep_longest(self.longest_targets, (len(target.encode(errors="replace")), self.rows, target))

    def prompt_tokens(self, chat: "Chat") -> int:
        return max(map(len, chat.prompts_of([problem for *_, problem in self.longest_prompts])))

    def answer_tokens(self, chat: "Chat") -> int:
        return max((len(chat.response(target)) for *_, target in self.longest_targets if target), default=0)


def _keep_longest(heap: list[Any], entry: tuple[int, int, Any]) -> None:
    (heapq.heappush if len(heap) < LONGEST_KEPT else heapq.heappushpop)(heap, entry)


def _target(problem: Problem) -> str:
    """A tool call's JSON stands in for however the template writes it."""
    return json.dumps(problem.reply, ensure_ascii=False) if problem.reply else problem.solution or ""


def _family(problem: Problem) -> Family:
    if problem.kind in ("math", "code"):
        return "reasoning"
    if problem.grader in ("choice", "labels") and not problem.lettered:
        return "labels"
    return "records" if problem.grader == "json" else "text"
