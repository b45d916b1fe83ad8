"""Builds the models, engines, judge, explorer and demonstrations that a phase's settings call for."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from nudgeflow.config import parts
from nudgeflow.config.model import ModelSettings
from nudgeflow.config.training import Phase
from nudgeflow.explore.intervention import InterventionExplorer
from nudgeflow.explore.judges import Judge
from nudgeflow.explore.judges.chat_models import EndpointChat, LocalChat
from nudgeflow.explore.judges.language_model import LanguageModelJudge
from nudgeflow.explore.judges.reference import ReferenceJudge
from nudgeflow.explore.mentor import MentorExplorer
from nudgeflow.explore.plain import Explorer
from nudgeflow.explore.replay import Appraiser, ReplayExplorer
from nudgeflow.models.chat import Chat
from nudgeflow.models.loading import load_tokenizer, located
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grader
from nudgeflow.sampling import Completion, Request, open_engine
from nudgeflow.sampling.builtin.mixture import MixtureEngine
from nudgeflow.system.errors import InputError
from nudgeflow.system.plugins import load_plugin
from nudgeflow.training.critic import Critic
from nudgeflow.training.job import Job
from nudgeflow.training.policy import Policy
from nudgeflow.training.scorer import Scorer
from nudgeflow.training.shared import SharedEngine, SharedJudge
from nudgeflow.training.stream import Stream

log = logging.getLogger(__name__)


@dataclass
class Assembly:
    job: Job
    phase: Phase
    policy: Policy
    start: Path | None
    reference: Path | None
    resources: ExitStack  # closes what is opened here

    def critic(self, seed: int) -> Critic | None:
        if not self.phase.needs_critic:
            return None
        critic = Critic(self.policy.network.feature_size, self.phase.critic, seed, self.policy.hardware.device)
        if self.start:
            critic.take_over(self.start)
        return critic

    def frozen_reference(self) -> Scorer | None:
        if self.phase.guidance.kind not in ("refkl", "kl-penalty"):
            return None
        return Scorer.frozen(self.job.model_of(self.reference), self.policy.hardware)

    def frozen_teacher(self) -> Scorer | None:
        if self.phase.advantage.kind != "teacher" and self.phase.loss.kind != "distill":
            return None
        if self.phase.advantage.kind == "teacher" and self._teacher() == self.job.model_of(self.start):
            log.warning("The policy starts as its own teacher, and has nothing to learn from it. Set `teacher`.")
        return Scorer.frozen(self._token_teacher(), self.policy.hardware)

    def explorer(self, problems: Sequence[Problem], grader: Grader, appraise: Appraiser) -> Explorer:
        settings, chat, world = self.phase.explore, self.policy.chat, self.policy.world
        if isinstance(settings, parts.MentorExplore):
            return self._mentor(settings)
        own_engine = open_engine(self.job.model_of(self.start), self.job.compute, chat.stop_ids)
        engine = self.resources.enter_context(closing(SharedEngine(own_engine, world)))
        if isinstance(settings, parts.InterventionExplore):
            judge = SharedJudge(self._judge(settings, problems, grader), world)
            return InterventionExplorer(self.phase, engine, chat, settings, judge)
        if isinstance(settings, parts.ReplayExplore):
            by_value = appraise if settings.select == "value" else None
            explorer = ReplayExplorer(self.phase, engine, chat, settings, problems, by_value)
            if self.start:
                explorer.take_over(self.start)
            return explorer
        return Explorer(self.phase, engine, chat)

    def _teacher(self) -> ModelSettings:
        return located(self.job.model, self.phase.teacher) if self.phase.teacher else self.job.model_of(self.reference)

    def _token_teacher(self) -> ModelSettings:
        """The teacher, for methods that compare it with the policy token by token."""
        teacher = self._teacher()
        if self.policy.chat.tokenizer.get_vocab().items() - load_tokenizer(teacher).get_vocab().items():
            raise InputError(
                f"Phase {self.phase.name!r} needs a teacher with the policy's vocabulary, and {teacher.name} has "
                "another. Choose a model of the same family, or use it as the llm judge of mintrl."
            )
        return teacher

    def _mentor(self, settings: parts.MentorExplore) -> MentorExplorer:
        compute, chat, world = self.job.compute, self.policy.chat, self.policy.world
        if compute.engine.kind == "vllm":
            log.warning("mentor mixes two models at every token, which vLLM cannot do; it uses the built-in sampler.")
        engine = MixtureEngine(self.job.model_of(self.start), self._token_teacher(), compute, chat.stop_ids)
        self.resources.callback(engine.close)

        def mix(
            requests: Sequence[Request], temperature: float, threshold: float
        ) -> tuple[list[Completion], list[float]]:
            results = world.gather(engine.generate_mixed(world.portion(requests), temperature, threshold))
            return [each for done, _ in results for each in done], [each for _, seen in results for each in seen]

        return MentorExplorer(self.phase, SharedEngine(engine, world), chat, settings, mix)

    def _judge(self, settings: parts.InterventionExplore, problems: Sequence[Problem], grader: Grader) -> Judge:
        judge = settings.judge
        if isinstance(judge, parts.Plugin):
            return _users_judge(judge)
        if isinstance(judge, parts.ReferenceJudgeSettings):
            if not any(problem.solution and problem.kind != "dialogue" for problem in problems):
                log.warning(
                    "No row has a worked solution, so the reference judge will never intervene. Use `llm` or `self`."
                )
            return ReferenceJudge(grader)
        model: EndpointChat | LocalChat
        if isinstance(judge, parts.SelfJudgeSettings):
            model = self._local_chat(self.job.model)
        elif judge.url:
            model = EndpointChat(judge)
        else:
            model = self._local_chat(located(self.job.model, judge.model) if judge.model else self._teacher())
        self.resources.callback(model.close)
        return LanguageModelJudge(
            model, judge.verdict_tokens, settings.correction_tokens, with_plan=judge.kind == "self"
        )

    def _local_chat(self, model: ModelSettings) -> LocalChat:
        chat = Chat(model)
        return LocalChat(open_engine(model, self.job.compute.without_server(), chat.stop_ids), chat)


def demonstration_stream(phase: Phase, demonstrations: Sequence[Problem], seed: int) -> Stream | None:
    if phase.guidance.kind != "databc":
        return None
    if not (worked := [problem for problem in demonstrations if problem.solution]):
        raise InputError(f"Phase {phase.name!r} imitates worked solutions, and no row has one. Set data.sft.")
    return Stream(worked, seed)


def _users_judge(settings: parts.Plugin) -> Judge:
    try:
        judge: Judge = load_plugin(settings.path)(**settings.options)
    except TypeError as error:
        raise InputError(f"The judge {settings.path} must be a class that takes its options: {error}.") from error
    if not callable(getattr(judge, "review", None)):
        raise InputError(f"The judge {settings.path} has no `review(cases)` method. Add one that returns Verdicts.")
    return judge
