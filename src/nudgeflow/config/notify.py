"""Whom to tell how a run ended."""

from typing import Literal

from nudgeflow.config.base import Section

Event = Literal["failed", "promoted", "kept"]


class NotifySettings(Section):
    webhook_variable: str = "NUDGEFLOW_WEBHOOK_URL"
    """The environment variable that holds the webhook's URL, which is a secret. While it is unset, nobody is told."""
    events: list[Event] = ["failed", "promoted"]
    """What is worth a message."""
