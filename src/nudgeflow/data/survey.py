"""What the settings for a dataset depend on, from one pass over its rows."""

import heapq
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from nudgeflow.problem import Problem

Family = Literal["labels", "records", "reasoning", "text"]

LONGEST_ROWS = 1000  # by their bytes. The row with the most tokens is taken to be among them


@dataclass
class Survey:
    ids: set[str] = field(default_factory=set)
    with_target: int = 0
    pairs: int = 0
    gradable: int = 0  # with a gold or tests, and no target
    conversations: int = 0
    thinking: int = 0
    examples: dict[str, Problem] = field(default_factory=dict)  # two, with different answers
    families: Counter[Family] = field(default_factory=Counter)
    longest_prompts: list[tuple[int, int, Problem]] = field(default_factory=list)  # heaps, by bytes
    longest_answers: list[tuple[int, int, Problem]] = field(default_factory=list)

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
        answer = answer_text(problem)
        if len(self.examples) < 2:
            self.examples.setdefault(answer or problem.id, problem)
        _keep_longest(self.longest_prompts, (prompt_bytes(problem), self.rows, problem))
        _keep_longest(self.longest_answers, (len(answer.encode()), self.rows, problem))


def prompt_bytes(problem: Problem) -> int:
    return len(f"{problem.prompt}{problem.tools}".encode())


def answer_text(problem: Problem) -> str:
    if reply := problem.reply:
        calls = json.dumps([call["function"] for call in reply["tool_calls"]]) if "tool_calls" in reply else ""
        return reply.get("reasoning_content", "") + reply["content"] + calls
    return problem.solution or problem.gold_text


def _keep_longest(heap: list[tuple[int, int, Problem]], entry: tuple[int, int, Problem]) -> None:
    (heapq.heappush if len(heap) < LONGEST_ROWS else heapq.heappushpop)(heap, entry)


def _family(problem: Problem) -> Family:
    if problem.kind in ("math", "code"):
        return "reasoning"
    if problem.grader in ("choice", "labels") and not problem.lettered:
        return "labels"
    return "records" if problem.grader == "json" else "text"
