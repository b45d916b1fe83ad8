"""Scores answers that were given elsewhere beside those of saved models, on the same rows and by the same graders."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, cast

from nudgeflow.evaluation.breakdown import assign_slices
from nudgeflow.evaluation.evaluator import SavedModel, SetScoring
from nudgeflow.evaluation.scores import Result, score_models
from nudgeflow.models.loading import load_tokenizer
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade, GradeVerdict, forfeit, settle
from nudgeflow.rewards.matching import after_thinking


class Answer(NamedTuple):
    text: str
    truncated: bool = False
    withheld: str = ""  # why there is no text. It then counts as wrong
    tokens: int = 0  # that were charged for, if that is known

    @property
    def unfinished_thinking(self) -> bool:
        return bool(self.text.strip()) and not after_thinking(self.text)


class Answerer(Protocol):
    def answer(self, set_name: str, problems: Sequence[Problem], notes: list[str]) -> list[Answer]:
        """One for each problem, or an error. It adds to `notes` what a reader of the scores should know."""
        ...


def score_beside(
    scoring: SetScoring, models: Sequence[SavedModel], answers: Mapping[str, Sequence[Answer]], first: str
) -> dict[str, list[Result]]:
    """As `SetScoring.score`. Win rates are against `first`, which may be of either kind."""
    if not answers:
        return scoring.score(models, first)
    shown = scoring.score(models, models[0].name) if models else {}
    grades = {name: list(map(_grade_of, results)) for name, results in shown.items()}
    for name, own in answers.items():
        grades[name], shown[name] = _grade(scoring, name, own), _shown(scoring, own)
    return {
        name: [cast(Result, {**result, **row}) for result, row in zip(shown[name], rows, strict=True)]
        for name, rows in score_models(scoring.metric, scoring.problems, grades, first).items()
    }


def _grade_of(result: Result) -> Grade:
    verdict, reward = cast(GradeVerdict, result["verdict"]), result["reward"]
    return Grade(verdict, reward, result.get("detail", ""), excused=reward is None)


def _grade(scoring: SetScoring, name: str, answers: Sequence[Answer]) -> list[Grade]:
    lost = [
        Grade.of("wrong", each.withheld) if each.withheld else forfeit(each, scoring.metric.truncated)
        for each in answers
    ]
    rows = [row for row, grade in enumerate(lost) if grade is None]
    problems, texts = [scoring.problems[row] for row in rows], [answers[row].text for row in rows]
    graded = iter(scoring.evaluator.grader.grade(problems, texts, f"answers of {name} on {scoring.set_name}"))
    grades = [grade or settle(next(graded)) for grade in lost]
    if withheld := [each.withheld for each in answers if each.withheld]:
        scoring.notes.append(
            f"{name} gave no answer to {len(withheld)} problems of {scoring.set_name}, which count as 0: {withheld[0]}"
        )
    if outages := sum(grade.is_outage for grade in grades):
        scoring.notes.append(
            f"{outages} problems of {scoring.set_name} are left out for all models, as the grader was away for {name}."
        )
    return grades


def _shown(scoring: SetScoring, answers: Sequence[Answer]) -> list[Result]:
    """Lengths are in the base model's tokens, so that they compare with those of the trained models."""
    tokenizer = load_tokenizer(scoring.evaluator.settings.model)
    slices = assign_slices(scoring.problems, scoring.settings.slice_by)
    lengths = [len(tokenizer.encode(each.text, add_special_tokens=False, verbose=False)) for each in answers]
    return [
        cast(Result, {"text": each.text, "tokens": tokens, "truncated": each.truncated, "slices": slices[problem.id]})
        for problem, each, tokens in zip(scoring.problems, answers, lengths, strict=True)
    ]
