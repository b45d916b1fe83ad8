"""Runs episodes with saved models, by the same route as training."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from nudgeflow.config.environment import ToolsEnvironment
from nudgeflow.config.model import ModelSettings
from nudgeflow.config.settings import Settings
from nudgeflow.config.task_record import TaskRecord
from nudgeflow.data.asking import CannotAskError, ask_as
from nudgeflow.envs.opening import Task, open_task
from nudgeflow.envs.tools.session import Session
from nudgeflow.explore.collector import Attempt, Collector
from nudgeflow.explore.episode import Episode, Group
from nudgeflow.models.action_chat import chat_for
from nudgeflow.models.loading import model_at
from nudgeflow.models.size import export_precision
from nudgeflow.problem import Problem
from nudgeflow.rewards.graders import PerBatchGrader, Router, open_grader
from nudgeflow.rewards.metric import Metric
from nudgeflow.sampling.offline import OfflineEngine
from nudgeflow.sampling.sampler import BatchSampler
from nudgeflow.sampling.saved_models import EngineKeeper
from nudgeflow.system.files import digest_value, read_json

FILMED = 6  # of each set's episodes, for the report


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
    task: Task = field(default_factory=Task)
    base: ModelSettings | None = None  # in place of the settings' model

    @property
    def metric(self) -> Metric:
        return Metric.of(self.settings.evaluation, self.settings.evaluation_rewards)

    def environment_for(self, task: TaskRecord) -> Task:
        """The present one, showing a model only the tools that it knows, in the words that it learnt them in."""
        toolbox, then, now = self.task.toolbox, task.environment, self.settings.environment
        if self.settings.gym or not (then or toolbox):
            return self.task
        assert now is None or isinstance(now, ToolsEnvironment)
        if then is None and now and not (now.plugins or now.url):  # the graders give all the rewards
            return Task()
        if then and toolbox and task.tools and _names(task.tools) <= _names(toolbox.schemas):
            return replace(self.task, toolbox=_Showing(task.tools, toolbox.session))
        if then and now and not task.tools and then.tools == now.tools:
            return self.task
        raise CannotAskError("it was trained with other tools than `environment` has now")

    def run(self, model: Contestant, set_name: str, problems: Sequence[Problem], sampled: bool = False) -> list[Group]:
        """For each problem, its greedy episode or its sampled ones. A model with a task record is asked by that."""
        settings, folder, label = self.settings, model.folder(), f"{model.name} on {set_name}"
        sampling = settings.evaluation.sampling if sampled else None
        size, temperature = (
            (sampling.k, sampling.temperature) if sampling else (1, settings.gym.temperature if settings.gym else 0.0)
        )
        served = read_json(folder / "config.json")["dtype"] if folder and model.exported else settings.export.dtype
        source = model_at(settings.model, folder) if folder else model.source or self.base or settings.model
        precision = export_precision(source, served) if self.as_served else settings.compute.precision
        chat = chat_for(source, as_served=True)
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
            None if settings.gym else self.store,  # its key has no images
            digest_value([model.digest, precision, self.identity]),
            keeper=self.keeper,
        )
        present = TaskRecord.of(settings)
        task = (TaskRecord.read(folder) if folder and model.exported else None) or present
        asked = ask_as(task, problems, present, settings.data)
        problems = [replace(row, prompt=asked.get(row.id, row).prompt) for row in problems]
        env = self.environment_for(task).envs(PerBatchGrader(self.grader, f"answers of {label}"), scoring=True)
        collector = Collector(BatchSampler(engine), env, chat, task.max_new_tokens, temperature, self.metric.truncated)
        attempts = [[Attempt.keyed(each, settings.seed * sampled, n) for n in range(size)] for each in problems]
        if not settings.gym:
            return collector.collect(attempts)
        groups: list[Group] = []
        for start in range(0, len(attempts), wave := settings.gym.concurrency):  # so that few frames are held at once
            groups += collector.collect(attempts[start : start + wave])
            groups[max(start, FILMED) :] = [list(map(_without_frames, group)) for group in groups[max(start, FILMED) :]]
        return groups


@dataclass
class _Showing:
    """A toolbox under other descriptions."""

    schemas: list[dict[str, Any]]
    session: Callable[[], Session]

    def close(self) -> None: ...


def _names(tools: Sequence[dict[str, Any]]) -> set[str]:
    return {tool["function"]["name"] for tool in tools}


def _without_frames(episode: Episode) -> Episode:
    return replace(episode, turns=tuple(replace(turn, frame=None, last_seen=None) for turn in episode.turns))


@contextmanager
def examining(settings: Settings, base: ModelSettings, reward_model: Path | None, **options: Any) -> Iterator[Examiner]:
    """With its graders, environment and engines. An engine takes the whole card unless a grader may want some."""
    rewards = settings.evaluation_rewards
    with (
        open_grader(rewards, reward_model) as grader,
        open_task(settings.environment, rewards) as task,
        closing(EngineKeeper(whole_card=not (rewards.reward_model or rewards.plugins), served=base)) as keeper,
    ):
        yield Examiner(settings, grader, keeper=keeper, task=task, base=base, **options)
