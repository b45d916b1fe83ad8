"""The failures that a retry cannot mend. Any other exception counts as transient."""

import re

from nudgeflow.system.redaction import redact

# Libraries in Rust and C, and DVC, pass the system's words on in errors of their own.
_NO_SPACE = re.compile(r"no space left on device|disk quota exceeded|disk is full", re.IGNORECASE)


class _RedactedError(Exception):
    """Its message may quote a setting or a library, and goes to terminals, Prefect, MLflow and the webhook."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class InputError(_RedactedError):
    """Bad settings or data. The message names the file, row or key, and the remedy. Exit status 2."""


class FatalError(_RedactedError):
    """A failure that would recur on every attempt, such as a non-finite loss. Exit status 1."""


def disk_was_full(error: BaseException | None) -> bool:
    """Whether a lack of space lies behind the error, whatever it has been turned into since."""
    while error is not None:
        if not isinstance(error, _RedactedError) and _NO_SPACE.search(str(error)):  # ours may quote a user's data
            return True
        error = error.__cause__ or error.__context__
    return False
