"""The value head. It reads the policy's features without training them, so it can learn from each batch many times."""

from collections.abc import Sequence
from itertools import accumulate, groupby
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from nudgeflow.algorithms.base import Batch
from nudgeflow.config.parts import GaeAdvantage
from nudgeflow.config.training import CriticSettings
from nudgeflow.models.optimiser import adam_state
from nudgeflow.models.world import World
from nudgeflow.objectives.advantages import gae, value_loss

FILE = "critic.safetensors"
WIDTH = 128
CHUNK_TOKENS = 32768


def gae_of(batch: Batch, discounts: GaeAdvantage) -> tuple[Tensor, Tensor, Tensor]:
    """The advantages and value targets of the batch's episodes, and their mask. An episode is rewarded at its end."""
    values = [batch.estimates[episode].values_T for episode in batch.episodes]
    mask_BT = pad_sequence([torch.ones(len(each), dtype=torch.bool) for each in values], batch_first=True)
    return *gae(pad_sequence(values, batch_first=True), batch.rewards(batch.episodes), mask_BT, discounts), mask_BT


def value_targets(batch: Batch, discounts: GaeAdvantage) -> tuple[Tensor, Tensor]:
    """For each trained token of the batch: the critic's value, and what it should have been."""
    _, targets_BT, mask_BT = gae_of(batch, discounts)
    return torch.cat([batch.estimates[episode].values_T for episode in batch.episodes]), targets_BT[mask_BT]


def value_head(feature_size: int, seed: int) -> nn.Sequential:
    """It starts at zero."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        hidden, output = nn.Linear(feature_size, WIDTH), nn.Linear(WIDTH, 1)
    nn.init.zeros_(output.weight)
    nn.init.zeros_(output.bias)
    return nn.Sequential(nn.LayerNorm(feature_size), hidden, nn.GELU(), output)


class Critic:
    """Predicts, before each token, the reward that the episode will earn."""

    def __init__(self, feature_size: int, settings: CriticSettings, seed: int, device: torch.device) -> None:
        self.head = value_head(feature_size, seed).to(device)
        self.settings, self.device = settings, device
        self.optimiser = torch.optim.Adam(self.head.parameters(), lr=settings.learning_rate, fused=True)

    @torch.no_grad()
    def values(self, features: Sequence[Tensor]) -> list[Tensor]:
        return [self.head(rows.to(self.device, torch.float32)).squeeze(1).cpu() for rows in features]

    def fit(self, batch: Batch, discounts: GaeAdvantage) -> dict[str, float]:
        features = [batch.estimates[episode].features_TH for episode in batch.episodes]
        return self.learn(features, *value_targets(batch, discounts))

    def learn(self, features: Sequence[Tensor], old_values_S: Tensor, targets_S: Tensor) -> dict[str, float]:
        self.learn_share(features, old_values_S, targets_S, len(targets_S), World())
        return self.metrics(old_values_S, targets_S)

    def learn_share(
        self, features: Sequence[Tensor], old_values_S: Tensor, targets_S: Tensor, total: int, world: World
    ) -> None:
        """From this rank's part of `total` tokens. One chunk of their features is on the device at a time."""
        ends = accumulate(map(len, features))
        runs = groupby(zip(ends, features, strict=True), key=lambda pair: pair[0] // CHUNK_TOKENS)
        chunks = [[rows for _, rows in run] for _, run in runs]
        sizes = [sum(map(len, chunk)) for chunk in chunks]
        olds, targets = (each.to(self.device, torch.float32).split(sizes or 1) for each in (old_values_S, targets_S))
        for _ in range(self.settings.updates):
            for chunk, old_C, targets_C in zip(chunks, olds, targets, strict=False):
                values_C = self.head(torch.cat(chunk).to(self.device, torch.float32)).squeeze(1)
                (value_loss(values_C, old_C, targets_C, self.settings.clip) * (len(old_C) / total)).backward()
            if world.size > 1:
                self._sum_gradients(world)
            self.optimiser.step()
            self.optimiser.zero_grad()

    def metrics(self, old_values_S: Tensor, targets_S: Tensor) -> dict[str, float]:
        metrics = {"value_loss": value_loss(old_values_S, old_values_S, targets_S, self.settings.clip).item()}
        if len(targets_S) > 1 and (variance := targets_S.var()) > 0:
            metrics["explained_variance"] = (1 - (targets_S - old_values_S).var() / variance).item()
        return metrics

    def _sum_gradients(self, world: World) -> None:
        own = [(torch.zeros_like(each) if each.grad is None else each.grad).cpu() for each in self.head.parameters()]
        for parameter, *gradients in zip(self.head.parameters(), *world.gather(own), strict=True):
            parameter.grad = torch.stack(gradients).sum(0).to(self.device)

    def parameters(self) -> dict[str, nn.Parameter]:
        return dict(self.head.named_parameters(prefix="critic"))

    def tensors(self) -> dict[str, Tensor]:
        return adam_state(self.optimiser, self.parameters())

    def save_output(self, output: Path) -> None:
        save_file(self.head.state_dict(), output / FILE)

    def load_previous(self, previous_output: Path) -> None:
        if (previous_output / FILE).exists():
            self.head.load_state_dict(load_file(previous_output / FILE))
