"""The parts of the first trainer, and the helpers of its stages, rebuilt on today's."""

import signal
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nudgeflow.algorithms import Batch
from nudgeflow.algorithms.credit import make_algorithm
from nudgeflow.compat.episodes import Appraiser, Explorer, Rollout, explorer_of
from nudgeflow.config.training import Phase
from nudgeflow.envs import graded_answers
from nudgeflow.evaluation.sets import distinct_problems
from nudgeflow.explore.collector import Collector
from nudgeflow.models.optimiser import adam_state
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade, Grader
from nudgeflow.rewards.earning import settle
from nudgeflow.sampling import respond
from nudgeflow.sampling.sampler import BatchSampler
from nudgeflow.training.learner import Learner
from nudgeflow.training.loop import noting_sigterm
from nudgeflow.training.reward_model import RewardTrainer
from nudgeflow.training.validation import Validation, mean_score

Answer = dict
Steps = Callable[[torch.nn.Module, torch.optim.Optimizer, int], Iterable[int]]


class Comparison(NamedTuple):
    other: Any
    spans: Sequence[Any]
    divergence: Callable[[Tensor, Tensor], Tensor]


@dataclass(eq=False)
class Example:
    """A sample that remembers its rollout."""

    rollout: Any
    span: Any
    sampled_T: Tensor
    advantages_T: Tensor
    old_T: Tensor | None = None
    teacher_view: Any = None
    tokens, trained = property(lambda self: self.span.tokens), property(lambda self: self.span.trained)
    authors = property(lambda self: self.rollout.samples[0].authors)
    corrected = property(lambda self: self.rollout.samples[0].corrected)

    @classmethod
    def of(cls, rollout: Rollout) -> "Example":
        return cls(rollout, rollout.span, rollout.samples[0].sampled_T, rollout.samples[0].advantages_T)

    def __len__(self) -> int:
        return len(self.span)


@dataclass
class Credit:
    phase: Phase
    learner: Learner
    critic: Any
    teacher: Any

    def assign(self, groups: Sequence[Any], step: int) -> tuple[list[list[Example]], dict[str, float]]:
        phase, episodes = self.phase, [each for group in groups for each in group]
        estimates = self.learner.estimate(self.critic, episodes, phase.temperature) if self.critic else {}
        batch = Batch(groups, step, phase.overlong_share, estimates)
        teacher = partial(self.learner.logprobs, self.teacher, temperature=phase.temperature)
        samples = make_algorithm(phase, self.learner.policy.chat, teacher).samples(batch)
        examples = [
            [
                Example(r, r.span, s.sampled_T, s.advantages_T, s.old_T, s.teacher_view)
                for r, s in zip(*pair, strict=True)
            ]
            for pair in zip(groups, samples, strict=True)
        ]
        return examples, self.critic.fit(batch, phase.discounts) if estimates else {}

    def appraise(self, spans: Sequence[Any]) -> list[Tensor]:
        scores = self.learner.score(self.learner.policy, spans, 1.0, features=True)
        return list(self.learner.world.from_main(self.critic.values([features for _, features in scores])))


class Lender:
    """Lends `RlTrainer`, `Objective`, `Term` and `Assembly` the attributes that they had."""

    credit = property(lambda self: Credit(self.phase, self.learner, self.critic, self.objective.loss.teacher))
    reference, coefficient = property(lambda it: it.guidance.reference), property(lambda it: it.guidance.coefficient)
    spans = property(lambda term: term.samples)
    explorer = property(lambda it: explorer_of(it.exploration, it.sampler.engine, it.policy.chat, it.credit.appraise))

    def open_explorer(self: Any, problems: Sequence[Problem], grader: Grader, appraise: Appraiser) -> Explorer:
        engine, exploration = self.exploration(problems, grader)
        return explorer_of(exploration, engine, self.policy.chat, appraise)


class Validator(Validation):
    def __init__(self, phase: Phase, problems: Any, policy: Any, engine: Any, grader: Grader, weights: Any) -> None:
        collector = Collector(BatchSampler(engine), graded_answers(grader), policy.chat, 1, 0.0, "zero")
        super().__init__(phase, problems, policy, collector, weights)


def mean_reward(grades: Sequence[Grade]) -> float:
    return mean_score([settle(grade).reward for grade in grades])


def train_reward_model(
    settings: Any, pairs: Any, held_out: Any, output: Path, seed: int, report: Any, steps: Steps | None = None
) -> dict[str, Any]:
    trainer = RewardTrainer(settings, pairs, seed)
    total = len(trainer.batches)
    for step in steps(trainer.classifier.model, trainer.adam.optimiser, total) if steps else range(total):
        report(step + 1, total, trainer.step(step))
    return trainer.conclude(held_out, output)


def resumable_steps(checkpoints: Any, seconds: float, model: Any, optimiser: Any, total: int) -> Iterator[int]:
    tensors = adam_state(optimiser, dict(model.named_parameters()))
    saved, last_saved = checkpoints.restore(tensors), time.monotonic()
    with noting_sigterm() as terminated:
        for step in range(saved["steps"] if saved else 0, total):
            yield step
            if (stop := terminated.is_set()) or time.monotonic() - last_saved >= seconds:
                checkpoints.save(step + 1, tensors, {"steps": step + 1})
                last_saved = time.monotonic()
            if stop:
                raise SystemExit(128 + signal.SIGTERM)


def answers(context: Any, model: Any, set_name: str, problems: Any, sampled: bool = False) -> list[list[Answer]]:
    settings = context.settings
    how = settings.evaluation.sampling if sampled else None
    options = {"samples": how.k, "temperature": how.temperature, "seed": settings.seed} if how else {}
    limit = settings.evaluation.max_new_tokens
    groups = respond(settings.model, settings.compute, model.folder(), problems, max_new_tokens=limit, **options)
    return [list(map(asdict, group)) for group in groups]


def scored_problems(context: Any, set_name: str) -> list[Problem]:
    return distinct_problems(context.evaluation_set(set_name), set_name, context.settings.evaluation.cap(set_name))[0]
