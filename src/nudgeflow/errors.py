"""The failures that a retry cannot mend. Any other exception counts as transient."""

import re

from nudgeflow.redaction import redact

# Libraries in Rust and C, and DVC, pass the system's words on in errors of their own.
_NO_SPACE = re.compile(r"no space left on device|disk quota exceeded|disk is full", re.IGNORECASE)
_READ_ONLY = re.compile(r"read-only file system|readonly database", re.IGNORECASE)


class _RedactedError(Exception):
    """Its message may quote a setting or a library, and goes to terminals, Prefect, MLflow and the webhook."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class InputError(_RedactedError):
    """Bad settings or data. The message names the file, row or key, and the remedy. Exit status 2."""


class FatalError(_RedactedError):
    """A failure that would recur on every attempt, such as a non-finite loss. Exit status 1."""


def refused_access(error: BaseException | None) -> str | None:
    """A sentence with the remedy, if a read-only disk or a file's permissions lie behind the error."""
    while error is not None:
        denied = isinstance(error, PermissionError) and error.filename
        if denied or (not isinstance(error, _RedactedError) and _READ_ONLY.search(str(error))):
            cause = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
            remedy = "Give this user the right to write to the workspace; the same command then resumes."
            return redact(f"{str(cause).splitlines()[0].rstrip('.')}. {remedy}")
        error = error.__cause__ or error.__context__
    return None


def disk_was_full(error: BaseException | None) -> bool:
    """Whether a lack of space lies behind the error, whatever it has been turned into since."""
    while error is not None:
        if not isinstance(error, _RedactedError) and _NO_SPACE.search(str(error)):  # ours may quote a user's data
            return True
        error = error.__cause__ or error.__context__
    return False
