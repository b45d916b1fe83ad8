"""MInTRL's rollouts: the policy writes a chunk; a judge keeps it, or cuts at the first bad step and corrects it."""

import itertools
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nudgeflow.config.parts import InterventionExplore
from nudgeflow.config.training import Phase
from nudgeflow.explore.judges import Case, Judge, Verdict
from nudgeflow.explore.metrics import rescue_metrics
from nudgeflow.explore.plain import Explorer
from nudgeflow.explore.rollout import Group, Rollout, Source
from nudgeflow.explore.steps import step_ends
from nudgeflow.models.chat import Chat
from nudgeflow.problem import Problem
from nudgeflow.sampling.base import Engine
from nudgeflow.system.errors import InputError

ACCEPTED_PREFIXES = "accepted_prefixes.json"


@dataclass
class Supervision:
    rollout: Rollout
    reviews_left: int
    settled: int = 0  # the tokens that were accepted, or written by the judge


class InterventionExplorer(Explorer):
    def __init__(self, phase: Phase, engine: Engine, chat: Chat, settings: InterventionExplore, judge: Judge) -> None:
        super().__init__(phase, engine, chat)
        self.settings, self.judge = settings, judge
        self.state = {"review_rate": 1.0, "accepted": {}}
        self.counts: Counter[str] = Counter()

    def roll_out(self, problems: Sequence[Problem], step: int, rng: np.random.Generator) -> list[Group]:
        groups = self.new_groups(problems, step, self.settings.mixed_count(self.phase.group_size))
        rollouts = [rollout for group in groups for rollout in group]
        watched = [
            Supervision(rollout, self.settings.reviews)
            for rollout in rollouts
            if rollout.assisted and rng.random() < self.state["review_rate"]
        ]
        while watched := [each for each in watched if each.reviews_left and each.rollout.room]:
            self.sample(rollouts, rng, self.settings.chunk_tokens)  # the controls ride along in the same batch
            self._review(watched)
        self.sample(rollouts, rng)
        return groups

    def observe(self, groups: Sequence[Group], step: int, rng: np.random.Generator) -> dict[str, float]:
        sources = Counter(source for group in groups for rollout in group for source in rollout.sources)
        share = sources[Source.CORRECTOR] / sources.total()
        counts, self.counts = self.counts, Counter()
        metrics = {name: float(counts[name]) for name in ("reviews", "interventions", "unparsable_verdicts")}
        metrics |= rescue_metrics(groups) | {"intervention_share": share, "review_rate": self.state["review_rate"]}
        low, high = self.settings.share_band
        if self.settings.control_share and not low <= share <= high:
            # The share is about proportional to the rate. The root damps the noise of one batch.
            change = np.clip(((low + high) / 2 / max(share, 1e-9)) ** 0.5, 0.5, 1.5)
            self.state["review_rate"] = float(np.clip(self.state["review_rate"] * change, 0.01, 1))
        return metrics

    def hand_over(self, output: Path) -> None:
        (output / ACCEPTED_PREFIXES).write_text(json.dumps(self.state["accepted"], sort_keys=True))

    def _review(self, watched: list[Supervision]) -> None:
        due = [(each, *found) for each in watched if (found := self._case(each))]
        distinct = {case.key: case for _, case, _ in due}  # the rollouts of a group often agree
        answers = self.judge.review(list(distinct.values())) if distinct else []
        if (usable := sum(isinstance(answer, Verdict) for answer in answers)) != len(distinct):
            raise InputError(f"The judge gave {usable} Verdicts for {len(distinct)} cases. Return one for each.")
        verdicts = dict(zip(distinct, answers, strict=True))
        for each, case, bounds in due:
            self._apply(each, case, bounds, verdicts[case.key])

    def _case(self, each: Supervision) -> tuple[Case, list[int]] | None:
        """What to review, with the token index of each step's start and end; None if no new step is whole yet."""
        rollout = each.rollout
        ends = step_ends(rollout.tokens, self.chat, self.settings.step, complete=not rollout.room)
        bounds = sorted({0, each.settled, *ends})
        if bounds[-1] == each.settled:
            return None
        steps = tuple(self.chat.text(rollout.tokens[start:end]) for start, end in itertools.pairwise(bounds))
        return Case(rollout.problem, steps, bounds.index(each.settled), complete=not rollout.room), bounds

    def _apply(self, each: Supervision, case: Case, bounds: list[int], verdict: Verdict) -> None:
        rollout = each.rollout
        each.reviews_left -= 1
        self.counts["reviews"] += 1
        if verdict.bad_step is None or not case.first_new <= verdict.bad_step < len(case.steps):
            self.counts["unparsable_verdicts"] += not verdict.parsed or verdict.bad_step is not None
            each.settled = bounds[-1]
            return
        self.counts["interventions"] += 1
        rollout.cut(bounds[verdict.bad_step])
        if rollout.tokens:
            self.state["accepted"][rollout.problem.id] = list(rollout.tokens)
        correction = self.chat.continuation(verdict.correction)
        rollout.insert(correction[: self.settings.correction_tokens], Source.CORRECTOR)
        # A line that the policy has to finish is reviewed whole, so that no later cut falls in its middle.
        whole = verdict.correction.endswith("\n") and len(correction) <= self.settings.correction_tokens
        each.settled = len(rollout.tokens) if whole else bounds[verdict.bad_step]
