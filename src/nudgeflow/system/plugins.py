"""Imports by name: a user's own loss, judge or grader, and the packages that only an extra brings."""

import importlib.util
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from nudgeflow.errors import InputError

IMPORT_PATH_PATTERN = r"^[A-Za-z_][\w.]*:[A-Za-z_]\w*$"


def load_plugin(import_path: str) -> Any:
    """Import `package.module:name`, from the installed packages or the current folder."""
    plugin_file(import_path)
    module, _, name = import_path.partition(":")
    try:
        return getattr(import_module(module), name)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise InputError(f"Cannot load {import_path!r}: {error}. Correct the import path or the module.") from error


def plugin_file(import_path: str) -> Path:
    """The source file behind an import path, found without running it, or an error that says where to put it."""
    add_workspace_to_path()
    module = import_path.partition(":")[0]
    try:
        spec = importlib.util.find_spec(module)
    except ModuleNotFoundError:
        spec = None
    if spec is None or spec.origin is None:
        raise InputError(f"Cannot find the module of {import_path!r}. Install it, or put it in {Path.cwd()}.")
    return Path(spec.origin)


def add_workspace_to_path() -> None:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        remedy = f"Install nudgeflow[{extra}]: in nudgeflow's source, run `pip install '.[{extra}]'`."
        raise InputError(f"{purpose} needs {module} ({error}). {remedy}") from error
