"""A few figures that describe a dataset, and what changes when one dataset is swapped for another."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from nudgeflow.data.identity import gold_key, plain_number
from nudgeflow.problem import Problem

QUANTILES = (0.1, 0.5, 0.9)
TRAITS = ("is_math", "is_code", "is_dialogue", "has_solution", "has_numeric_answer")

EXAMPLES = 3
MOVED_LABELS = 10


class Profile:
    def __init__(self) -> None:
        self.lengths: list[int] = []  # of the prompts, in characters
        self.traits: list[tuple[bool, ...]] = []
        self.labels = Counter[str]()

    def add(self, problem: Problem) -> None:
        answer = problem.gold_text
        numeric = answer.isdigit() or plain_number(answer) is not None
        kind = problem.kind
        self.lengths.append(len(problem.text))
        self.traits.append((kind == "math", kind == "code", kind == "dialogue", problem.has_target, numeric))
        if problem.choices and answer:
            self.labels[answer] += 1

    def summary(self) -> dict[str, Any]:
        rows, lengths, counts = len(self.lengths), sorted(self.lengths) or [0], Counter(self.traits)
        return {
            "rows": rows,
            "prompt_length": [lengths[round(quantile * (len(lengths) - 1))] for quantile in QUANTILES],
            "shares": {
                trait: sum(count for traits, count in counts.items() if traits[index]) / max(rows, 1)
                for index, trait in enumerate(TRAITS)
            },
            **({"labels": dict(sorted(self.labels.items()))} if self.labels else {}),
        }


def label_drift(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[tuple[str, float, float]]:
    """Each label with its share in two summaries, the largest move first. Empty unless both have labels."""
    before, after = old.get("labels"), new.get("labels")
    if not before or not after:
        return []
    rows_before, rows_after = sum(before.values()), sum(after.values())
    shares = [(name, before.get(name, 0) / rows_before, after.get(name, 0) / rows_after) for name in before | after]
    return sorted(shares, key=lambda each: (-abs(each[2] - each[1]), each[0]))


class _Digest(NamedTuple):
    prompt: str  # its start
    answer: str | None
    gold: int
    solutions: int


def diff(old: Iterable[Problem], new: Iterable[Problem]) -> dict[str, Any]:
    """Counts and examples of the prompts added, removed and changed, and both profiles. Row order is ignored."""
    (before, old_profile), (after, new_profile) = _by_prompt(old), _by_prompt(new)
    shared = [key for key in after if key in before]
    changes: dict[str, list[dict[str, Any]]] = {
        "added": [{"prompt": after[key].prompt} for key in after if key not in before],
        "removed": [{"prompt": before[key].prompt} for key in before if key not in after],
        "gold_changed": [
            {"prompt": after[key].prompt, "old": before[key].answer, "new": after[key].answer}
            for key in shared
            if before[key].gold != after[key].gold
        ],
        "solution_changed": [
            {"prompt": after[key].prompt}
            for key in shared
            if before[key].gold == after[key].gold and before[key].solutions != after[key].solutions
        ],
    }
    return {change: len(rows) for change, rows in changes.items()} | {
        "unchanged": len(shared) - len(changes["gold_changed"]) - len(changes["solution_changed"]),
        "examples": {change: rows[:EXAMPLES] for change, rows in changes.items()},
        "old": old_profile.summary(),
        "new": new_profile.summary(),
    }


def describe(changes: dict[str, Any]) -> str:
    lines = [f"{'unchanged':20}{changes['unchanged']:,}"]
    for change, examples in changes["examples"].items():
        lines.append(f"{change.replace('_', ' '):20}{changes[change]:,}")
        for example in examples:
            answers = f" ({example['old']} -> {example['new']})" if example.get("old") else ""
            lines.append(f"    {example['prompt']!r}{answers}")
    old, new = changes["old"], changes["new"]
    lines += ["", f"{'rows':20}{old['rows']:,} -> {new['rows']:,}"]
    lines.append(f"{'median prompt':20}{old['prompt_length'][1]:,} -> {new['prompt_length'][1]:,} characters")
    for trait, share in old["shares"].items():
        if share or new["shares"][trait]:
            lines.append(f"{trait.replace('_', ' '):20}{share:.0%} -> {new['shares'][trait]:.0%}")
    moved = [each for each in label_drift(old, new) if each[1] != each[2]][:MOVED_LABELS]
    lines += [f"{'label':20}{name!r}: {before:.1%} -> {after:.1%}" for name, before, after in moved]
    return "\n".join(lines)


def _by_prompt(problems: Iterable[Problem]) -> tuple[dict[str, _Digest], Profile]:
    digests: dict[str, _Digest] = {}
    profile = Profile()
    for problem in problems:
        profile.add(problem)
        gold = hash((gold_key(problem.gold_text), json.dumps(problem.tests, sort_keys=True)))
        solutions = hash((problem.solution, problem.rejected, repr(problem.reply)))
        if problem.id in digests:  # several preference pairs, in any order
            solutions ^= digests[problem.id].solutions
        digests[problem.id] = _Digest(" ".join(problem.text[:100].split()), problem.gold_text or None, gold, solutions)
    return digests, profile
