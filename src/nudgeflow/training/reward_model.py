"""Trains a reward model on preference pairs."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nudgeflow.config.rewards import RewardSettings, RewardTrainingSettings
from nudgeflow.config.training import OptimiserSettings
from nudgeflow.errors import InputError
from nudgeflow.models.optimiser import ScheduledAdamW
from nudgeflow.models.world import World
from nudgeflow.problem import Problem
from nudgeflow.rewards.reward_model import BATCH_TOKENS, Classifier, Tokens
from nudgeflow.training.job import Job, Metrics
from nudgeflow.training.loop import take_steps

Pair = tuple[Tokens, Tokens]  # chosen, rejected


def fit_reward_model(
    job: Job, settings: RewardSettings, pairs: Sequence[Problem], held_out: Sequence[Problem], identity: str = ""
) -> dict[str, Any]:
    """Train on the rows with a `solution` and a `rejected`, and save the model as the folder `job.output`."""
    trainer = RewardTrainer(settings, pairs, job.seed)
    take_steps(job, trainer, World(), len(trainer.batches), identity)
    return trainer.conclude(held_out, job.output)


class RewardTrainer:
    """Fits a Bradley-Terry model: the chosen reply should outscore the rejected one."""

    def __init__(self, settings: RewardSettings, pairs: Sequence[Problem], seed: int) -> None:
        if settings.reward_model is None:
            raise InputError("Training a reward model needs a model to start from. Set rewards.reward_model.name.")
        training = settings.reward_model.train or RewardTrainingSettings()
        self.pairs = _pairs_among(pairs)
        if not self.pairs:
            raise InputError(
                "The training data has no preference pairs. Add a dataset with `chosen` and `rejected`, "
                "or remove rewards.reward_model.train."
            )
        torch.manual_seed(seed)
        self.classifier = Classifier(settings.reward_model, training=True)
        self.batches = _batches(self.pairs, training, seed)
        schedule = OptimiserSettings(learning_rate=training.learning_rate, decay="linear")
        self.adam = ScheduledAdamW(dict(self.classifier.model.named_parameters()), schedule, len(self.batches))

    def step(self, step: int) -> Metrics:
        metrics = _accumulate(self.classifier, [_encode(self.classifier, row) for row in self.batches[step]])
        return metrics | self.adam.apply_gradient(step, metrics["loss"])

    def tensors(self) -> dict[str, Tensor]:
        return self.adam.tensors()

    def state(self) -> dict[str, dict[str, Any]]:
        return {}

    def conclude(self, held_out: Sequence[Problem], output: Path) -> dict[str, Any]:
        self.classifier.model.save_pretrained(output)
        self.classifier.tokenizer.save_pretrained(output)
        held_out = _pairs_among(held_out)
        totals = {"steps": len(self.batches), "pairs": len(self.pairs), "held_out_pairs": len(held_out)}
        return totals | ({"accuracy": _accuracy(self.classifier, held_out)} if held_out else {})


def _pairs_among(rows: Sequence[Problem]) -> list[Problem]:
    return [row for row in rows if row.is_pair]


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
    metrics = {"loss": 0.0, "accuracy": 0.0, "tokens": sum(len(tokens) for pair in batch for tokens in pair)}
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
