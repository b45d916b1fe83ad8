"""Tools that are Python classes. Each episode has its own instances, in its own child of a fork server.

The server imports this module, so it must not import torch: that would make every fork slow and large.
"""

import asyncio
import inspect
import json
import math
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any

from nudgeflow.config.environment import BUILTIN_TOOLS, ToolsEnvironment
from nudgeflow.config.rewards import RewardSettings
from nudgeflow.envs.tools import Dropped, Reply
from nudgeflow.envs.tools.builtin import Calculator, Python, Sql
from nudgeflow.errors import InputError
from nudgeflow.rewards.base import is_outage
from nudgeflow.rewards.sandbox import Sandbox
from nudgeflow.rewards.worker import START_SECONDS, CallError, Child, ForkServer
from nudgeflow.system.plugins import load_plugin

NOT_TOOLS = ("reset", "get_reward", "close")


class HostedToolbox:
    def __init__(self, settings: ToolsEnvironment, rewards: RewardSettings) -> None:
        if "python" in settings.tools:
            Sandbox(rewards)  # raises now if the sandbox cannot start
        if "sql" in settings.tools and not rewards.database:
            raise InputError("The sql tool needs a database. Set rewards.database.")
        self._seconds = settings.call_seconds
        self._memory_mb = None if settings.plugins else rewards.memory_mb  # a user's class may load a model
        self._server = ForkServer()
        try:
            self.schemas = self._load(settings, rewards)
        except BaseException:
            self.close()
            raise

    def session(self) -> "HostedSession":
        return HostedSession(partial(self._server.fork, self._memory_mb), self._seconds)

    def close(self) -> None:
        self._server.close()

    def _load(self, settings: ToolsEnvironment, rewards: RewardSettings) -> list[dict[str, Any]]:
        try:
            self._server.load(partial(Tools, settings, rewards))
            with closing(self._server.fork()) as child:  # describing imports transformers, which the server must not
                return child.call("describe", seconds=START_SECONDS)
        except (CallError, OSError) as error:
            raise InputError(f"environment.tools cannot be loaded: {error}. Correct the module.") from error


class HostedSession:
    def __init__(self, fork: Callable[[], Child], seconds: float) -> None:
        self._fork, self._seconds = fork, seconds
        self._child: Child | None = None
        self._is_idle = False  # whether the child has answered every call

    async def reset(self, row: dict[str, Any], seed: int) -> str | None:
        return await self._ask("reset", row, seed)

    async def call(self, name: str, arguments: dict[str, Any]) -> Reply:
        return Reply(await self._ask("call", name, arguments))

    async def reward(self) -> float | None:
        if (reward := await self._ask("reward")) is not None and not math.isfinite(reward):
            raise Dropped(f"get_reward gave {reward}")
        return reward

    async def close(self) -> None:
        if self._child:
            with closing(self._child), suppress(Dropped):
                if self._is_idle:
                    await self._ask("close")

    async def _ask(self, method: str, *arguments: Any) -> Any:
        self._is_idle = False
        try:
            self._child = self._child or self._fork()
            result = await self._child.call_async(method, *arguments, seconds=self._seconds)
        except TimeoutError as error:
            raise Dropped(f"it gave no answer to {method} within {self._seconds:g} s") from error
        except OSError as error:
            raise Dropped(f"its process ended during {method}") from error
        except CallError as error:
            self._is_idle = True
            raise Dropped(f"{method} raised {error}") from error
        except InputError:
            self._is_idle = True
            raise
        self._is_idle = True
        return result


class Tools:
    """The tools' classes, as the fork server holds them. `reset` makes the instances, in an episode's child."""

    def __init__(self, settings: ToolsEnvironment, rewards: RewardSettings) -> None:
        ours: list[partial[Any]] = [partial(Calculator), partial(Python, rewards), partial(Sql, rewards)]
        builtin = dict(zip(BUILTIN_TOOLS, ours, strict=True))
        self.classes = [builtin.get(name) or partial(load_plugin(name), **settings.options) for name in settings.tools]
        self.objects: list[Any] = []
        self.runner = asyncio.Runner()

    def describe(self) -> list[dict[str, Any]]:
        from transformers.utils import get_json_schema

        schemas = []
        for owner in (each.func for each in self.classes):
            for name, function in _tools(owner).items():
                try:
                    schemas.append(get_json_schema(function.__get__(object())))
                except Exception as error:
                    raise InputError(
                        f"The tool {owner.__name__}.{name} cannot be described to the model: {error}. Give it "
                        "type hints and a docstring with `Args:`, or begin its name with _."
                    ) from error
        names = [each["function"]["name"] for each in schemas]
        if not names or len(set(names)) < len(names):
            raise InputError(f"environment.tools must have tools of different names, but has {names}.")
        return json.loads(json.dumps(schemas))  # plain JSON values, whatever types the hints hold

    def reset(self, row: dict[str, Any], seed: int) -> str:
        self.objects = [make() for make in self.classes]
        resets = [each.reset for each in self.objects if hasattr(each, "reset")]
        texts = [self._run(reset, row | {"seed": seed}, only_known=True) for reset in resets]
        return "\n\n".join(str(text) for text in texts if text)

    def call(self, name: str, arguments: dict[str, Any]) -> str:
        """The model's mistakes and the tool's exceptions are text for the model to read."""
        tools = {name: getattr(each, name) for each in self.objects for name in _tools(type(each))}
        try:
            result = self._run(tools[name], arguments)
        except InputError:
            raise
        except Exception as error:
            if is_outage(error):
                raise
            return f"Error: {type(error).__name__}: {error}"
        if isinstance(result, str):
            return str.__str__(result)  # to unpickle a subclass, the trainer would have to import its module
        return json.dumps(result, ensure_ascii=False, default=str)

    def reward(self) -> float | None:
        rewards = [float(self._run(each.get_reward, {})) for each in self.objects if hasattr(each, "get_reward")]
        return sum(rewards) if rewards else None

    def close(self) -> None:
        for each in self.objects:
            if hasattr(each, "close"):
                self._run(each.close, {})

    def _run(self, method: Callable[..., Any], arguments: dict[str, Any], only_known: bool = False) -> Any:
        parameters = inspect.signature(method).parameters
        if only_known and not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        result = method(**arguments)
        return self.runner.run(result) if inspect.iscoroutine(result) else result


def _tools(owner: Any) -> dict[str, Any]:
    methods = inspect.getmembers(owner, inspect.isfunction)
    return {name: each for name, each in methods if not name.startswith("_") and name not in NOT_TOOLS}
