"""Puts one set of problems to several models, and scores them side by side."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any, cast

from nudgeflow.evaluation.examiner import Contestant, Examiner
from nudgeflow.evaluation.scores import Result, score_models
from nudgeflow.evaluation.sets import distinct_problems
from nudgeflow.evaluation.slices import assign_slices
from nudgeflow.explore.episode import Episode, Group
from nudgeflow.models.frame import film
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade
from nudgeflow.rewards.earning import settle
from nudgeflow.rewards.graders import PerBatchGrader
from nudgeflow.sampling import Response
from nudgeflow.system.errors import FatalError


class Contest:
    """The scores of any number of models on one set, and the `notes` that a reader of them should see."""

    def __init__(self, examiner: Examiner, set_name: str, rows: Sequence[Problem]) -> None:
        self.examiner, self.set_name, self.metric = examiner, set_name, examiner.metric
        self.settings = examiner.settings.evaluation
        self.problems, self.notes = distinct_problems(rows, set_name, self.settings.cap(set_name))
        self._episodes: dict[tuple[str, bool], list[Group]] = {}

    def answer(self, model: Contestant, sampled: bool = False) -> None:
        """Ahead of scoring. Taking a model through all its sets before the next lets its engine stay loaded."""
        for each in {False, sampled}:
            self._run(model, each)

    def score(self, models: Sequence[Contestant], incumbent: str) -> dict[str, list[Result]]:
        """Each model's greedy answers. Win rates are against the `incumbent`."""
        episodes = {each.name: [greedy for [greedy] in self._run(each)] for each in models}
        grades = {name: [cast(Grade, each.grade) for each in own] for name, own in episodes.items()}
        scored = score_models(self.metric, self.problems, grades, incumbent)
        if left_out := sum("own_score" in row for row in scored[incumbent]):
            cause = next(grade.detail for given in grades.values() for grade in given if grade.is_outage)
            self.notes.append(
                f"{left_out} problems of {self.set_name} are left out for all models, as the grader was away or too "
                f"slow on every try ({cause}). To grade them again, delete the folder of the stage that scored them."
            )
        slices = assign_slices(self.problems, self.settings.slice_by)
        return {
            name: [
                cast(Result, {**row, "slices": slices[row["id"]], **_shown(episode)})
                for row, episode in zip(rows, episodes[name], strict=True)
            ]
            for name, rows in scored.items()
        }

    def score_constant(self, response: str) -> list[Result]:
        """What one and the same response earns on each problem. Nothing where only a win over a rival counts."""
        problems = [each for each in self.problems if each.gold_text and not self.metric.counts_wins(each)]
        if len(problems) < len(self.problems):
            return []
        grader = PerBatchGrader(self.examiner.grader, f"copies of the commonest answer on {self.set_name}")
        try:
            grades = map(settle, grader.grade(problems, [response] * len(problems)))
        except FatalError:  # the grader cannot read it, so it would earn nothing
            return []
        rows = zip(problems, grades, strict=True)
        return [cast(Result, {"id": row.id, "score": self.metric.score(grade.reward)}) for row, grade in rows]

    def score_samples(self, model: Contestant, incumbent: Sequence[Result]) -> Iterator[tuple[list[float], float]]:
        """For each problem, the scores of its sampled answers and the share of them that was cut."""
        groups = self._run(model, sampled=True)
        episodes = [episode for group in groups for episode in group]
        rewards = {model.name: [each.earned for each in episodes]}
        to_beat = [result["reward"] for result, group in zip(incumbent, groups, strict=True) for _ in group]
        scores = iter(self.metric.scores([each.problem for each in episodes], rewards, to_beat)[model.name])
        for group in groups:
            known = [score for _ in group if (score := next(scores)) is not None]
            yield known, fmean(not episode.turns[-1].finished for episode in group)

    def _run(self, model: Contestant, sampled: bool = False) -> list[Group]:
        """The same weights under two names get the same grades, even from a judge that varies."""
        if (key := (model.digest, sampled)) not in self._episodes:
            self._episodes[key] = self.examiner.run(model, self.set_name, self.problems, sampled)
        return self._episodes[key]


def _shown(episode: Episode) -> dict[str, Any]:
    """The last response. After several turns, its text and its length are those of the whole episode."""
    last = episode.turns[-1]
    shown = asdict(cast(Response, last.response))
    if last.history or last.feedback:
        shown |= {"text": episode.transcript, "tokens": episode.length, "turns": len(episode.turns)}
    elif math.isfinite(logprob := sum(last.logprobs)):
        shown |= {"confidence": round(math.exp(logprob), 4)}
    frames = [*(turn.frame for turn in episode.turns), last.last_seen and last.last_seen.frame]
    if frames[0]:
        shown |= {"film": film([frame.pixels for frame in frames if frame]), "instruction": frames[0].instruction}
    return shown
