"""Tells a webhook how a run ended. An unreachable webhook never fails the run."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from nudgeflow.config.pipeline import Event, NotifySettings
from nudgeflow.redaction import without_credentials

ATTEMPTS = 3
TIMEOUT_SECONDS = 10
# Chat services read these as mentions and links, and an error may quote a user's data.
PLAIN_TEXT = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def notify(settings: NotifySettings, event: Event, text: str, details: Mapping[str, Any]) -> None:
    url = os.environ.get(settings.webhook_variable, "").strip()
    if not url or event not in settings.events:
        return
    import httpx
    import tenacity

    body = {"event": event, "text": without_credentials(text).translate(PLAIN_TEXT), **details}
    retrying = tenacity.Retrying(stop=tenacity.stop_after_attempt(ATTEMPTS), wait=tenacity.wait_fixed(1), reraise=True)
    try:
        retrying(lambda: httpx.post(url, json=body, timeout=TIMEOUT_SECONDS).raise_for_status())
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        # Not the error's own message, which holds the URL.
        cause = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else type(error).__name__
        print(f"The webhook was not told ({cause}). Check {settings.webhook_variable}.", file=sys.stderr)


def notify_verdict(settings: NotifySettings, summary: Mapping[str, Any]) -> None:
    """A message for the run's own model, after one for any challenger that has passed."""
    own = summary["model"]
    passed = [each for each in summary["gate"]["challengers"] if each["outcome"] == "better"]
    for model, gate in [
        *(({"name": own["name"], "version": each["version"]}, each) for each in passed),
        (own, summary["gate"]),
    ]:
        text = f"{model['name']}, version {model['version']}. {gate['reason']}"
        event: Event = "awaiting" if gate["awaiting_approval"] else gate["decision"]
        notify(settings, event, text, {"model": model, "gate": gate})


def report_failure(params: Mapping[str, Any], cause: str) -> None:
    settings = NotifySettings()
    with suppress(ValueError):  # the settings may be what failed, so only this section has to be sound
        settings = NotifySettings.model_validate(params.get("notify", {}))
    notify(settings, "failed", f"Retraining failed. {cause}", {})


def report_error(params: Mapping[str, Any], error: Exception) -> None:
    """Reports it once, however many nested flows the error passes through."""
    if not vars(error).get("notified"):
        vars(error)["notified"] = True
        report_failure(params, str(error) or type(error).__name__)
