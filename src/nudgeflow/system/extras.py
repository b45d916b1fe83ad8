"""Imports a package that only some features need, and names the extra that brings it."""

from importlib import import_module
from typing import Any

from nudgeflow.system.errors import InputError


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(f"{purpose} needs {module} ({error}). Run: pip install 'nudgeflow[{extra}]'") from error
