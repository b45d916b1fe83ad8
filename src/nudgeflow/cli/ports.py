"""What the commands that start servers share."""

import socket
from contextlib import suppress

import httpx

from nudgeflow.errors import InputError

LOOPBACK = "127.0.0.1"


def free_port(chosen: int | None, usual: int, host: str = LOOPBACK) -> int:
    """The chosen one, or else the usual one, or else any."""
    for port in [chosen] if chosen else [usual, 0]:
        with suppress(OSError, OverflowError), socket.create_server((host, port)) as probe:
            return int(probe.getsockname()[1])
    raise InputError(f"Cannot listen on port {chosen or usual} of {host}. Choose another, or leave the option out.")


def answers(address: str) -> bool:
    try:
        return httpx.get(address, trust_env=False).is_success
    except httpx.HTTPError:
        return False
