"""Gymnasium environments, for a policy that sees one frame and an instruction at each step."""

import json
import math
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from typing import Any

import numpy as np

from nudgeflow.config.actions import ActionRange
from nudgeflow.config.environment import GymEnvironment
from nudgeflow.envs import Action, Observation, Step
from nudgeflow.errors import FatalError, InputError
from nudgeflow.models.actions import INSTRUCTION, ActionChat
from nudgeflow.models.chat import Chat
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade
from nudgeflow.system.batching import Batched
from nudgeflow.system.plugins import import_extra, load_plugin

RENDER = "render"


def make_environment(settings: GymEnvironment, options: Mapping[str, Any]) -> Any:
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):  # MuJoCo would look for a window
        os.environ.setdefault("MUJOCO_GL", "egl")
        os.environ.setdefault("EGL_PLATFORM", "surfaceless")
    gymnasium, given = import_extra("gymnasium", "actions", "An action policy"), settings.options | dict(options)
    try:
        if settings.factory:
            return load_plugin(settings.factory)(**given)
        env = gymnasium.make(settings.id, **given)
        if _image_key(settings, env.observation_space) == RENDER and env.render_mode != "rgb_array":
            env.close()
            env = gymnasium.make(settings.id, **given | {"render_mode": "rgb_array"})
        return env
    except (gymnasium.error.Error, ModuleNotFoundError, TypeError) as error:
        raise InputError(
            f"Cannot make the environment {settings.id or settings.factory} with {given}: {error} "
            "Correct the `environment` settings, or install its package."
        ) from error


def action_shape(env: Any) -> tuple[int | None, int]:
    """The number of discrete actions, or else of continuous dimensions."""
    space, kind = env.action_space, type(env.action_space).__name__
    if kind not in ("Discrete", "Box"):
        raise InputError(f"The environment's actions are a {kind}. Wrap it so that they are Discrete or a Box.")
    return (int(space.n), 0) if kind == "Discrete" else (None, int(np.prod(space.shape)))


def image_of(settings: GymEnvironment, env: Any, seen: Any) -> np.ndarray:
    key = _image_key(settings, seen)
    if key not in (None, RENDER) and not (isinstance(seen, Mapping) and key in seen):
        raise InputError(f"The observation has no {key!r}. Set environment.image to one of its keys, or to render.")
    pixels = np.array(env.render() if key == RENDER else seen if key is None else seen[key])
    if not _is_image(pixels):
        raise InputError(
            f"The environment's image is {pixels.dtype} of shape {pixels.shape}, and not bytes of (height, width, 3). "
            "Set environment.image, or give the environment `render_mode: rgb_array` in its options."
        )
    return pixels


def instruction_of(settings: GymEnvironment, seen: Any, info: Mapping[str, Any]) -> str:
    if settings.instruction is not None:
        return settings.instruction
    for source in (seen, info) if isinstance(seen, Mapping) else (info,):
        for key in ("instruction", "mission"):
            if isinstance(source.get(key), str):
                return str(source[key])
    raise InputError("The environment gives no `instruction` or `mission`. Set environment.instruction.")


def _image_key(settings: GymEnvironment, seen: Any) -> str | None:
    """None if the observation is the image. A space tells as well as an observation does."""
    if settings.image:
        return settings.image
    if isinstance(seen, Mapping):
        return next((key for key in ("image", "pixels") if key in seen.keys() and _is_image(seen[key])), RENDER)  # noqa: SIM118
    return None if _is_image(seen) else RENDER


def _is_image(value: Any) -> bool:
    return tuple(getattr(value, "shape", None) or ())[2:] == (3,) and value.dtype == np.uint8


