"""Whom to tell how a run ended."""

from typing import Literal

from nudgeflow.config.base import Section

Event = Literal["failed", "promoted", "awaiting", "kept"]


class NotifySettings(Section):
    webhook_variable: str = "NUDGEFLOW_WEBHOOK_URL"
    """The environment variable that holds the webhook's URL, which is a secret. While it is unset, nobody is told."""
    events: list[Event] = ["failed", "promoted", "awaiting"]
    """What is worth a message. `awaiting` is a model that passed the gate and waits for approval."""
