"""Builds the models, engines, judge, exploration, environment and demonstrations that a phase's settings call for."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from nudgeflow.algorithms.critic import Critic
from nudgeflow.config import parts
from nudgeflow.config.model import ModelSettings
from nudgeflow.config.training import Phase
from nudgeflow.envs import EnvFactory, graded_answers
from nudgeflow.errors import InputError
from nudgeflow.explore.between_turns import TurnIntervention, TurnReplay
from nudgeflow.explore.exploration import Exploration
from nudgeflow.explore.intervention import Intervention
from nudgeflow.explore.judges import Judge
from nudgeflow.explore.judges.language_model import EndpointChat, LanguageModelJudge, LocalChat
from nudgeflow.explore.judges.reference import ReferenceJudge
from nudgeflow.explore.judges.teacher import TeacherJudge
from nudgeflow.explore.mentor import Mentor
from nudgeflow.explore.replay import Replay
from nudgeflow.explore.stream import Stream
from nudgeflow.models.chat import Chat
from nudgeflow.models.loading import load_tokenizer, model_at
from nudgeflow.models.scorer import Scorer
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grader
from nudgeflow.sampling import Engine, open_engine
from nudgeflow.sampling.builtin.mixture import MixtureEngine
from nudgeflow.system.plugins import load_plugin
from nudgeflow.training.job import Job
from nudgeflow.training.policy import Policy

log = logging.getLogger(__name__)


@dataclass
class Assembly:
    """Opens the parts of one phase that hold a model or a connection."""

    job: Job
    phase: Phase
    policy: Policy
    start: Path | None
    reference: Path | None
    resources: ExitStack  # closes what is opened here

    def critic(self, seed: int) -> Critic | None:
        if not self.phase.needs_critic or self.policy.value_head:
            return None
        critic = Critic(self.policy.network.feature_size, self.phase.critic, seed, self.policy.hardware.device)
        if self.start:
            critic.load_previous(self.start)
        return critic

    def frozen_reference(self) -> Scorer | None:
        if not self.phase.needs_reference:
            return None
        return Scorer.frozen(self.job.model_of(self.reference), self.policy.hardware, self.policy.world)

    def frozen_teacher(self) -> Scorer | None:
        if not self.phase.distils:
            return None
        if not self.phase.shows_solution and self._teacher() == self.job.model_of(self.start):
            log.warning("The policy starts as its own teacher, and has nothing to learn from it. Set `teacher`.")
        return Scorer.frozen(self._token_teacher(), self.policy.hardware, self.policy.world)

    def exploration(self, problems: Sequence[Problem], grader: Grader | None) -> tuple[Engine, Exploration]:
        """How episodes are made, and the engine that samples them. There is no grader in an environment."""
        settings, chat, compute = self.phase.explore, self.policy.chat, self.job.compute
        model = self.job.model_of(self.start)
        if isinstance(settings, parts.MentorExplore):
            if compute.engine.kind == "vllm":
                log.warning("mentor uses the built-in sampler, as vLLM cannot mix two models at every token.")
            mixture = MixtureEngine(model, self._token_teacher(), compute, chat.stop_ids)
            return self.resources.enter_context(closing(mixture)), Mentor(self.phase, settings, mixture.generate_mixed)
        engine = open_engine(model, compute, chat.stop_ids, adapter_rank=self.policy.adapter_rank)
        self.resources.callback(engine.close)
        if isinstance(settings, parts.InterventionExplore):
            kind = Intervention if grader else TurnIntervention
            return engine, kind(self.phase, chat, settings, self._judge(settings, problems, grader))
        if isinstance(settings, parts.ReplayExplore):
            replay = (Replay if grader else TurnReplay)(self.phase, chat, settings, problems)
            if self.start:
                replay.load_previous(self.start)
            return engine, replay
        return engine, Exploration(self.phase)

    def _teacher(self) -> ModelSettings:
        return model_at(self.job.model, self.phase.teacher) if self.phase.teacher else self.job.model_of(self.reference)

    def _token_teacher(self) -> ModelSettings:
        """The teacher, for methods that compare it with the policy token by token."""
        teacher = self._teacher()
        if self.policy.chat.tokenizer.get_vocab().items() - load_tokenizer(teacher).get_vocab().items():
            raise InputError(
                f"Phase {self.phase.name!r} needs a teacher with the policy's vocabulary, and {teacher.name} has "
                "another. Choose a model of the same family, or use it as the llm judge of mintrl."
            )
        return teacher

    def _judge(self, settings: parts.InterventionExplore, problems: Sequence[Problem], grader: Grader | None) -> Judge:
        judge = settings.judge
        if isinstance(judge, parts.Plugin):
            return _users_judge(judge)
        if isinstance(judge, parts.ReferenceJudgeSettings):
            if not any(each.solution and (each.kind != "dialogue" or not grader) for each in problems):
                log.warning(
                    "No row has a worked solution, so the reference judge will never intervene. Use another judge."
                )
            return ReferenceJudge(cast(Grader, grader))  # in an environment it is not asked, as the transcript tells
        if isinstance(judge, parts.TeacherJudgeSettings):
            # Whole on each rank, as each reviews its own episodes when they are ready.
            scorer = Scorer.frozen(teacher := self._teacher(), self.policy.hardware)
            task = self.job.model.model_dump(include={"system_prompt", "prompt_template"})
            return TeacherJudge(scorer, Chat(teacher.model_copy(update=task)), judge.min_ratio)
        model: EndpointChat | LocalChat
        if isinstance(judge, parts.SelfJudgeSettings):
            model = self._local_chat(self.job.model)
        elif judge.url:
            model = EndpointChat(judge)
        else:
            model = self._local_chat(model_at(self.job.model, judge.model) if judge.model else self._teacher())
        self.resources.callback(model.close)
        return LanguageModelJudge(
            model, judge.verdict_tokens, settings.correction_tokens, with_plan=judge.kind == "self"
        )

    def _local_chat(self, model: ModelSettings) -> LocalChat:
        chat = Chat(model, for_task=False)
        return LocalChat(open_engine(model, self.job.compute.without_server(), chat.stop_ids), chat)


def environment(phase: Phase, grader: Grader | None, env: EnvFactory | None, acts: bool = False) -> EnvFactory:
    if env is None and grader is not None:
        return graded_answers(grader)
    if env is None or grader is not None:
        raise InputError(f"Phase {phase.name!r} needs one source of rewards. Give it either a grader or `inputs.env`.")
    if reason := phase.unfit_for(acts):
        raise InputError(f"Phase {phase.name!r} {reason}.")
    return env


def demonstration_stream(phase: Phase, demonstrations: Sequence[Problem], seed: int) -> Stream | None:
    if not phase.needs_demonstrations:
        return None
    if not (solved := [problem for problem in demonstrations if problem.has_target]):
        raise InputError(f"Phase {phase.name!r} imitates worked solutions, and no row has one. Set data.sft.")
    return Stream(solved, seed)


def _users_judge(settings: parts.Plugin) -> Judge:
    try:
        judge: Judge = load_plugin(settings.path)(**settings.options)
    except TypeError as error:
        raise InputError(f"The judge {settings.path} must be a class that takes its options: {error}.") from error
    if not callable(getattr(judge, "review", None)):
        raise InputError(f"The judge {settings.path} has no `review(cases)` method. Add one that returns Verdicts.")
    return judge
