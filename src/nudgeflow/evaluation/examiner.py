"""Runs episodes with saved models, by the same route as training."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from pathlib import Path

import torch

from nudgeflow.config.model import ModelSettings
from nudgeflow.config.settings import Settings
from nudgeflow.envs import graded_answers
from nudgeflow.explore.collector import Attempt, Collector
from nudgeflow.explore.episode import Group
from nudgeflow.models.chat import Chat
from nudgeflow.models.loading import model_at
from nudgeflow.models.size import export_precision
from nudgeflow.problem import Problem
from nudgeflow.rewards.graders import PerBatchGrader, Router
from nudgeflow.rewards.metric import Metric
from nudgeflow.sampling.offline import OfflineEngine
from nudgeflow.sampling.sampler import BatchSampler
from nudgeflow.sampling.saved_models import EngineKeeper
from nudgeflow.system.files import digest_value, read_json


@dataclass(frozen=True)
class Contestant:
    name: str
    digest: str  # of its files
    folder: Callable[[], Path | None]  # a function, so that the champion is downloaded only when its turn comes
    exported: bool = False  # it is served in the precision of its files; any other would be, in export.dtype
    source: ModelSettings | None = None  # with no folder, the model to load in place of the base


@dataclass(frozen=True)
class Examiner:
    """Puts problems to a model under the evaluation settings. With a `store`, no model answers them twice."""

    settings: Settings
    grader: Router
    progress: Callable[[int, int, dict[str, float], str], None]
    store: Path | None = None
    identity: object = None  # the settings, code and libraries that shape an answer
    as_served: bool = True  # in the precision that the model would ship in, and not that of training
    keeper: EngineKeeper | None = None

    @property
    def metric(self) -> Metric:
        return Metric.of(self.settings.evaluation, self.settings.evaluation_rewards)

    def run(self, model: Contestant, set_name: str, problems: Sequence[Problem], sampled: bool = False) -> list[Group]:
        """For each problem, its greedy episode or its sampled ones."""
        settings, folder, label = self.settings, model.folder(), f"{model.name} on {set_name}"
        sampling = settings.evaluation.sampling if sampled else None
        size, temperature = (sampling.k, sampling.temperature) if sampling else (1, 0.0)
        served = read_json(folder / "config.json")["dtype"] if folder and model.exported else settings.export.dtype
        source = model_at(model.source or settings.model, folder)
        precision = export_precision(source, served) if self.as_served else settings.compute.precision
        chat = Chat(source, as_served=True)
        engine = OfflineEngine(
            source,
            settings.compute.model_copy(
                update={
                    "precision": precision,
                    "processes": min(settings.compute.processes, max(torch.cuda.device_count(), 1)),
                }
            ),
            chat.stop_ids,
            lambda done, total: self.progress(done, total, {}, label),
            self.store,
            digest_value([model.digest, precision, self.identity]),
            keeper=self.keeper,
        )
        env, limit = (
            graded_answers(PerBatchGrader(self.grader, f"answers of {label}")),
            settings.evaluation.max_new_tokens,
        )
        collector = Collector(BatchSampler(engine), env, chat, limit, temperature, self.metric.truncated)
        return collector.collect([[Attempt.keyed(each, settings.seed, n) for n in range(size)] for each in problems])


def keep_engines(settings: Settings) -> AbstractContextManager[EngineKeeper]:
    """Each may take the whole card, unless a grader may want some of it."""
    rewards = settings.evaluation_rewards
    return closing(EngineKeeper(whole_card=not (rewards.reward_model or rewards.plugins), served=settings.model))
