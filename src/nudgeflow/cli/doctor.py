"""`nudgeflow doctor`."""

from typing import Any


def add_commands(commands: Any) -> None:
    pass
