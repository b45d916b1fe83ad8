"""From graded answers to a score for each problem, and from those to a model's figures."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NotRequired, TypedDict

from nudgeflow.evaluation.intervals import bootstrap_interval, paired_difference, pass_at_k, wilson_interval
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade


class Result(TypedDict):
    """One model on one problem. A score of None means that the grader failed, and the problem is left out."""

    id: str
    score: float | None
    verdict: str
    reward: float | None
    text: str
    tokens: int
    truncated: bool
    slices: dict[str, str]  # the problem's value in each column that results are broken down by
    sample_scores: NotRequired[list[float]]
    samples_truncated: NotRequired[float]  # the share of the sampled answers that was cut


def results_file(folder: Path, set_name: str, model: str) -> Path:
    return folder / "results" / set_name / f"{model.replace(':', '-')}.jsonl"


def score(problem: Problem, grade: Grade, incumbent: Grade) -> float | None:
    """1 for a correct answer. In dialogue, 1 for a higher reward than the incumbent's and 0.5 for a tie."""
    if grade.reward is None:
        return None
    if problem.kind != "dialogue":
        return float(grade.verdict == "correct")
    if incumbent.reward is None:
        return None
    return 0.5 if grade.reward == incumbent.reward else float(grade.reward > incumbent.reward)


def metric_name(problems: Sequence[Problem]) -> str:
    dialogue = {problem.kind == "dialogue" for problem in problems}
    return "score" if len(dialogue) > 1 else "win rate" if True in dialogue else "accuracy"


def scores_by_id(results: Sequence[Result]) -> dict[str, float]:
    return {result["id"]: result["score"] for result in results if result["score"] is not None}


def compare_models(results: Mapping[str, Sequence[Result]]) -> dict[str, Any]:
    """Each model's figures on the same problems, and what the final model gains over its rivals."""
    final = scores_by_id(results["final"])
    rivals = [name for name in ("base", "sft", "champion") if name in results]
    return {
        "models": {name: summarise(rows) for name, rows in results.items()},
        "final_minus": {name: paired_difference(final, scores_by_id(results[name])) for name in rivals},
    }


def summarise(results: Sequence[Result]) -> dict[str, Any]:
    scores = list(scores_by_id(results).values())
    cut_samples = [result["samples_truncated"] for result in results if "samples_truncated" in result]
    return {
        "score": fmean(scores) if scores else None,
        "interval": wilson_interval(fmean(scores), len(scores)) if scores else None,
        "problems": len(scores),
        "left_out": len(results) - len(scores),
        "mean_tokens": fmean(result["tokens"] for result in results),
        "truncated": fmean(result["truncated"] for result in results),
        "sampled": _summarise_samples([result.get("sample_scores", []) for result in results]),
        "sampled_truncated": fmean(cut_samples) if cut_samples else None,
    }


def _summarise_samples(problems: list[list[float]]) -> dict[str, Any]:
    """Avg@k, and pass@k at each power of two up to k. A problem counts where enough of its samples were graded."""
    most = max(map(len, problems))
    if not most:
        return {}
    values = {f"avg@{most}": [fmean(samples) for samples in problems if samples]}
    for k in sorted({most, *(2**power for power in range(1, most.bit_length()))}):
        values[f"pass@{k}"] = [pass_at_k(len(each), each.count(1.0), k) for each in problems if len(each) >= k]
    return {
        name: {"score": fmean(each), "interval": bootstrap_interval(each, limits=(0, 1))}
        for name, each in values.items()
    }
