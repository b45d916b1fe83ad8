"""Hashes the code that a stage runs, found by following imports in the source without running any."""

import ast
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from nudgeflow.files import digest_file, digest_value

PACKAGE = Path(__file__).parents[1]
# These hand a stage its settings and record its work, but do not shape its output. Through them every stage
# would depend on all the code.
PLUMBING = {
    f"nudgeflow.{name}"
    for name in ("config.loading", "config.settings", "stages.code", "stages.context", "stages.store", "workspace")
}


def code_digest(module: str) -> str:
    return digest_value({path.relative_to(PACKAGE).as_posix(): digest_file(path) for path in source_files(module)})


def source_files(module: str) -> set[Path]:
    found: set[Path] = set()
    pending = list(_locate(module))
    while pending:
        if (path := pending.pop()) not in found:
            found.add(path)
            pending += _used_by(path)
    return found


@cache
def _used_by(path: Path) -> list[Path]:
    used: list[Path] = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = path.relative_to(PACKAGE.parent).parts[: -node.level] if node.level else ()
            module = ".".join(filter(None, [*package, node.module]))
            names = [module, *(f"{module}.{alias.name}" for alias in node.names)]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            # Workers and lazily loaded parts are named in strings: as a module, or as a file beside this one.
            names = [node.value.partition(":")[0]]
            if node.value.endswith(".py") and node.value[:-3].isidentifier() and path.with_name(node.value).is_file():
                used.append(path.with_name(node.value))
        else:
            continue
        used += [file for name in names if name not in PLUMBING for file in _locate(name)]
    return used


def _locate(module: str) -> Iterator[Path]:
    package, *parts = module.split(".")
    if package == PACKAGE.name and parts and all(part.isidentifier() for part in parts):
        stem = PACKAGE.joinpath(*parts)
        yield from (path for path in (stem.with_suffix(".py"), stem / "__init__.py") if path.is_file())
