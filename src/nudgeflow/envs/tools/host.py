"""The process that holds the classes of tools. It forks once for each episode, so one that hangs can be killed."""

import asyncio
import inspect
import json
import os
import resource
import select
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from nudgeflow.config.environment import BUILTIN_TOOLS, ToolsEnvironment
from nudgeflow.config.rewards import RewardSettings
from nudgeflow.errors import InputError
from nudgeflow.rewards.base import is_outage
from nudgeflow.system.plugins import load_plugin

NOT_TOOLS = ("reset", "get_reward", "close")


def main(listener: socket.socket) -> None:
    """The first line of standard input has the settings. When that input ends, so does every episode."""
    signal.signal(signal.SIGTERM, lambda *_: None)  # training still needs its tools for the step that it then saves
    given = json.loads(sys.stdin.buffer.readline())
    settings, rewards = ToolsEnvironment(**given["environment"]), RewardSettings(**given["rewards"])
    with suppress(Exception):  # the first episode imports them again, and reports the error
        _makers(settings, rewards)
    children: set[int] = set()
    while sys.stdin not in (ready := select.select([listener, sys.stdin], [], [], 1)[0]):
        if ready:
            with listener.accept()[0] as connection:
                if not (child := os.fork()):
                    try:
                        os.setsid()
                        _serve(connection, Episode(settings, rewards))
                    finally:
                        os.killpg(0, signal.SIGKILL)  # with whatever its tools started
                children.add(child)
        while children and (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
            _end(ended.si_pid)
            children.discard(ended.si_pid)
    for child in children:
        _end(child)


class Episode:
    def __init__(self, settings: ToolsEnvironment, rewards: RewardSettings) -> None:
        self.settings, self.rewards, self.runner = settings, rewards, asyncio.Runner()
        self.objects: list[Any] = []

    def describe(self) -> list[dict[str, Any]]:
        from transformers.utils import get_json_schema

        schemas = []
        for maker in _makers(self.settings, self.rewards):
            for name, function in _tools(maker.func).items():
                try:
                    schemas.append(get_json_schema(function.__get__(object())))
                except Exception as error:
                    raise InputError(
                        f"The tool {maker.func.__name__}.{name} cannot be described to the model: {error}. Give it "
                        "type hints and a docstring with `Args:`, or begin its name with _."
                    ) from error
        names = [each["function"]["name"] for each in schemas]
        if not names or len(set(names)) < len(names):
            raise InputError(f"environment.tools must have tools of different names, but has {names}.")
        return schemas

    def reset(self, row: dict[str, Any], seed: int) -> str:
        if not self.settings.plugins:  # a class of the user's may load a model
            resource.setrlimit(
                resource.RLIMIT_DATA, (self.rewards.memory_mb << 20, resource.getrlimit(resource.RLIMIT_DATA)[1])
            )
        self.objects = [maker() for maker in _makers(self.settings, self.rewards)]
        resets = [each.reset for each in self.objects if hasattr(each, "reset")]
        return "\n\n".join(
            str(text) for reset in resets if (text := self._run(reset, row | {"seed": seed}, only_known=True))
        )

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
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)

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


def _serve(connection: socket.socket, episode: Episode) -> None:
    with connection.makefile("rwb") as channel:

        def send(**reply: Any) -> None:
            channel.write(json.dumps(reply).encode() + b"\n")
            channel.flush()

        send(result=os.getpid())
        for method, *arguments in map(json.loads, channel):
            try:
                send(result=getattr(episode, method)(*arguments))
            except InputError as error:
                send(refusal=str(error))
            except Exception as error:
                send(failure=f"{method} raised {error!r}")


def _makers(settings: ToolsEnvironment, rewards: RewardSettings) -> list[partial[Any]]:
    from nudgeflow.envs.tools import builtin

    ours: list[partial[Any]] = [
        partial(builtin.Calculator),
        partial(builtin.Python, rewards),
        partial(builtin.Sql, rewards),
    ]
    known = dict(zip(BUILTIN_TOOLS, ours, strict=True))
    return [known.get(name) or partial(load_plugin(name), **settings.options) for name in settings.tools]


def _tools(owner: Any) -> dict[str, Any]:
    methods = inspect.getmembers(owner, inspect.isfunction)
    return {name: each for name, each in methods if not name.startswith("_") and name not in NOT_TOOLS}


def _end(child: int) -> None:
    """Its process group outlives it if it crashed."""
    with suppress(ProcessLookupError):
        os.killpg(child, signal.SIGKILL)
    with suppress(ProcessLookupError):
        os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
