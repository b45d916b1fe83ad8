"""`--set` values as flow parameters. Prefect stores and shows those, so one that holds a secret is masked."""

from collections.abc import Sequence

from pydantic import SecretStr

from nudgeflow.system.redaction import holds_secret

Override = str | SecretStr


def conceal(overrides: Sequence[str]) -> list[Override]:
    return [SecretStr(override) if holds_secret(override) else override for override in overrides]


def reveal(overrides: Sequence[Override]) -> list[str]:
    return [each.get_secret_value() if isinstance(each, SecretStr) else each for each in overrides]
