"""Grades dialogue with a reward model, and trains one from preference pairs. Importing this imports torch."""

import math
import random
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from nudgeflow.config.rewards import RewardModelSettings, RewardSettings, RewardTrainingSettings
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade
from nudgeflow.rewards.classifier import BATCH_TOKENS, Classifier, Tokens
from nudgeflow.system.errors import FatalError, InputError

Pair = tuple[Tokens, Tokens]  # chosen, rejected
Steps = Callable[[torch.nn.Module, torch.optim.Optimizer, int], Iterable[int]]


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


def train_reward_model(
    settings: RewardSettings,
    pairs: Sequence[Problem],
    held_out: Sequence[Problem],
    output: Path,
    seed: int,
    report: Callable[[int, int, dict[str, float]], None],
    steps: Steps = lambda model, optimiser, total: range(total),
) -> dict[str, Any]:
    """Fit a Bradley-Terry model to the rows with a `solution` and a `rejected`, and save it as the folder `output`.

    `steps` counts the steps off, and may checkpoint and resume.
    """
    if settings.reward_model is None:
        raise InputError("Training a reward model needs a model to start from. Set rewards.reward_model.name.")
    training = settings.reward_model.train or RewardTrainingSettings()
    pairs, held_out = ([row for row in rows if row.solution and row.rejected] for rows in (pairs, held_out))
    if not pairs:
        raise InputError(
            "The training data has no preference pairs. Add a dataset with `chosen` and `rejected`, "
            "or remove rewards.reward_model.train."
        )
    torch.manual_seed(seed)
    classifier = Classifier(settings.reward_model, training=True)
    batches = _batches(pairs, training, seed)
    optimiser = torch.optim.AdamW(classifier.model.parameters(), weight_decay=0.0, fused=True)
    for step in steps(classifier.model, optimiser, len(batches)):
        metrics = _accumulate(classifier, [_encode(classifier, row) for row in batches[step]])
        if not torch.nn.utils.clip_grad_norm_(classifier.model.parameters(), 1.0).isfinite():
            raise FatalError(f"The reward model diverged at step {step + 1}. Lower its train.learning_rate.")
        optimiser.param_groups[0]["lr"] = training.learning_rate * (1 - step / len(batches))
        optimiser.step()
        optimiser.zero_grad()
        report(step + 1, len(batches), metrics)
    classifier.model.save_pretrained(output)
    classifier.tokenizer.save_pretrained(output)
    totals = {"steps": len(batches), "pairs": len(pairs), "held_out_pairs": len(held_out)}
    return totals | ({"accuracy": _accuracy(classifier, held_out)} if held_out else {})


def _batches(pairs: Sequence[Problem], training: RewardTrainingSettings, seed: int) -> list[list[Problem]]:
    shuffler, size = random.Random(seed), training.batch_size
    epochs = [shuffler.sample(pairs, len(pairs)) for _ in range(training.epochs)]
    return [rows[start : start + size] for rows in epochs for start in range(0, len(rows), size)][: training.max_steps]


def _encode(classifier: Classifier, row: Problem) -> Pair:
    return classifier.encode(row, row.solution or ""), classifier.encode(row, row.rejected or "")


def _accumulate(classifier: Classifier, batch: list[Pair]) -> dict[str, float]:
    """Add the batch's gradient, a few pairs at a time."""
    batch = sorted(batch, key=lambda pair: max(map(len, pair)))
    size = max(1, BATCH_TOKENS // (8 * max(map(len, batch[-1]))))
    metrics = {"loss": 0.0, "accuracy": 0.0}
    for start in range(0, len(batch), size):
        with torch.autocast("cuda", torch.bfloat16, enabled=classifier.device.type == "cuda"):
            scores = classifier.forward([tokens for pair in batch[start : start + size] for tokens in pair])
        margins = scores[0::2] - scores[1::2]
        loss = -torch.nn.functional.logsigmoid(margins).sum() / len(batch)
        # The likelihood is blind to a shift of all scores. Centring keeps them where the sigmoid tells them apart.
        (loss + 0.01 * (scores[0::2] + scores[1::2]).square().sum() / len(batch)).backward()
        metrics["loss"] += loss.item()
        metrics["accuracy"] += (margins > 0).sum().item() / len(batch)
    return metrics


def _accuracy(classifier: Classifier, rows: Sequence[Problem]) -> float:
    """The share of pairs ranked rightly, a tie counting half."""
    scores = torch.tensor(classifier.score([tokens for row in rows for tokens in _encode(classifier, row)]))
    return ((scores[0::2] - scores[1::2]).sign().mean().item() + 1) / 2
