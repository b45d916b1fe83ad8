"""Scores a phase on validation as it trains: its learning curve, and its best weights."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from torch import Tensor

from nudgeflow.config.training import Phase
from nudgeflow.explore.collector import Attempt, Collector
from nudgeflow.problem import Problem
from nudgeflow.rewards.metric import MEAN_REWARD, Metric, best_of, same_rows
from nudgeflow.system.errors import InputError
from nudgeflow.training.job import Metrics
from nudgeflow.training.policy import Policy


def mean_score(scores: Sequence[float | None]) -> float:
    if not (known := [score for score in scores if score is not None]):
        raise InputError("None of the answers could be graded. Check the problems with `nudgeflow grade`.")
    return fmean(known)


class Validation:
    """Keeps a learning curve and the best weights.

    Its answers are greedy, so it draws no random number, and training is the same without it.
    """

    def __init__(
        self,
        phase: Phase,
        problems: Sequence[Problem],
        policy: Policy,
        collector: Collector,
        weights: Mapping[str, Tensor],
        metric: Metric = MEAN_REWARD,
    ) -> None:
        """`weights` are the live tensors, detached, that `keep: best` puts back."""
        if not problems:
            raise InputError(f"Phase {phase.name!r} sets validate_every, and has no validation problems. Give it some.")
        self.phase, self.policy, self.weights = phase, policy, weights
        self.problems = sorted(problems, key=lambda each: zlib.crc32(each.id.encode()))[: phase.validation_problems]
        limit = metric.max_new_tokens or phase.max_new_tokens
        self.collector = replace(collector, max_new_tokens=limit, temperature=0.0, truncated=metric.truncated)
        self.best = {name: each.clone() for name, each in weights.items()} if phase.keep == "best" else {}
        self.spent: dict[str, float] = {"samples": 0, "tokens": 0, "seconds": 0.0, "cpu_seconds": 0.0}
        self.curve: dict[str, list[float]] = {name: [] for name in ("step", *self.spent, "score")}
        self.metric = metric
        # Each problem's reward at the `start` and at the `best` step, and that `step`.
        self.leader: dict[str, Any] = {}

    def observe(self, step: int, metrics: Metrics) -> Metrics:
        """Count what a step cost, and validate if that is due."""
        self.spent["samples"] += metrics["rollouts"]
        self.spent["tokens"] += metrics["tokens"] + metrics.get("cut_tokens", 0)
        for clock in ("seconds", "cpu_seconds"):
            self.spent[clock] += metrics[clock]
        assert self.phase.validate_every
        return self.validate(step) if step % self.phase.validate_every == 0 or step == self.phase.steps else {}

    def validate(self, step: int) -> Metrics:
        self.collector.sampler.update(self.policy, step)
        groups = self.collector.collect([[Attempt.keyed(problem)] for problem in self.problems])
        self.collector.sampler.sleep()
        rewards = [episode.earned for [episode] in groups]
        score = mean_score([self.metric.score(reward) for reward in rewards])
        for name, value in {"step": step, **self.spent, "score": score}.items():
            self.curve[name].append(value)
        if self.best and self._takes_the_lead(rewards):
            self.leader.update(start=self.leader.get("start", rewards), best=rewards, step=step)
            for name, best in self.best.items():
                best.copy_(self.weights[name])
        return {"validation_score": score}

    def conclude(self) -> dict[str, Any]:
        """Leave the policy with the weights that the phase hands on, and say which those are."""
        for name, best in self.best.items():
            self.weights[name].copy_(best)
        kept = self._kept()
        return {"kept_step": self.curve["step"][kept], "score": self.curve["score"][kept], "curve": self.curve}

    def tensors(self) -> dict[str, Tensor]:
        return {f"{name}:best": tensor for name, tensor in self.best.items()}

    def state(self) -> dict[str, dict[str, Any]]:
        return {"spent": self.spent, "curve": self.curve, "leader": self.leader}

    def _takes_the_lead(self, rewards: list[float | None]) -> bool:
        """By the gate's metric, on the problems that both steps have a score for. Of equal scores the later wins."""
        if not self.leader:
            return self.curve["score"][-1] == max(self.curve["score"])
        contest = {"best": self.leader["best"], "new": rewards}
        return best_of(same_rows(self.metric.scores(self.problems, contest, self.leader["start"]))) == "new"

    def _kept(self) -> int:
        """A position in the curve."""
        if self.leader:
            return self.curve["step"].index(self.leader["step"])
        scores = self.curve["score"]
        return max(reversed(range(len(scores))), key=scores.__getitem__) if self.best else len(scores) - 1
