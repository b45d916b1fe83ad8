"""The value head. It reads the policy's features without training them, so it can learn from each batch many times."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from nudgeflow.config.training import CriticSettings
from nudgeflow.objectives.advantages import value_loss
from nudgeflow.training.job import Metrics
from nudgeflow.training.learner import adam_state

FILE = "critic.safetensors"
WIDTH = 128


class Critic:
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

    def learn(self, features: Sequence[Tensor], old_values_S: Tensor, targets_S: Tensor) -> Metrics:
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
