"""`--set` values as flow parameters. Prefect stores and shows those, so one that holds a secret is masked."""

from collections.abc import Sequence

from pydantic import SecretStr

from nudgeflow.redaction import redact

Override = str | SecretStr


def conceal(overrides: Sequence[str]) -> list[Override]:
    return [override if redact(override) == override else SecretStr(override) for override in overrides]


def reveal(overrides: Sequence[Override]) -> list[str]:
    return [each.get_secret_value() if isinstance(each, SecretStr) else each for each in overrides]
