"""What changes when one dataset is swapped for another."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from nudgeflow.data.identity import gold_key
from nudgeflow.data.profile import Profile, label_drift
from nudgeflow.problem import Problem

EXAMPLES = 3
MOVED_LABELS = 10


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
