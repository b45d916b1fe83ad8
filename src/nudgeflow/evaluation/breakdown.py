"""Where a model is right and wrong: by class, by confusion between classes, and by field."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from nudgeflow.evaluation.scores import Result
from nudgeflow.problem import Problem
from nudgeflow.rewards.labels import label_key

MOST_CONFUSIONS = 10

Answered = Sequence[tuple[Problem, Result]]


def break_down(problems: Mapping[str, Problem], results: Sequence[Result]) -> dict[str, Any]:
    """`problems` are by id. Gives `classes`, `macro_f1`, `confusions` and `parts`, as far as the task has them."""
    answered = [(problems[result["id"]], result) for result in results if result["score"] is not None]
    parts = _parts(answered)
    return _classes(answered) | ({"parts": parts} if parts else {})


def _classes(answered: Answered) -> dict[str, Any]:
    if not any("label" in result for _, result in answered):
        return {}
    pairs = Counter(_gold_and_given(answered))
    golds, given = Counter[str](), Counter[str | None]()
    for (gold, label), count in pairs.items():
        golds[gold] += count
        given[label] += count
    classes = {
        name: {
            "precision": pairs[name, name] / given[name] if given[name] else 0.0,
            "recall": pairs[name, name] / golds[name] if golds[name] else 0.0,
            "f1": 2 * pairs[name, name] / (golds[name] + given[name]),
            "problems": golds[name],
        }
        for name in sorted({*golds, *filter(None, given)})
    }
    confusions = [
        {"gold": gold, "given": label, "count": count} for (gold, label), count in pairs.most_common() if gold != label
    ]
    if not classes:
        return {}
    macro_f1 = fmean(each["f1"] for each in classes.values())
    return {"classes": classes, "macro_f1": macro_f1, "confusions": confusions[:MOST_CONFUSIONS]}


def _gold_and_given(answered: Answered) -> Iterator[tuple[str, str | None]]:
    """A class has one spelling throughout. None stands for an answer that names no class."""
    spellings: dict[str, str] = {}

    def spelled(label: str) -> str:
        return spellings.setdefault(label_key(label), label)

    for problem, result in answered:
        if not problem.lettered and problem.gold_text:  # option B of one question is not that of another
            yield spelled(problem.gold_text), spelled(result["label"]) if "label" in result else None


def _parts(answered: Answered) -> dict[str, dict[str, float]]:
    """An answer that its grader never saw, as when truncated, scores 0 on the parts that it would have had."""
    graded = [result["parts"] for _, result in answered if "parts" in result]
    scores: dict[str, list[float]] = {name: [] for parts in graded for name in parts}
    in_all = [name for name in scores if all(name in parts for parts in graded)]
    for problem, result in answered:
        fields = gold if isinstance(gold := problem.gold_value, dict) else {}
        missed = [name for name in scores if name in in_all or name in fields or name.partition("/")[2] in fields]
        for name, score in result.get("parts", dict.fromkeys(missed, 0.0)).items():
            scores[name].append(score)
    return {name: {"score": fmean(each), "problems": len(each)} for name, each in sorted(scores.items())}
