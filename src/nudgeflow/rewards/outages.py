"""Tells a service that is away from a response that broke its grader."""

from typing import Any

# By name, since a grader may use any client: the standard library, requests, httpx, aiohttp or a provider's own.
TRANSPORT_ERRORS = {
    "ConnectionError",
    "TimeoutError",
    "gaierror",
    "URLError",
    "IncompleteRead",
    "Timeout",
    "TransportError",
    "ClientConnectionError",
    "APIConnectionError",
}
BAD_REQUEST = (400, 413, 422)  # the service is there, and refuses this very response


class GraderOutageError(RuntimeError):
    """A grader was away for too many responses. Unlike a broken one, it may be back when the stage is retried."""


def is_outage(error: BaseException | None) -> bool:
    """Whether a failed connection, a wait or a failing service lies behind the error."""
    while error is not None:
        if (status := _http_status(error)) is not None:
            return status not in BAD_REQUEST
        if any(kind.__name__ in TRANSPORT_ERRORS for kind in type(error).__mro__):
            return True
        error = error.__cause__ or error.__context__
    return False


def _http_status(error: Any) -> int | None:
    holders = (error, getattr(error, "response", None))
    found = (getattr(holder, name, None) for holder in holders for name in ("status_code", "status"))
    return next((status for status in found if isinstance(status, int) and 400 <= status < 600), None)
