"""Learns from logged answers: one for each request, written by an earlier model, and rated or corrected by a person."""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from nudgeflow.algorithms.ratings import LeftOutError, Rated, RatedSamples
from nudgeflow.config.feedback import FeedbackSettings
from nudgeflow.config.forms import Form
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.models.sample import Sample
from nudgeflow.models.scorer import Scorer
from nudgeflow.models.world import World
from nudgeflow.objectives import LossInputs, LossOutput, Totals
from nudgeflow.objectives.losses import LossFunction
from nudgeflow.objectives.ratings import kto_loss, liked_loss, thumb_loss
from nudgeflow.problem import Problem
from nudgeflow.training.checkpoints import run_identity
from nudgeflow.training.job import FROM_BASE, Job, Metrics, PhaseInputs
from nudgeflow.training.learner import Learner, Term
from nudgeflow.training.loop import run_loop
from nudgeflow.training.objective import as_grid
from nudgeflow.training.policy import Policy


@dataclass(frozen=True)
class Lessons:
    new: Sequence[Rated]
    old: Sequence[Rated] = ()  # earlier ratings and labelled rows, of which some are mixed in
    form: Form | None = None  # what served answers are held to
    max_prompt_tokens: int = 1024
    max_new_tokens: int = 256  # a longer answer or correction is learnt up to here


def train_feedback(
    job: Job, settings: FeedbackSettings, lessons: Lessons, inputs: PhaseInputs = FROM_BASE
) -> dict[str, Any]:
    """Returns its counts, and under `left_out` the reason for each unusable id. With no other it writes no model."""
    return FeedbackTrainer(job, settings, lessons, inputs).train()


class FeedbackTrainer:
    """Takes the steps: rated answers → samples within the form → update."""

    def __init__(self, job: Job, settings: FeedbackSettings, lessons: Lessons, inputs: PhaseInputs) -> None:
        hardware = pick_hardware(job.compute)
        self.job, self.settings, self.lessons, self.inputs = job, settings, lessons, inputs
        self.policy = policy = Policy(job.model_of(inputs.start), job, hardware, World.join(hardware.device))
        limits = lessons.max_prompt_tokens, lessons.max_new_tokens
        self.samples = RatedSamples(policy.chat, policy.network.config.vocab_size, lessons.form, *limits)
        self.left_out: dict[str, str] = {}
        self.rows = self._draw()
        steps = math.ceil(len(self.rows) / settings.batch_size)
        self.learner = Learner(policy, settings.optimiser(steps), job.compute, steps)
        self.reference = Scorer.frozen(policy.start, hardware, policy.world) if settings.loss == "kto" else None

    def train(self) -> dict[str, Any]:
        told: dict[str, Any] = {"left_out": self.left_out}
        if not self.rows:
            return told | {"skipped": True}
        rows = [Problem("", "", answer=[each.tokens, each.trained[0], rated.score]) for rated, each in self.rows]
        identity = run_identity(self.job, self.settings, rows, self.inputs)
        return run_loop(self.job, self, self.learner.steps, identity) | told

    def step(self, step: int) -> Metrics:
        size = self.settings.batch_size
        rows = self.rows[step * size : (step + 1) * size]
        samples = [self.samples.held(*row) for row in rows]
        if self.reference and (logprobs := self.learner.logprobs(self.reference, samples, 1.0)):
            samples = [replace(each, old_T=old_T) for each, old_T in zip(samples, logprobs, strict=True)]
        totals = Totals(len(samples), sum(map(len, samples)), self.lessons.max_new_tokens)
        loss = partial(self._loss, self.rating_loss([rated for rated, _ in rows]), totals)
        metrics = self.learner.update([Term(self.learner.scatter(samples), loss)], step)
        return metrics | {"tokens": sum(len(each.tokens) for each in samples), "rows": len(rows), "updates": 1}

    def rating_loss(self, rows: Sequence[Rated]) -> LossFunction:
        """For those of a step's rows that have only a score."""
        if self.reference is None:
            return thumb_loss if self.settings.loss == "likelihood" else liked_loss
        others = self.samples.mismatched([row for row in rows if not row.correction])
        ours, theirs = (self.learner.logprobs(model, others, 1.0) for model in (self.policy, self.reference))
        moved = sum(float((one - other).sum()) for one, other in zip(ours, theirs, strict=True)) / max(len(ours), 1)
        return partial(kto_loss, beta=self.settings.kto_beta, divergence=self.policy.world.from_main(max(moved, 0)))

    def tensors(self) -> dict[str, Tensor]:
        return self.learner.tensors()

    def state(self) -> dict[str, dict[str, Any]]:
        return {}

    def _loss(self, rating_loss: LossFunction, totals: Totals, samples: list[Sample]) -> LossOutput:
        """Corrections are imitated, whatever the loss of the ratings."""
        logprobs_S = self.policy(samples, 1.0).logprobs_S
        lengths_B = torch.tensor(list(map(len, samples)), device=logprobs_S.device)
        mask_BT = torch.arange(int(lengths_B.max()), device=logprobs_S.device) < lengths_B[:, None]
        old_S = torch.cat([each.old_T for each in samples if each.old_T is not None] or [logprobs_S.detach()])
        scores_S = torch.cat([each.advantages_T for each in samples])
        corrected_B = torch.tensor([each.corrected for each in samples], device=logprobs_S.device)
        grids = [*(as_grid(each, mask_BT) for each in (logprobs_S, old_S, scores_S)), mask_BT]
        grids.append(mask_BT & corrected_B[:, None])

        def part(rows_B: Tensor) -> LossInputs:
            logprobs_BT, old_BT, scores_BT, mask_BT, corrected_BT = (each[rows_B] for each in grids)
            return LossInputs(logprobs_BT, old_BT, scores_BT, mask_BT, corrected_BT, totals)

        return LossOutput(liked_loss(part(corrected_B)).loss + rating_loss(part(~corrected_B)).loss)

    def _draw(self) -> list[tuple[Rated, Sample]]:
        """Every row of the pass, in order. `imitation` takes as many steps as the others, on the liked answers."""
        rng, settings = random.Random(self.job.seed), self.settings
        new = list(self._usable(rng.sample(self.lessons.new, len(self.lessons.new)), self.left_out))
        draws = math.ceil(len(new) * settings.epochs)
        if not (rows := list(islice(cycle(filter(self._teaches, new)), draws))):
            return []
        old = self._usable(rng.sample(self.lessons.old, len(self.lessons.old)), {})
        old_draws = min(len(new) * settings.old_rows, len(self.lessons.old)) * settings.epochs
        rows += islice(cycle(filter(self._teaches, old)), round(old_draws))
        rng.shuffle(rows)
        return rows

    def _teaches(self, row: tuple[Rated, Sample]) -> bool:
        return self.settings.loss != "imitation" or bool(row[1].advantages_T.any())

    def _usable(self, rows: Iterable[Rated], left_out: dict[str, str]) -> Iterator[tuple[Rated, Sample]]:
        for rated in rows:
            try:
                yield rated, self.samples.sample(rated)
            except LeftOutError as reason:
                left_out[rated.problem.id] = str(reason)
