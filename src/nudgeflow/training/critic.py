"""The values that PPO and replay need: before each token, the reward that the episode is expected to earn."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, groupby, islice
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from nudgeflow.algorithms import Batch, Estimate
from nudgeflow.config.parts import GaeAdvantage
from nudgeflow.explore.context import PhaseContext
from nudgeflow.explore.episode import Episode
from nudgeflow.models.optimiser import adam_state
from nudgeflow.objectives.advantages import value_loss
from nudgeflow.training.job import Metrics
from nudgeflow.training.learner import Learner
from nudgeflow.training.policy import value_head

FILE = "critic.safetensors"
CHUNK_TOKENS = 32768


def explained_variance(errors_S: Tensor, targets_S: Tensor) -> Metrics:
    """Left out where the targets do not vary."""
    if len(targets_S) > 1 and (variance := targets_S.var()) > 1e-10:  # equal targets still differ by rounding
        return {"explained_variance": (1 - errors_S.var() / variance).item()}
    return {}


class ValueEstimator:
    """Reads the values from the policy's own value head, as an action policy has, which the policy's loss trains."""

    def __init__(self, context: PhaseContext, learner: Learner) -> None:
        self.phase, self.learner, self.world = context.phase, learner, context.world
        self.discounts = self.phase.advantage if isinstance(self.phase.advantage, GaeAdvantage) else GaeAdvantage()

    def values(self, features_TH: Tensor) -> Tensor:
        return features_TH[:, 0]

    def estimate(self, episodes: Sequence[Episode]) -> dict[Episode, Estimate]:
        return self._estimate(episodes)[0]

    def learn(self, batch: Batch) -> tuple[Batch, Metrics]:
        """Trains the critic on the batch. Returns the batch with the estimates from before that training."""
        return replace(batch, estimates=self.estimate(batch.episodes)), {}

    def parameters(self) -> dict[str, nn.Parameter]:
        return {}

    def tensors(self) -> dict[str, Tensor]:
        return {}

    def save_output(self, output: Path) -> None:
        """Write what the next phase may use."""

    def _estimate(self, episodes: Sequence[Episode]) -> tuple[dict[Episode, Estimate], list[Tensor]]:
        """The estimates on rank 0, and the features of this rank's samples, which are too large to send."""
        shard = self.learner.scatter([sample for episode in episodes for sample in episode.samples])
        scores = self.learner.score(self.learner.policy, shard, self.phase.temperature, features=True)
        rows = iter(self.world.concatenate([(logprobs_T, self.values(each)) for logprobs_T, each in scores]))
        estimates = {e: Estimate(*map(torch.cat, zip(*islice(rows, len(e.samples)), strict=True))) for e in episodes}
        return estimates, [features_TH for _, features_TH in scores]


class Critic(ValueEstimator):
    """A head that reads the policy's features without training them, so it can learn from each batch many times."""

    def __init__(self, context: PhaseContext, learner: Learner) -> None:
        super().__init__(context, learner)
        self.settings, self.device = self.phase.critic, context.hardware.device
        self.head = value_head(learner.policy.network.feature_size, context.seed).to(self.device)
        self.optimiser = torch.optim.Adam(self.head.parameters(), lr=self.settings.learning_rate, fused=True)
        if context.previous_output and (context.previous_output / FILE).exists():
            self.head.load_state_dict(load_file(context.previous_output / FILE))

    @torch.no_grad()
    def values(self, features_TH: Tensor) -> Tensor:
        return self.head(features_TH.to(self.device, torch.float32)).squeeze(1).cpu()

    def learn(self, batch: Batch) -> tuple[Batch, Metrics]:
        if not self.world.from_main(bool(batch.groups)):
            return batch, {}
        estimates, features = self._estimate(batch.episodes)
        batch, metrics, parts = replace(batch, estimates=estimates), {}, []
        sizes = self.world.concatenate([sum(map(len, features))])
        if self.world.is_main:
            _, targets_BT, mask_BT = batch.gae(self.discounts)
            old_S, targets_S = torch.cat([estimates[each].values_T for each in batch.episodes]), targets_BT[mask_BT]
            pairs = zip(old_S.split(sizes), targets_S.split(sizes), strict=True)
            parts = [(old.clone(), targets.clone(), len(old_S)) for old, targets in pairs]
            metrics = {"value_loss": value_loss(old_S, old_S, targets_S, self.settings.clip).item()}
            metrics |= explained_variance(targets_S - old_S, targets_S)
        self._fit(features, *self.world.scatter(parts))
        return batch, metrics

    def parameters(self) -> dict[str, nn.Parameter]:
        return dict(self.head.named_parameters(prefix="critic"))

    def tensors(self) -> dict[str, Tensor]:
        return adam_state(self.optimiser, self.parameters())

    def save_output(self, output: Path) -> None:
        save_file(self.head.state_dict(), output / FILE)

    def _fit(self, features: Sequence[Tensor], old_values_S: Tensor, targets_S: Tensor, total: int) -> None:
        """Fits the head to this rank's part of `total` tokens. One chunk of features is on the device at a time."""
        ends = accumulate(map(len, features))
        runs = groupby(zip(ends, features, strict=True), key=lambda pair: pair[0] // CHUNK_TOKENS)
        chunks = [[rows for _, rows in run] for _, run in runs]
        sizes = [sum(map(len, chunk)) for chunk in chunks]
        olds, targets = (each.to(self.device, torch.float32).split(sizes or 1) for each in (old_values_S, targets_S))
        for _ in range(self.settings.updates):
            for chunk, old_C, targets_C in zip(chunks, olds, targets, strict=False):
                values_C = self.head(torch.cat(chunk).to(self.device, torch.float32)).squeeze(1)
                (value_loss(values_C, old_C, targets_C, self.settings.clip) * (len(old_C) / total)).backward()
            if self.world.size > 1:
                self._sum_gradients()
            self.optimiser.step()
            self.optimiser.zero_grad()

    def _sum_gradients(self) -> None:
        own = [(torch.zeros_like(each) if each.grad is None else each.grad).cpu() for each in self.head.parameters()]
        for parameter, *gradients in zip(self.head.parameters(), *self.world.gather(own), strict=True):
            parameter.grad = torch.stack(gradients).sum(0).to(self.device)
