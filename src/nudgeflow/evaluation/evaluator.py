"""Scores saved models side by side, running their episodes by the same route as training."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import torch

from nudgeflow.config.environment import ToolsEnvironment
from nudgeflow.config.forms import Form
from nudgeflow.config.model import ModelSettings
from nudgeflow.config.settings import Settings
from nudgeflow.config.task_record import TaskRecord
from nudgeflow.data.asking import CannotAskError, ask_as
from nudgeflow.envs.opening import Task, open_task
from nudgeflow.envs.tools.episode import Session
from nudgeflow.errors import FatalError
from nudgeflow.evaluation.breakdown import assign_slices
from nudgeflow.evaluation.likelihood import reference_logprobs
from nudgeflow.evaluation.scores import Result, score_models
from nudgeflow.evaluation.sets import distinct_problems
from nudgeflow.explore.collector import Collector, PlannedEpisode
from nudgeflow.explore.episode import Episode, Group
from nudgeflow.models.actions import chat_for
from nudgeflow.models.chat import Chat
from nudgeflow.models.frame import film
from nudgeflow.models.loading import export_precision, model_at
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade, settle
from nudgeflow.rewards.graders import PerBatchGrader, Router, open_grader
from nudgeflow.rewards.metric import Metric
from nudgeflow.sampling import Completion, Response
from nudgeflow.sampling.answers import answer_of, in_form
from nudgeflow.sampling.engines import BatchSampler
from nudgeflow.sampling.forms import held_datasets
from nudgeflow.sampling.grammars import can_hold
from nudgeflow.sampling.offline import EngineKeeper, OfflineEngine
from nudgeflow.system.files import digest_value, read_json

FILMED = 6  # of each set's episodes, for the report


@dataclass(frozen=True)
class SavedModel:
    name: str
    digest: str  # of its files
    folder: Callable[[], Path | None]  # a function, so that the champion is downloaded only when its turn comes
    exported: bool = False  # it is served in the precision of its files; any other would be, in export.dtype
    source: ModelSettings | None = None  # with no folder, the model to load in place of the base
    copy_of: str = ""  # the digest of a model with the same files, bar the task record


@dataclass(frozen=True)
class Exam:
    """How a model was asked a set of problems, and the episodes of each."""

    model: ModelSettings
    task: TaskRecord
    chat: Chat
    held: set[str]  # the datasets whose answers are held to the task's form
    groups: list[Group] = field(default_factory=list)

    @property
    def reward(self) -> float:
        return sum(episode.earned or 0 for group in self.groups for episode in group)

    def grammar(self, problem: Problem) -> str | None:
        return self.task.grammar(problem.messages, problem.tools) if problem.dataset in self.held else None


@dataclass(frozen=True)
class Evaluator:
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
    form: Form | None = None  # of the present task, for the models that have no record of their own training

    @property
    def metric(self) -> Metric:
        return Metric.of(self.settings.evaluation, self.settings.evaluation_rewards)

    def environment_for(self, task: TaskRecord) -> Task:
        """Today's environment, but with only the tools that the model was trained with, described as they were then."""
        toolbox, then, now = self.task.toolbox, task.environment, self.settings.environment
        if self.settings.gym or not (then or toolbox):
            return self.task
        assert now is None or isinstance(now, ToolsEnvironment)
        if then is None and now and not (now.plugins or now.url):  # the graders give all the rewards
            return Task()
        if then and toolbox and task.tools and _names(task.tools) <= _names(toolbox.schemas):
            return replace(self.task, toolbox=_ToolboxView(task.tools, toolbox.session))
        if then and now and not task.tools and then.tools == now.tools:
            return self.task
        raise CannotAskError("it was trained with other tools than `environment` has now")

    def run(self, model: SavedModel, set_name: str, problems: Sequence[Problem], sampled: bool = False) -> list[Group]:
        """For each problem, its greedy episode or its sampled ones."""
        return self.examine(model, set_name, problems, sampled).groups

    def examine(self, model: SavedModel, set_name: str, problems: Sequence[Problem], sampled: bool = False) -> Exam:
        """A model with a task record is asked by that."""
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
            model.copy_of and digest_value([model.copy_of, precision, self.identity]),
            keeper=self.keeper,
        )
        present = TaskRecord.of(settings)
        task = TaskRecord.read(folder) if folder and model.exported else None
        if task is None or task.imported:
            task = in_form(task or present, chat, self.form if self.form and can_hold(chat) else None)
        asked = ask_as(task, problems, present, settings.data)
        problems = [replace(row, prompt=asked.get(row.id, row).prompt) for row in problems]
        env = self.environment_for(task).envs(PerBatchGrader(self.grader, f"answers of {label}"), scoring=True)
        collector = Collector(BatchSampler(engine), env, chat, task.max_new_tokens, temperature, self.metric.truncated)
        exam = Exam(source, task, chat, held_datasets(task.form, problems) if task.form else set())
        collector = replace(collector, grammar=exam.grammar)
        attempts = [[PlannedEpisode.keyed(each, settings.seed * sampled, n) for n in range(size)] for each in problems]
        if not settings.gym:
            return replace(exam, groups=collector.collect(attempts))
        groups: list[Group] = []
        for start in range(0, len(attempts), wave := settings.gym.concurrency):  # so that few frames are held at once
            groups += collector.collect(attempts[start : start + wave])
            groups[max(start, FILMED) :] = [list(map(_without_frames, group)) for group in groups[max(start, FILMED) :]]
        return replace(exam, groups=groups)


