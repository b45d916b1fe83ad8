"""What the flow and a stage's process tell each other, as files that any executor can carry."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from nudgeflow.errors import FatalError, InputError, disk_was_full, refused_access
from nudgeflow.redaction import public, redact

SECRETS_VARIABLE = "NUDGEFLOW_SECRET_SETTINGS"


class ChampionMovedError(FatalError):
    """The champion is no longer the one that the gate compared with, so evaluation must be repeated."""


LASTING_ERRORS = {error.__name__: error for error in (InputError, ChampionMovedError, FatalError)}


class StageRequest(BaseModel):
    """Fixes the settings and inputs, so that editing the workspace during a run cannot mix two pipelines."""

    params: dict[str, Any]  # without credentials
    withheld: list[str] = []  # the sections that had some, and so come through the environment
    finished: dict[str, str]  # the key of each earlier stage
    tags: dict[str, str]

    def whole_params(self) -> dict[str, Any]:
        secret = json.loads(os.environ.pop(SECRETS_VARIABLE, "{}"))  # graders and engines have no use for it
        if missing := [name for name in self.withheld if name not in secret]:
            raise InputError(
                f"The settings under `{missing[0]}` hold a password or token, and those are not sent to workers. "
                "Take it out, and give it to the workers in their environment or git's credential store."
            )
        return self.params | secret


class Reply(BaseModel):
    """The key of the output, or the cause of a failure. A stage that is killed leaves no reply."""

    key: str = ""
    error: str = ""  # one of LASTING_ERRORS, if a retry cannot help
    message: str = ""

    @classmethod
    def failure(cls, error: Exception) -> "Reply":
        if disk_was_full(error):
            free = shutil.disk_usage(".").free >> 20
            return cls(message=f"a disk is full ({Path.cwd()} has {free:,} MiB free). `nudgeflow gc` may make room.")
        for name, lasting in LASTING_ERRORS.items():
            if isinstance(error, lasting):
                return cls(error=name, message=str(error))
        return cls(message=refused_access(error) or redact(f"{type(error).__name__}: {error}"))


def secret_sections(params: dict[str, Any]) -> dict[str, Any]:
    plain = json.loads(json.dumps(params, default=str))
    return {name: section for name, section in plain.items() if public(section) != section}


def secret_environment(params: dict[str, Any]) -> dict[str, str]:
    """What an executor adds to the stage's environment, if it can do so without storing it."""
    sections = secret_sections(params)
    return {SECRETS_VARIABLE: json.dumps(sections)} if sections else {}


def reply_path(request: Path) -> Path:
    return request.with_name("reply.json")


def heartbeat_path(request: Path) -> Path:
    return request.with_name("heartbeat")
