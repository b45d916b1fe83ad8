"""Imports a package that only some features need, and names the extra that brings it."""

from importlib import import_module
from typing import Any

from nudgeflow.system.errors import InputError


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        remedy = f"Install nudgeflow[{extra}]: in nudgeflow's source, run `pip install '.[{extra}]'`."
        raise InputError(f"{purpose} needs {module} ({error}). {remedy}") from error
