"""Episodes in which a language model calls tools. This is what they need of any place where tools run."""

from typing import Any, NamedTuple, Protocol


class Dropped(Exception):
    """The environment was unreachable, hung or crashed. The policy is not to blame, so the episode is left out."""


class Reply(NamedTuple):
    text: str
    reward: float = 0.0
    done: bool = False


class Session(Protocol):
    """One episode's own instance of the tools. Any method but `close` may raise `Dropped`."""

    async def reset(self, row: dict[str, Any], seed: int) -> str | None:
        """Text to add to the prompt, if any."""
        ...

    async def call(self, name: str, arguments: dict[str, Any]) -> Reply: ...

    async def reward(self) -> float | None:
        """What the episode earns at its end, besides its calls' rewards. None leaves the answer to the grader."""
        ...

    async def close(self) -> None: ...


class Toolbox(Protocol):
    schemas: list[dict[str, Any]]  # in OpenAI's shape

    def session(self) -> Session: ...

    def close(self) -> None: ...
