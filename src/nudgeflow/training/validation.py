"""Scores a model on validation as it trains: its learning curve, its best weights, and when to stop."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from torch import Tensor

from nudgeflow.config.forms import Form
from nudgeflow.config.training import Phase
from nudgeflow.envs import EnvFactory, graded_answers
from nudgeflow.errors import InputError
from nudgeflow.explore.collector import Collector, PlannedEpisode
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import ROUNDING
from nudgeflow.rewards.metric import MEAN_REWARD, Metric, best_of, same_rows
from nudgeflow.sampling import open_engine
from nudgeflow.sampling.engines import sampler_for
from nudgeflow.sampling.grammars import can_hold, with_grammars
from nudgeflow.training.job import Job, Metrics, PhaseInputs
from nudgeflow.training.policy import Policy


@dataclass(frozen=True)
class Schedule:
    """SFT's settings for validation, under the names that a `Phase` has for them."""

    name: str
    steps: int
    validate_every: int | None
    validation_problems: int | None
    keep: str
    patience: int | None = None
    max_new_tokens: int = 256


class Validation:
    """Keeps a learning curve and the best weights.

    Its answers are greedy, so it draws no random number, and training is the same without it.
    """

    def __init__(
        self,
        phase: Phase | Schedule,
        problems: Sequence[Problem],
        policy: Policy,
        collector: Collector | None,
        weights: Mapping[str, Tensor],
        metric: Metric = MEAN_REWARD,
        loss: Callable[[Sequence[Problem]], float] | None = None,
        form: Form | None = None,
    ) -> None:
        """`weights` are the live tensors, detached, that `keep: best` puts back. With no collector, `loss` chooses."""
        if not problems:
            raise InputError(f"Phase {phase.name!r} sets validate_every, and has no validation problems. Give it some.")
        self.phase, self.policy, self.weights, self.loss = phase, policy, weights, loss
        self.problems = sorted(problems, key=lambda each: zlib.crc32(each.id.encode()))[: phase.validation_problems]
        limit = metric.max_new_tokens or phase.max_new_tokens
        # Not streaming, so that the grader's error limit applies to all the answers together.
        self.collector = collector and replace(
            collector, max_new_tokens=limit, temperature=0.0, truncated=metric.truncated, streaming=False
        )
        if self.collector and form and can_hold(policy.chat):
            held = with_grammars(form, policy.chat)
            self.collector = replace(self.collector, grammar=lambda problem: held.grammar(problem.messages))
        self.best = {name: each.clone() for name, each in weights.items()} if phase.keep == "best" else {}
        self.spent: dict[str, float] = {"samples": 0, "tokens": 0, "seconds": 0.0, "cpu_seconds": 0.0}
        self.measures = [name for name, is_taken in (("score", collector), ("loss", loss)) if is_taken]
        self.curve: dict[str, list[float]] = {name: [] for name in ("step", *self.spent, *self.measures)}
        self.metric = metric
        # The best validation so far: its `step`, and each problem's reward then (`best`) and at the `start`.
        self.best_result: dict[str, Any] = {}

    @property
    def has_stalled(self) -> bool:
        scores = self._scores()
        first_best = next(index for index, score in enumerate(scores) if score >= max(scores) - ROUNDING)
        return self.phase.patience is not None and len(scores) - 1 - first_best >= self.phase.patience

    def observe(self, step: int, metrics: Metrics) -> Metrics:
        """Count what a step cost, and validate if that is due."""
        self.spent["samples"] += metrics["rollouts"] if "rollouts" in metrics else metrics["rows"]
        self.spent["tokens"] += metrics["tokens"] + metrics.get("cut_tokens", 0)
        for clock in ("seconds", "cpu_seconds"):
            self.spent[clock] += metrics[clock]
        assert self.phase.validate_every
        return self.validate(step) if step % self.phase.validate_every == 0 or step == self.phase.steps else {}

    def validate(self, step: int) -> Metrics:
        rewards = self._rewards(step)
        measured = {"score": mean_score([self.metric.score(reward) for reward in rewards])} if self.collector else {}
        measured |= {"loss": self.loss(self.problems)} if self.loss else {}
        for name, value in {"step": step, **self.spent, **measured}.items():
            self.curve[name].append(value)
        if self.best and self._is_best_so_far(rewards):
            self.best_result.update(start=self.best_result.get("start", rewards), best=rewards, step=step)
            for name, best in self.best.items():
                best.copy_(self.weights[name])
        return {f"validation_{name}": value for name, value in measured.items()}

    def conclude(self) -> dict[str, Any]:
        """Restores the best weights, if they are kept. Returns their step, their scores and the learning curve."""
        for name, best in self.best.items():
            self.weights[name].copy_(best)
        kept = self._kept_index()
        measured = {name: self.curve[name][kept] for name in self.measures}
        return {"kept_step": self.curve["step"][kept], **measured, "curve": self.curve}

    def tensors(self) -> dict[str, Tensor]:
        return {f"{name}:best": tensor for name, tensor in self.best.items()}

    def state(self) -> dict[str, dict[str, Any]]:
        return {"spent": self.spent, "curve": self.curve, "leader": self.best_result}

    def _rewards(self, step: int) -> list[float | None]:
        if self.collector is None:
            return []
        self.collector.sampler.update(self.policy, step)
        groups = self.collector.collect([[PlannedEpisode.keyed(problem)] for problem in self.problems])
        self.collector.sampler.sleep()
        return self.policy.world.from_main([episode.earned for [episode] in groups])

    def _scores(self) -> list[float]:
        """The curve that chooses the best weights, signed so that higher is better."""
        return self.curve["score"] if self.collector else [-loss for loss in self.curve["loss"]]

    def _is_best_so_far(self, rewards: list[float | None]) -> bool:
        """By the gate's metric, on the problems that both steps have a score for. Of equal scores the later wins."""
        if not self.best_result or not self.collector:
            return self._scores()[-1] == max(self._scores())
        both = {"best": self.best_result["best"], "new": rewards}
        return best_of(same_rows(self.metric.scores(self.problems, both, self.best_result["start"]))) == "new"

    def _kept_index(self) -> int:
        """The index in the curve of the weights that are kept."""
        if self.best_result:
            return self.curve["step"].index(self.best_result["step"])
        scores = self._scores()
        return max(reversed(range(len(scores))), key=scores.__getitem__) if self.best else len(scores) - 1


def mean_score(scores: Sequence[float | None]) -> float:
    if not (known := [score for score in scores if score is not None]):
        raise InputError("None of the answers could be graded. Check the problems with `nudgeflow grade`.")
    return fmean(known)


def scoring_env(inputs: PhaseInputs) -> EnvFactory | None:
    grader = inputs.validation_grader
    return inputs.validation_env or (graded_answers(grader) if grader else None)


def open_collector(job: Job, policy: Policy, env: EnvFactory, resources: ExitStack) -> Collector:
    """A collector for SFT and DPO, which sample only to validate."""
    engine = open_engine(policy.start, job.compute, policy.chat.stop_ids, adapter_rank=policy.adapter_rank)
    sampler, split = sampler_for(resources.enter_context(closing(engine))), job.compute.engine.tensor_parallel
    sampler.sleep()  # a resumed run trains before it validates
    return Collector(sampler, env, policy.chat, 1, 0.0, "zero", policy.world, split)
