"""What the policy acts in. An environment shows an observation, takes an action, and gives a reward."""

from nudgeflow.envs.base import Action, Env, EnvFactory, Step
from nudgeflow.envs.graded_answer import graded_answers

__all__ = ["Action", "Env", "EnvFactory", "Step", "graded_answers"]
