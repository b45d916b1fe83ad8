"""Grades dialogue with a reward model. Importing this imports torch."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch

from nudgeflow.config.rewards import RewardModelSettings
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade
from nudgeflow.rewards.classifier import Classifier


class RewardModelGrader:
    """The reward is the sigmoid of the model's score. A reply counts as `correct` from 0.5 up."""

    def __init__(self, settings: RewardModelSettings, folder: Path | None = None) -> None:
        with torch.random.fork_rng(devices=[]):  # loading must not shift the caller's random numbers
            self._classifier = Classifier(settings, folder)

    def grade(self, problems: Sequence[Problem], responses: Sequence[str]) -> list[Grade]:
        conversations = [self._classifier.encode(*pair) for pair in zip(problems, responses, strict=True)]
        return [_grade(score) for score in self._classifier.score(conversations)]


def _grade(score: float) -> Grade:
    if not math.isfinite(score):
        return Grade.of("error", f"the reward model gave {score}")
    return Grade("correct" if score >= 0 else "wrong", (1 + math.tanh(score / 2)) / 2)
