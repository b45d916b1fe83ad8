"""Tools that are Python classes. Each episode's run in a process of their own, forked by host.py."""

import asyncio
import json
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from typing import Any

from nudgeflow.config.environment import ToolsEnvironment
from nudgeflow.config.rewards import RewardSettings
from nudgeflow.envs.tools.episode import Dropped, Reply
from nudgeflow.errors import InputError
from nudgeflow.rewards.pool import START_SECONDS
from nudgeflow.rewards.sandbox import Sandbox
from nudgeflow.system.batching import run_together

LONGEST_REPLY = 2**27  # bytes


class HostedToolbox:
    def __init__(self, settings: ToolsEnvironment, rewards: RewardSettings) -> None:
        if "python" in settings.tools:
            Sandbox(rewards)  # it says what is missing
        if "sql" in settings.tools and not rewards.database:
            raise InputError("The sql tool needs a database. Set rewards.database.")
        self.settings, self._folder = settings, tempfile.TemporaryDirectory(prefix="tools-")
        self.address = f"{self._folder.name}/socket"
        with socket.create_server(self.address, family=socket.AF_UNIX, backlog=4096) as listener:
            self._host = subprocess.Popen(
                [sys.executable, "-P", "-m", "nudgeflow.envs.tools.host", str(listener.fileno())],
                pass_fds=[listener.fileno()],
                stdin=subprocess.PIPE,
                stdout=2,  # a tool's prints must not reach a command's JSON output
                env=os.environ | {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,
            )
        assert self._host.stdin
        given = {
            "environment": settings.model_dump(mode="json"),
            "rewards": rewards.model_dump(mode="json", exclude_unset=True),
        }
        self._host.stdin.write(json.dumps(given).encode() + b"\n")
        self._host.stdin.flush()
        try:
            [self.schemas] = run_together([self._describe()])
        except BaseException:
            self.close()
            raise

    def session(self) -> "HostedSession":
        return HostedSession(self.address, self.settings.call_seconds)

    def close(self) -> None:
        self._host.communicate()
        self._folder.cleanup()

    async def _describe(self) -> Any:
        session = HostedSession(self.address, START_SECONDS)
        try:
            return await session.ask("describe")
        except Dropped as error:
            raise InputError(f"environment.tools cannot be loaded: {error}. Correct the module.") from error
        finally:
            await session.close()


class HostedSession:
    def __init__(self, address: str, seconds: float) -> None:
        self._address, self._seconds, self._pid, self._is_sound = address, seconds, 0, True

    async def reset(self, row: dict[str, Any], seed: int) -> str | None:
        return str(await self.ask("reset", row, seed))

    async def call(self, name: str, arguments: dict[str, Any]) -> Reply:
        return Reply(await self.ask("call", name, arguments))

    async def reward(self) -> float | None:
        if (reward := await self.ask("reward")) is not None and not math.isfinite(reward):
            raise Dropped(f"get_reward gave {reward}")
        return None if reward is None else float(reward)

    async def close(self) -> None:
        if not self._pid:
            return
        try:
            if self._is_sound:
                with suppress(Dropped):
                    await self.ask("close")
        finally:
            if not self._reader.at_eof():  # otherwise its number may be another process's by now
                with suppress(ProcessLookupError):
                    os.killpg(self._pid, signal.SIGKILL)
            self._writer.close()

    async def ask(self, *message: Any) -> Any:
        self._is_sound = False
        try:
            async with asyncio.timeout(self._seconds):
                if not self._pid:
                    self._reader, self._writer = await asyncio.open_unix_connection(self._address, limit=LONGEST_REPLY)
                    self._pid = json.loads(await self._reader.readline())["result"]
                self._writer.write(json.dumps(message).encode() + b"\n")
                reply = json.loads(await self._reader.readline())
        except TimeoutError as error:
            raise Dropped(f"it gave no answer to {message[0]} within {self._seconds:g} s") from error
        except (OSError, ValueError) as error:
            raise Dropped(f"its process ended during {message[0]}") from error
        self._is_sound = True
        if "refusal" in reply:
            raise InputError(reply["refusal"])
        if "failure" in reply:
            raise Dropped(reply["failure"])
        return reply["result"]
