"""Telling the webhook of a failure, given only the `--set` values."""

from collections.abc import Iterator
from contextlib import contextmanager

from nudgeflow.pipeline.overrides import params_if_readable
from nudgeflow.tracking.notify import report_error, report_failure


def notify_failure(overrides: list[str], cause: str) -> None:
    report_failure(params_if_readable(overrides), cause)


@contextmanager
def notifying_failure(overrides: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        report_error(params_if_readable(overrides), error)
        raise
