"""From graded answers to each model's figures, and the choice on validation of the stage that is exported."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NotRequired, TypedDict

from nudgeflow.errors import InputError
from nudgeflow.evaluation.calibration import calibration_error
from nudgeflow.evaluation.intervals import (
    bootstrap_interval,
    format_difference,
    paired_difference,
    pass_at_k,
    wilson_interval,
)
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import ROUNDING, Grade
from nudgeflow.rewards.metric import Metric, best_of, same_rows
from nudgeflow.system.files import read_json_lines


class Result(TypedDict):
    """One model on one problem. A score of None means that the problem is left out, for all models."""

    id: str
    score: float | None
    verdict: str
    reward: float | None
    text: str
    tokens: int
    truncated: bool
    unfinished_thinking: NotRequired[bool]
    confidence: NotRequired[float]  # of an answer of one turn: its probability, which a classifier has calibrated
    abstained: NotRequired[bool]  # only a classifier's answers have this. The score is the label's either way
    reference_logprob: NotRequired[float]  # on free text, for the models that the gate compares
    detail: NotRequired[str]  # what the grader said
    label: NotRequired[str]  # the one of the problem's choices that the answer gave
    parts: NotRequired[dict[str, float]]  # the grader's named scores: of fields, or of the graders in a list
    turns: NotRequired[int]  # where there were several; `text` is then the transcript
    film: NotRequired[str]  # of the first few episodes of an action policy: an animated PNG in base64
    instruction: NotRequired[str]  # of those
    own_score: NotRequired[float | None]  # only where an outage left the problem out; None if it hit this answer
    slices: dict[str, str]  # the problem's value in each column that results are broken down by
    sample_scores: NotRequired[list[float]]
    samples_truncated: NotRequired[float]  # the share of the sampled answers that was cut


def results_file(folder: Path, set_name: str, model: str) -> Path:
    return folder / "results" / set_name / f"{model.replace(':', '-')}.jsonl"


def read_results(folder: Path) -> dict[str, dict[str, list[Result]]]:
    """By set, then by model."""
    sets = sorted((folder / "results").iterdir())
    return {each.name: {file.stem: read_json_lines(file) for file in sorted(each.glob("*.jsonl"))} for each in sets}


def score_models(
    metric: Metric, problems: Sequence[Problem], grades: Mapping[str, Sequence[Grade]], incumbent: str
) -> dict[str, list[dict[str, Any]]]:
    """The part of each `Result` that follows from the earned grades. All models are scored on the same problems."""
    rewards = {model: [grade.reward for grade in given] for model, given in grades.items()}
    own = metric.scores(problems, rewards, rewards[incumbent])
    shared = same_rows(own)
    outages = {row for given in grades.values() for row, grade in enumerate(given) if grade.is_outage}
    return {
        model: [
            {"id": problem.id, "score": shared[model][row], "verdict": grade.verdict, "reward": grade.reward}
            | {"detail": grade.detail}
            | ({"label": grade.label} if grade.label is not None else {})
            | ({"parts": dict(grade.parts)} if grade.parts else {})
            | ({"own_score": own[model][row]} if row in outages else {})
            for row, (problem, grade) in enumerate(zip(problems, given, strict=True))
        ]
        for model, given in grades.items()
    }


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


def final_scores(summary: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    """The new model's main figures on each set, from the result of `evaluate`."""
    finals = {name: scored["models"]["final"] for name, scored in summary.items()}
    return {
        name: {figure: final[figure] for figure in ("score", "mean_reward", "problems") if final[figure] is not None}
        for name, final in finals.items()
    }


def summarise(results: Sequence[Result]) -> dict[str, Any]:
    scores = list(scores_by_id(results).values())
    rewards = [reward for each in results if each["score"] is not None and (reward := each.get("reward")) is not None]
    cut_samples = [result["samples_truncated"] for result in results if "samples_truncated" in result]
    return {
        "score": fmean(scores) if scores else None,
        "interval": wilson_interval(fmean(scores), len(scores)) if scores else None,
        "mean_reward": fmean(rewards) if rewards else None,
        "problems": len(scores),
        "left_out": len(results) - len(scores),
        "grader_failures": sum(_grader_failed(result) for result in results),
        "mean_tokens": fmean(result["tokens"] for result in results),
        "truncated": fmean(result["truncated"] for result in results),
        "unfinished_thinking": fmean(result.get("unfinished_thinking", False) for result in results),
        "sampled": _summarise_samples([result.get("sample_scores", []) for result in results]),
        "sampled_truncated": fmean(cut_samples) if cut_samples else None,
        **_summarise_confidence(results),
    }


def confidences_and_scores(results: Sequence[Result]) -> tuple[list[float], list[float]]:
    """Of the scored answers that a classifier gave."""
    pairs = [
        (each["confidence"], score) for each in results if "abstained" in each and (score := each["score"]) is not None
    ]
    return [confidence for confidence, _ in pairs], [score for _, score in pairs]


def _summarise_confidence(results: Sequence[Result]) -> dict[str, Any]:
    confidences, scores = confidences_and_scores(results)
    if not scores:
        return {}
    answered = list(scores_by_id([result for result in results if not result.get("abstained")]).values())
    return {
        "calibration_error": calibration_error(confidences, scores),
        "coverage": len(answered) / len(scores_by_id(results)),
        "answered_score": fmean(answered) if answered else None,
    }


def _grader_failed(result: Result) -> bool:
    """Whether the answer counts as 0 because the grader raised an error or gave no reward."""
    return result.get("verdict") in ("error", "unusable") and result["score"] is not None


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


def choose_stage(results: Mapping[str, Sequence[Result]]) -> dict[str, Any]:
    """`results` are in the order of training. `rl_added` is the best phase's gain over SFT."""
    scores = {stage: scores_by_id(rows) for stage, rows in results.items()}
    if not all(scores.values()):
        raise InputError(
            "No problem of validation could be graded, so no stage can be chosen. "
            "Raise data.validation_share, check the problems with `nudgeflow grade`, or set export.ship to last."
        )
    values = {stage: list(by_id.values()) for stage, by_id in scores.items()}
    choice: dict[str, Any] = {"shipped": best_of(values), "validation": {s: fmean(v) for s, v in values.items()}}
    if "sft" in scores:
        phase = best_of({stage: each for stage, each in values.items() if stage != "sft"})
        choice["rl_added"] = {"phase": phase, **paired_difference(scores[phase], scores["sft"])}
        if choice["rl_added"]["delta"] <= ROUNDING:  # on a tie, RL has only had the chance to do harm unseen
            choice["shipped"] = "sft"
    return choice


def describe_choice(choice: Mapping[str, Any]) -> str:
    shipped = f"The weights of {choice['shipped']} are shipped, as no other stage scored higher on validation."
    if (added := choice.get("rl_added")) is None:
        return shipped
    evidence = (
        f"its best phase, {added['phase']}, scores {format_difference(added)} points against SFT "
        f"on those {added['problems']} problems"
    )
    if added["delta"] <= ROUNDING:
        return f"{shipped} RL added nothing: {evidence}."
    return f"{shipped} RL is ahead{'' if added['interval'][0] > 0 else ', perhaps by chance'}: {evidence}."