class GymEnvs:
    """Makes episodes, which borrow its instances of the environment. With `scoring`, success is the only reward."""

    def __init__(self, settings: GymEnvironment, scoring: bool = False) -> None:
        self.settings, self.scoring, self.concurrency = settings, scoring, settings.concurrency
        self._idle: dict[str, list[Any]] = defaultdict(list)
        # On the collector's own thread, as a simulator's OpenGL context belongs to the thread that made it.
        self.run = Batched(_run_all)

    def __call__(self, chat: Chat) -> "GymEpisode":
        if not isinstance(chat, ActionChat):
            raise InputError(f"{chat.name} is not an action policy, so it cannot act in a Gymnasium environment.")
        return GymEpisode(self, chat)

    def borrow(self, options: Mapping[str, Any], actions: ActionRange) -> tuple[Any, list[Any]]:
        """An instance, and the list to put it back on."""
        idle = self._idle[json.dumps(options, sort_keys=True)]
        for other in (each for each in self._idle.values() if each is not idle and not idle):
            while other:  # those of the set before
                other.pop().close()
        env = idle.pop() if idle else make_environment(self.settings, options)
        if (shape := action_shape(env)) != (actions.discrete, len(actions.low)):
            wanted = f"{shape[0]} discrete actions" if shape[0] else f"{shape[1]} numbers"
            raise InputError(f"The environment takes {wanted}, but the model gives {actions.describe()}.")
        return env, idle

    def close(self) -> None:
        for env in (env for idle in self._idle.values() for env in idle):
            env.close()
        self._idle.clear()


class GymEpisode:
    def __init__(self, envs: GymEnvs, chat: ActionChat) -> None:
        self.envs, self.chat, self.settings = envs, chat, envs.settings
        self.env: Any = None
        self.steps, self.earned, self.succeeded = 0, 0.0, False

    async def reset(self, problem: Problem, seed: int) -> Observation:
        """A problem's own seed fixes its episode, so that it can be met again."""
        observation: Observation = await self.envs.run(lambda: self._reset(problem.columns, seed))
        return observation

    async def step(self, action: Action) -> Step:
        step: Step = await self.envs.run(lambda: self._step(action))
        return step

    def close(self) -> None:
        if self.env is not None:
            self.idle.append(self.env)

    def _reset(self, problem: Mapping[str, Any], seed: int) -> Observation:
        self.env, self.idle = self.envs.borrow(problem.get("options", {}), self.chat.codec)
        self.wording = problem.get("wording") or INSTRUCTION
        return self._observe(*self.env.reset(seed=problem.get("seed", seed)))

    def _step(self, action: Action) -> Step:
        space, reward = self.env.action_space, 0.0
        for each in self.chat.actions(action.tokens):
            if self.chat.codec.discrete:
                each += int(space.start)
            else:
                each = np.clip(np.reshape(each, space.shape), space.low, space.high).astype(space.dtype)
            seen, earned, terminated, truncated, info = self.env.step(each)
            self.steps, reward = self.steps + 1, reward + float(earned)
            told = info.get("success", info.get("is_success"))
            self.succeeded |= bool(terminated and self.earned + reward > 0 if told is None else told)
            truncated = bool(truncated or self.steps >= self.settings.max_steps) and not terminated
            if terminated or truncated:
                break
        if not math.isfinite(reward):
            raise FatalError(f"The environment gave a reward of {reward} at step {self.steps}. Correct it.")
        self.earned += reward
        if self.envs.scoring:
            reward = float(self.succeeded and (terminated or truncated))
        grade = Grade("correct" if self.succeeded else "wrong", reward)
        return Step(grade, self._observe(seen, info), truncated, ended=bool(terminated))

    def _observe(self, seen: Any, info: Mapping[str, Any]) -> Observation:
        instruction = self.wording.replace(INSTRUCTION, instruction_of(self.settings, seen, info))
        return Observation(*self.chat.observe(instruction, image_of(self.settings, self.env, seen)))


def _run_all(calls: list[Callable[[], Any]]) -> list[Any]:
    with redirect_stdout(sys.stderr):  # some environments print
        return [call() for call in calls]
