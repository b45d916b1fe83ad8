"""Opens the environment that the settings name."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from nudgeflow.config.environment import Environment, GymEnvironment
from nudgeflow.config.rewards import RewardSettings
from nudgeflow.envs import EnvFactory, graded_answers
from nudgeflow.envs.gym import GymEnvs
from nudgeflow.envs.tools import Toolbox
from nudgeflow.envs.tools.episode import ToolEnvs, with_tools
from nudgeflow.envs.tools.hosted import HostedToolbox
from nudgeflow.envs.tools.openenv import OpenEnvToolbox
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grader


@dataclass(frozen=True)
class Task:
    """What episodes are run in. With no environment, an episode is one graded answer."""

    settings: Environment | None = None
    max_error_rate: float = 1.0
    toolbox: Toolbox | None = None
    gyms: tuple[GymEnvs, ...] = ()  # for training, and for scoring

    def envs(self, grader: Grader, scoring: bool) -> EnvFactory:
        if isinstance(self.settings, GymEnvironment):
            return self.gyms[scoring]
        if self.settings and self.toolbox:
            return ToolEnvs(self.settings, self.toolbox, grader, self.max_error_rate, scoring)
        return graded_answers(grader)

    def demonstrations(self, problems: Sequence[Problem]) -> Sequence[Problem]:
        return with_tools(problems, self.toolbox) if self.toolbox else problems


@contextmanager
def open_task(settings: Environment | None, rewards: RewardSettings) -> Iterator[Task]:
    with ExitStack() as resources:
        if isinstance(settings, GymEnvironment):
            yield Task(
                settings,
                gyms=tuple(resources.enter_context(closing(GymEnvs(settings, each))) for each in (False, True)),
            )
        elif settings:
            toolbox: Toolbox = OpenEnvToolbox(settings) if settings.url else HostedToolbox(settings, rewards)
            yield Task(settings, rewards.max_error_rate, resources.enter_context(closing(toolbox)))
        else:
            yield Task()
