"""Keeps the import paths and names of earlier releases working.

moves.toml lists what has moved. The modules beside it rebuild, on today's code, what has been replaced.
"""

import sys
import tomllib
from collections.abc import Sequence
from functools import partial, reduce, wraps
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from pkgutil import resolve_name
from types import CodeType, ModuleType
from typing import Any

_TABLES = tomllib.loads(Path(__file__).with_name("moves.toml").read_text(encoding="utf-8"))
MOVED, RENAMED, ATTRIBUTES, PARAMETERS = (_TABLES[name] for name in ("modules", "names", "attributes", "parameters"))


def todays_modules(module: str) -> set[str]:
    """Where the code is that a module's path stands for, or once did."""
    new = MOVED.get(module, module)
    return {new, *(place.partition(":")[0] for old, place in RENAMED.items() if old.startswith(f"{new}:"))}


def serve_old_paths() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package != "nudgeflow":
            return None
        if module in MOVED:
            return ModuleSpec(name, _Alias(f"nudgeflow.{MOVED[module]}"))
        if any(old.startswith(f"{module}:") for old in (*RENAMED, *ATTRIBUTES, *PARAMETERS)):
            spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None)
            spec.loader = _WithOldNames(name, spec.origin or "")
            return spec
        return None


class _Alias(Loader):
    """A module under its old path is the very same module."""

    def __init__(self, new: str) -> None:
        self.new = new

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(self.new)

    def get_code(self, name: str) -> CodeType:
        """For `python -m`, which the job templates stored on a Prefect server use."""
        return compile(f"import runpy; runpy.run_module({self.new!r}, None, '__main__', True)", name, "exec")


class _WithOldNames(SourceFileLoader):
    """A module that finds the names which have left it. If it has no file any more, those are all that it has."""

    def get_code(self, name: str) -> CodeType | None:
        return super().get_code(name) if self.path else compile("", name, "exec")

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_find_name, module.__name__)
        super().exec_module(module)
        for entry in (*ATTRIBUTES, *PARAMETERS):
            where, _, path = entry.partition(":")
            if module.__name__ == f"nudgeflow.{where}":
                *outer, name = path.split(".")
                owner = reduce(getattr, outer, module)
                lender = ATTRIBUTES.get(entry)
                setattr(
                    owner,
                    name,
                    _Lent(lender) if lender else _with_old_keywords(getattr(owner, name), PARAMETERS[entry]),
                )


class _Lent:
    """A property or method of another class, which is imported when it is first wanted."""

    def __init__(self, lender: str) -> None:
        self.lender = lender

    def __get__(self, instance: object, owner: type) -> Any:
        return resolve_name(f"nudgeflow.{self.lender}").__get__(instance, owner)


def _with_old_keywords(function: Any, names: dict[str, str]) -> Any:
    return wraps(function)(lambda *args, **kwargs: function(*args, **{names.get(k, k): v for k, v in kwargs.items()}))


def _find_name(module: str, name: str) -> Any:
    if new := RENAMED.get(f"{module.removeprefix('nudgeflow.')}:{name}"):
        return resolve_name(f"nudgeflow.{new}")
    raise AttributeError(f"module {module!r} has no attribute {name!r}")
