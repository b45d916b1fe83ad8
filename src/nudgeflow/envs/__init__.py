"""What the policy acts in. An environment shows an observation, takes an action, and gives a reward."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nudgeflow.envs.base import Action, Env, EnvFactory, Observation, Step, graded_answers

__all__ = ["Action", "Env", "EnvFactory", "Observation", "Step", "graded_answers"]


def __getattr__(name: str) -> Any:
    """On first use, so that the process which holds tools, and forks for each episode, does without torch."""
    if name not in __all__:
        raise AttributeError(name)
    from nudgeflow.envs import base

    return getattr(base, name)
