"""Keeps secrets out of what is stored or printed."""

import json
import logging
import os
import re
import sys
import traceback
from typing import Any

MASK = "***"
SHORTEST_SECRET = 8  # masking a shorter value would garble ordinary words

_VALUE = r"""[^\s"'\\&]+"""
_OPTION = r"(?:\w+[_-])?(?:(?:api|access|auth|bearer|hf|private|secret)[_-]?(?:key|token)|password|secret)|token"
# Over HTTP a user name alone may be a token. Elsewhere, as in ssh://git@host, it is no secret.
_USER_INFO = re.compile(r'(?:(?<=http://)|(?<=https://)|(?<=://)(?=[^/\s"@]*:))[^/\s"]*@')
# In each, the first group is what leads up to the secret.
_SECRETS = [
    re.compile(rf"([?&][\w.-]*(?:token|key|secret|password|pwd|sig|signature|credential|auth|jwt)=){_VALUE}", re.I),
    re.compile(rf"((?<![\w-])(?:--)?(?:{_OPTION})=){_VALUE}", re.I),
    re.compile(rf'("(?:{_OPTION}|authorization)":\s*")(?:[^"\\]|\\.)+(?=")', re.I),
    re.compile(rf'("--(?:{_OPTION})",\s*")(?:[^"\\]|\\.)+(?=")', re.I),
]
_YAML_SECRET = re.compile(rf"""(?<![\w-])(?:(?:{_OPTION}|authorization)["']?\s*:|--(?:{_OPTION})["']?\s*,)""", re.I)
_HOLDS_PASSWORDS = re.compile(rf"url|repo|arguments|authorization|{_OPTION}", re.I)
_SECRET_VARIABLE = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD|AUTH_STRING|WEBHOOK_URL)$")


def without_credentials(text: str) -> str:
    """Drops `user:password@` from URLs, and masks the values of options and query parameters named like secrets.

    JSON stays JSON.
    """
    text = _USER_INFO.sub("", text)
    for pattern in _SECRETS:
        text = pattern.sub(rf"\g<1>{MASK}", text)
    return text


def public(value: Any) -> Any:
    """A JSON value without its credentials."""
    return json.loads(without_credentials(json.dumps(value, default=str)))


def without_passwords(value: Any) -> Any:
    """Settings with only their addresses, command lines and passwords masked. Other text may shape a model."""
    if isinstance(value, list):
        return list(map(without_passwords, value))
    if isinstance(value, dict):
        masked = public({key: item for key, item in value.items() if _HOLDS_PASSWORDS.fullmatch(str(key))})
        return {key: masked[key] if key in masked else without_passwords(item) for key, item in value.items()}
    return value


def redact(message: str) -> str:
    """Also masks the secrets in the environment, wherever in the message they stand."""
    secrets = [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            message = message.replace(secret, MASK)
    return without_credentials(message)


def holds_secret(text: str) -> bool:
    """Also when it is YAML, as in `{api_key: …}`. Messages are not masked so, since prose has colons too."""
    return redact(text) != text or bool(_YAML_SECRET.search(text))


def redact_logs() -> None:
    """From now on, mask secrets in every library's log records, and in the traceback of an uncaught error."""
    logging.setLogRecordFactory(_RedactedRecord)
    sys.excepthook = lambda kind, error, trace: print_traceback(error)


def print_traceback(error: BaseException) -> None:
    print(_traceback(error), file=sys.stderr, flush=True)


def _traceback(error: BaseException) -> str:
    return redact("".join(traceback.format_exception(error)).rstrip())


class _RedactedRecord(logging.LogRecord):
    def getMessage(self) -> str:
        if self.exc_info and self.exc_info[1] and not self.exc_text:  # formatters ask for the message first
            self.exc_text = _traceback(self.exc_info[1])
        return redact(super().getMessage())
