"""The value head. It reads the policy's features without training them, so it can learn from each batch many times."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from nudgeflow.algorithms.base import Batch
from nudgeflow.config.parts import GaeAdvantage
from nudgeflow.config.training import CriticSettings
from nudgeflow.models.optimiser import adam_state
from nudgeflow.objectives.advantages import gae, value_loss

FILE = "critic.safetensors"
WIDTH = 128


def gae_of(batch: Batch, discounts: GaeAdvantage) -> tuple[Tensor, Tensor, Tensor]:
    """The advantages and value targets of the batch's episodes, and their mask. An episode is rewarded at its end."""
    values = [batch.estimates[episode].values_T for episode in batch.episodes]
    mask_BT = pad_sequence([torch.ones(len(each), dtype=torch.bool) for each in values], batch_first=True)
    return *gae(pad_sequence(values, batch_first=True), batch.rewards(batch.episodes), mask_BT, discounts), mask_BT


class Critic:
    """Predicts, before each token, the reward that the episode will earn."""

    def __init__(self, feature_size: int, settings: CriticSettings, seed: int, device: torch.device) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            hidden, output = nn.Linear(feature_size, WIDTH), nn.Linear(WIDTH, 1)
        nn.init.zeros_(output.weight)
        nn.init.zeros_(output.bias)
        self.head = nn.Sequential(nn.LayerNorm(feature_size), hidden, nn.GELU(), output).to(device)
        self.settings, self.device = settings, device
        self.optimiser = torch.optim.Adam(self.head.parameters(), lr=settings.learning_rate, fused=True)

    @torch.no_grad()
    def values(self, features: Sequence[Tensor]) -> list[Tensor]:
        return [self.head(rows.to(self.device, torch.float32)).squeeze(1).cpu() for rows in features]

    def fit(self, batch: Batch, discounts: GaeAdvantage) -> dict[str, float]:
        _, targets_BT, mask_BT = gae_of(batch, discounts)
        _, features, values = zip(*(batch.estimates[episode] for episode in batch.episodes), strict=True)
        return self.learn(features, torch.cat(values), targets_BT[mask_BT])

    def learn(self, features: Sequence[Tensor], old_values_S: Tensor, targets_S: Tensor) -> dict[str, float]:
        features_SH, old_S, targets_S = (
            tensor.to(self.device, torch.float32) for tensor in (torch.cat(list(features)), old_values_S, targets_S)
        )
        metrics = {"value_loss": value_loss(old_S, old_S, targets_S, self.settings.clip).item()}
        if len(targets_S) > 1 and (variance := targets_S.var()) > 0:
            metrics["explained_variance"] = (1 - (targets_S - old_S).var() / variance).item()
        for _ in range(self.settings.updates):
            value_loss(self.head(features_SH).squeeze(1), old_S, targets_S, self.settings.clip).backward()
            self.optimiser.step()
            self.optimiser.zero_grad()
        return metrics

    def parameters(self) -> dict[str, nn.Parameter]:
        return dict(self.head.named_parameters(prefix="critic"))

    def tensors(self) -> dict[str, Tensor]:
        return adam_state(self.optimiser, self.parameters())

    def hand_over(self, output: Path) -> None:
        save_file(self.head.state_dict(), output / FILE)

    def take_over(self, previous_output: Path) -> None:
        if (previous_output / FILE).exists():
            self.head.load_state_dict(load_file(previous_output / FILE))
