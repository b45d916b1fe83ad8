"""Tools behind an OpenEnv server. Each episode has a WebSocket of its own, since the HTTP routes keep no state."""

import asyncio
import json
from contextlib import AsyncExitStack, suppress
from typing import Any

import aiohttp

from nudgeflow.config.environment import ToolsEnvironment
from nudgeflow.envs.tools import Dropped, Reply
from nudgeflow.rewards.base import GraderOutageError
from nudgeflow.system.batching import run_together

ACT = "act"  # the one tool of a server that lists none: its arguments are the server's action
OUTAGE_CODES = ("CAPACITY_REACHED", "FACTORY_ERROR", "SESSION_ERROR")


class OpenEnvToolbox:
    def __init__(self, settings: ToolsEnvironment) -> None:
        self.settings, self.lists_tools = settings, False
        try:
            [self.schemas] = run_together([self._describe()])
        except (Dropped, aiohttp.ClientError, KeyError, TimeoutError) as error:
            raise GraderOutageError(
                f"There is no OpenEnv server at {settings.url}: {error}. Check environment.url."
            ) from error

    def session(self) -> "OpenEnvSession":
        return OpenEnvSession(self.settings, self.lists_tools)

    def close(self) -> None: ...

    async def _describe(self) -> list[dict[str, Any]]:
        session = self.session()
        try:
            await session.reset({}, 0)
            listed = (await session.ask("step", {"type": "list_tools"})).get("observation", {}).get("tools")
            if listed:
                self.lists_tools = True
                return [_schema(each["name"], each["description"], each["input_schema"]) for each in listed]
            async with session.http.get(f"{session.url}/schema", raise_for_status=True) as response:
                action = (await response.json())["action"]
            action["properties"].pop("metadata", None)
            return [_schema(ACT, action.pop("description", "Acts in the environment."), action)]
        finally:
            await session.close()


class OpenEnvSession:
    def __init__(self, settings: ToolsEnvironment, lists_tools: bool) -> None:
        self.settings, self.lists_tools, self.url = settings, lists_tools, str(settings.url).rstrip("/")
        self._resources, self._was_rewarded = AsyncExitStack(), False
        self._socket: Any = None

    async def reset(self, row: dict[str, Any], seed: int) -> str | None:
        """The server is given the row's own columns, but never its gold."""
        columns = {name: value for name, value in row.items() if name not in ("answer", "prompt")}
        reply = await self.ask("reset", {"seed": seed} | columns | self.settings.options)
        if "observation" not in reply:
            raise Dropped(f"reset failed: {reply.get('message')}")
        return _text(reply["observation"])

    async def call(self, name: str, arguments: dict[str, Any]) -> Reply:
        action = {"type": "call_tool", "tool_name": name, "arguments": arguments} if self.lists_tools else arguments
        if (seen := (reply := await self.ask("step", action)).get("observation")) is None:
            return Reply(f"Error: {reply.get('message')}")
        self._was_rewarded |= reply.get("reward") is not None
        if self.lists_tools and (error := seen.get("error")):
            if error["error_type"] in ("transport_error", "timeout"):
                raise Dropped(error["message"])
            seen = f"Error: {error['message']}"
        elif self.lists_tools:
            seen = result.get("data", result) if isinstance(result := seen.get("result"), dict) else result
        return Reply(_text(seen), float(reply.get("reward") or 0), bool(reply.get("done")))

    async def reward(self) -> float | None:
        """A server whose one tool is its action rewards every episode, if only with nothing."""
        return 0.0 if self._was_rewarded or not self.lists_tools else None

    async def close(self) -> None:
        """It waits for the server to end the session, which frees its place for the next episode."""
        with suppress(aiohttp.ClientError, OSError):
            if self._socket is not None and not self._socket.closed:
                await self._socket.send_json({"type": "close"})
                await self._socket.receive(timeout=5)
        await self._resources.aclose()

    async def ask(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        try:
            async with asyncio.timeout(self.settings.call_seconds):
                if self._socket is None:
                    self.http = await self._resources.enter_async_context(aiohttp.ClientSession())
                    self._socket = await self._resources.enter_async_context(self.http.ws_connect(f"{self.url}/ws"))
                await self._socket.send_json({"type": kind, "data": data})
                reply = (await self._socket.receive_json())["data"]
        except (aiohttp.ClientError, OSError, TypeError, ValueError) as error:
            raise Dropped(f"the server gave no answer to {kind} ({error!r})") from error
        if reply.get("code") in OUTAGE_CODES:
            raise Dropped(f"{reply.get('message')} If the server is full, lower environment.concurrency")
        return dict(reply)


def _schema(name: str, description: str, parameters: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _text(seen: Any) -> str:
    """An observation of one field is that field."""
    if isinstance(seen, dict):
        seen = {name: value for name, value in seen.items() if name != "metadata" and value is not None}
        seen = next(iter(seen.values()), "") if len(seen) <= 1 else seen
    return seen if isinstance(seen, str) else json.dumps(seen, ensure_ascii=False)
