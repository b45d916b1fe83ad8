"""Makes a Gymnasium environment, and finds its image, its instruction and the shape of its actions."""

import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from nudgeflow.config.environment import GymEnvironment
from nudgeflow.system.errors import InputError
from nudgeflow.system.extras import import_extra
from nudgeflow.system.plugins import load_plugin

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
