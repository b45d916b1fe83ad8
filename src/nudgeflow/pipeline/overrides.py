"""Loads a run's pipeline with its `--set` values, and hides any secrets in those from Prefect, which stores them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from pydantic import SecretStr

from nudgeflow.config.loading import read_params
from nudgeflow.errors import InputError
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.redaction import holds_secret
from nudgeflow.tracking.notify import report_error
from nudgeflow.workspace.repository import Workspace

Override = str | SecretStr


@contextmanager
def resolve_run(overrides: Sequence[Override], folder: str = ".") -> Iterator[Pipeline]:
    """The pipeline of the workspace that the folder is in. A failure here or in the block goes to the webhook."""
    params: dict[str, Any] = {}
    try:
        os.chdir(folder)
        workspace = Workspace.enter()
        params = read_params(workspace.params, reveal(overrides))
        yield Pipeline(workspace, params)
    except Exception as error:
        report_error(params, error)
        raise


def params_if_readable(overrides: Sequence[str]) -> dict[str, Any]:
    with suppress(InputError):
        return read_params(Workspace.enter().params, overrides)
    return {}


def conceal(overrides: Sequence[str]) -> list[Override]:
    return [SecretStr(override) if holds_secret(override) else override for override in overrides]


def reveal(overrides: Sequence[Override]) -> list[str]:
    return [each.get_secret_value() if isinstance(each, SecretStr) else each for each in overrides]
