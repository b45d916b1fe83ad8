"""Puts one set of problems to several models, and scores them side by side."""

from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import cast

from nudgeflow.evaluation.scores import Result, score_models
from nudgeflow.evaluation.slices import assign_slices
from nudgeflow.pipeline.context import Context
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade
from nudgeflow.rewards.earning import earned_grades
from nudgeflow.rewards.graders import PerBatchGrader, Router
from nudgeflow.rewards.metric import Metric
from nudgeflow.sampling import Response
from nudgeflow.stages.answers import Answer, Contestant, answers


def trained_models(context: Context) -> list[Contestant]:
    """The models of SFT and the RL phases among the stage's inputs, in the order that they were trained."""
    return [
        Contestant(name, context.inputs[name].manifest.digest("model"), partial(folder.joinpath, "model"))
        for name in context.stage.inputs
        if name.partition(":")[0] in ("sft", "rl") and (folder := context.trained(name))
    ]


class Contest:
    def __init__(self, context: Context, grader: Router, set_name: str, problems: Sequence[Problem]) -> None:
        self.context, self.grader, self.set_name, self.problems = context, grader, set_name, problems
        self.metric = Metric.of(context.settings.evaluation, context.settings.evaluation_rewards)
        self.outage_notes: list[str] = []
        self._grades: dict[tuple[str, bool], list[Grade]] = {}

    def score(self, models: Sequence[Contestant], incumbent: str) -> dict[str, list[Result]]:
        """Each model's greedy answers. Win rates are against the `incumbent`."""
        said = {
            each.name: [one for [one] in answers(self.context, each, self.set_name, self.problems)] for each in models
        }
        grades = {each.name: self._grade(each, self.problems, said[each.name]) for each in models}
        scored = score_models(self.metric, self.problems, grades, incumbent)
        if left_out := sum("own_score" in row for row in scored[incumbent]):
            cause = next(grade.detail for given in grades.values() for grade in given if grade.is_outage)
            self.outage_notes.append(
                f"{left_out} problems of {self.set_name} are left out for all models, as the grader was away or too "
                f"slow on every try ({cause}). To grade them again, delete the folder of {self.context.stage.name}."
            )
        slices = assign_slices(self.problems, self.context.settings.evaluation.slice_by)
        return {
            name: [
                cast(Result, {**row, "slices": slices[row["id"]], **answer})
                for row, answer in zip(rows, said[name], strict=True)
            ]
            for name, rows in scored.items()
        }

    def score_samples(self, model: Contestant, incumbent: Sequence[Result]) -> Iterator[tuple[list[float], float]]:
        """For each problem, the scores of its sampled answers and the share of them that was cut."""
        groups = answers(self.context, model, self.set_name, self.problems, sampled=True)
        rows = [row for row, group in enumerate(groups) for _ in group]
        problems = [self.problems[row] for row in rows]
        grades = self._grade(model, problems, [answer for group in groups for answer in group], sampled=True)
        rewards = {model.name: [grade.reward for grade in grades]}
        scores = iter(self.metric.scores(problems, rewards, [incumbent[row]["reward"] for row in rows])[model.name])
        for group in groups:
            known = [score for _ in group if (score := next(scores)) is not None]
            yield known, fmean(answer["truncated"] for answer in group)

    def _grade(
        self, model: Contestant, problems: Sequence[Problem], given: Sequence[Answer], sampled: bool = False
    ) -> list[Grade]:
        """The same weights under two names get the same grades, even from a judge that varies."""
        if (key := (model.digest, sampled)) not in self._grades:
            grader = PerBatchGrader(self.grader, f"answers of {model.name} on {self.set_name}")
            responses = [Response(**answer) for answer in given]
            self._grades[key] = earned_grades(grader, problems, responses, self.metric.truncated)
        return self._grades[key]