@dataclass
class _ToolboxView:
    """A toolbox that shows the model other schemas than its own."""

    schemas: list[dict[str, Any]]
    session: Callable[[], Session]

    def close(self) -> None: ...


def _names(tools: Sequence[dict[str, Any]]) -> set[str]:
    return {tool["function"]["name"] for tool in tools}


def _without_frames(episode: Episode) -> Episode:
    return replace(episode, turns=tuple(replace(turn, frame=None, last_seen=None) for turn in episode.turns))


@contextmanager
def open_evaluator(
    settings: Settings, base: ModelSettings, reward_model: Path | None, **options: Any
) -> Iterator[Evaluator]:
    """With its graders, environment and engines. An engine takes the whole card unless a grader may want some."""
    rewards = settings.evaluation_rewards
    with (
        open_grader(rewards, reward_model) as grader,
        open_task(settings.environment, rewards) as task,
        closing(EngineKeeper(whole_card=not (rewards.reward_model or rewards.plugins), served=base)) as keeper,
    ):
        yield Evaluator(settings, grader, keeper=keeper, task=task, base=base, **options)


class SetScoring:
    """The scores of any number of models on one set, and the `notes` that a reader of them should see."""

    def __init__(self, evaluator: Evaluator, set_name: str, rows: Sequence[Problem]) -> None:
        self.evaluator, self.set_name, self.metric = evaluator, set_name, evaluator.metric
        self.settings = evaluator.settings.evaluation
        self.problems, self.notes = distinct_problems(rows, set_name, self.settings.cap(set_name))
        self._exams: dict[tuple[str, bool], Exam] = {}

    def answer(self, model: SavedModel, sampled: bool = False) -> None:
        """Generate ahead of scoring, so that a model's engine can stay loaded for all of its sets."""
        for each in {False, sampled}:
            self._run(model, each)

    def score(self, models: Sequence[SavedModel], incumbent: str) -> dict[str, list[Result]]:
        """Each model's greedy answers. Win rates are against the `incumbent`."""
        exams = {each.name: self._run(each) for each in models}
        episodes = {name: [greedy for [greedy] in exam.groups] for name, exam in exams.items()}
        grades = {name: [cast(Grade, each.grade) for each in own] for name, own in episodes.items()}
        scored = score_models(self.metric, self.problems, grades, incumbent)
        if left_out := sum("own_score" in row for row in scored[incumbent]):
            cause = next(grade.detail for given in grades.values() for grade in given if grade.is_outage)
            self.notes.append(
                f"{left_out} problems of {self.set_name} are left out for all models, as the grader was away or too "
                f"slow on every try ({cause}). To grade them again, delete the folder of the stage that scored them."
            )
        slices = assign_slices(self.problems, self.settings.slice_by)
        return {
            name: [
                cast(Result, {**row, "slices": slices[row["id"]], **_shown(episode, exams[name])})
                for row, episode in zip(rows, episodes[name], strict=True)
            ]
            for name, rows in scored.items()
        }

    def likelihoods(self, model: SavedModel) -> dict[str, float]:
        """By id, the log-probability of each reference after the prompt that the model was asked with."""
        exam = self._run(model)
        if self.evaluator.keeper:
            self.evaluator.keeper.close()  # its engine may have the whole card
        asked = [greedy.problem for [greedy] in exam.groups]
        return reference_logprobs(exam.model, exam.chat, self.evaluator.settings.compute, asked)

    def score_constant(self, response: str) -> list[Result]:
        """What one and the same response earns on each problem. Nothing where only a win over a rival counts."""
        problems = [each for each in self.problems if each.gold_text and not self.metric.counts_wins(each)]
        if len(problems) < len(self.problems):
            return []
        grader = PerBatchGrader(self.evaluator.grader, f"copies of the commonest answer on {self.set_name}")
        try:
            grades = map(settle, grader.grade(problems, [response] * len(problems)))
        except FatalError:  # the grader cannot read it, so it would earn nothing
            return []
        rows = zip(problems, grades, strict=True)
        return [cast(Result, {"id": row.id, "score": self.metric.score(grade.reward)}) for row, grade in rows]

    def score_samples(self, model: SavedModel, incumbent: Sequence[Result]) -> Iterator[tuple[list[float], float]]:
        """For each problem, the scores of its sampled answers and the share of them that was cut."""
        groups = self._run(model, sampled=True).groups
        episodes = [episode for group in groups for episode in group]
        rewards = {model.name: [each.earned for each in episodes]}
        to_beat = [result["reward"] for result, group in zip(incumbent, groups, strict=True) for _ in group]
        scores = iter(self.metric.scores([each.problem for each in episodes], rewards, to_beat)[model.name])
        for group in groups:
            known = [score for _ in group if (score := next(scores)) is not None]
            yield known, fmean(not episode.turns[-1].finished for episode in group)

    def _run(self, model: SavedModel, sampled: bool = False) -> Exam:
        """The same weights under two names get the same grades, even from a judge that varies."""
        if (key := (model.digest, sampled)) not in self._exams:
            exam = self.evaluator.examine(model, self.set_name, self.problems, sampled)
            if exam.held and (exam.task.imported or model.source):  # trained elsewhere, it may do better unheld
                free = replace(self.evaluator, form=None).examine(model, self.set_name, self.problems, sampled)
                exam = max(exam, free, key=lambda each: each.reward)
            self._exams[key] = exam
        return self._exams[key]


def _shown(episode: Episode, exam: Exam) -> dict[str, Any]:
    """The last response. After several turns, its text and its length are those of the whole episode."""
    last = episode.turns[-1]
    shown = asdict(cast(Response, last.response))
    if last.history or last.feedback:
        shown |= {"text": episode.transcript, "tokens": episode.length, "turns": len(episode.turns)}
    elif math.isfinite(logprob := sum(last.logprobs)):
        shown |= {"confidence": round(math.exp(logprob), 4)}
    if exam.grammar(episode.problem):
        answer = answer_of(exam.task, exam.chat, Completion(list(last.tokens), list(last.logprobs)), held=True)
        shown |= {"text": answer.text}
        if answer.confidence is not None:
            shown |= {"confidence": round(answer.confidence, 6), "abstained": answer.abstained}
    frames = [*(turn.frame for turn in episode.turns), last.last_seen and last.last_seen.frame]
    if frames[0]:
        shown |= {"film": film([frame.pixels for frame in frames if frame]), "instruction": frames[0].instruction}
    return shown
