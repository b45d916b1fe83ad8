"""What the flow and a stage's process tell each other, as two files that any executor can carry."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from nudgeflow.errors import FatalError, InputError


class ChampionMovedError(FatalError):
    """The champion is no longer the one that the gate judged against, so evaluation must be repeated."""


LASTING_ERRORS = {error.__name__: error for error in (InputError, ChampionMovedError, FatalError)}


class Request(BaseModel):
    """Fixes the settings and inputs, so that editing the workspace during a run cannot mix two pipelines."""

    params: dict[str, Any]
    finished: dict[str, str]  # the key of each earlier stage
    tags: dict[str, str]


class Reply(BaseModel):
    """The key of the output, or a failure that a retry cannot mend. After any other failure there is no reply."""

    key: str = ""
    error: str = ""  # one of LASTING_ERRORS
    message: str = ""

    @classmethod
    def failure(cls, error: Exception) -> "Reply":
        kind = next(name for name, lasting in LASTING_ERRORS.items() if isinstance(error, lasting))
        return cls(error=kind, message=str(error))


def reply_path(request: Path) -> Path:
    return request.with_name("reply.json")
