"""Hashes the code that a stage runs, found by following imports in the source without running any."""

import re
from collections.abc import Iterator
from pathlib import Path

from nudgeflow.system.files import digest_file, digest_value

PACKAGE = Path(__file__).parents[1]
# These hand a stage its settings and record its work, but do not shape its output. Through them every stage
# would depend on all the code.
PLUMBING = {"config.loading", "config.settings", "workspace.repository"}
PLUMBING |= {"pipeline.code", "pipeline.context", "pipeline.store"}
RUN_AS_A_WHOLE = {PACKAGE / "rewards" / "guest"}  # mounted in the sandbox, where its files start each other

# Patterns rather than syntax trees: they also find the workers that are named in strings, and are far quicker.
FROM_IMPORT = re.compile(r"from nudgeflow([\w.]*) import (\([^)]*\)|.*)")
DOTTED_NAME = re.compile(r"\bnudgeflow\.([\w.]+)")
SIBLING_FILE = re.compile(r'with_name\("(\w+\.py)"\)')


def code_digest(module: str) -> str:
    return digest_value({path.relative_to(PACKAGE).as_posix(): digest_file(path) for path in source_files(module)})


def source_files(module: str) -> set[Path]:
    found: set[Path] = set()
    pending = _locate(module.removeprefix("nudgeflow."))
    while pending:
        if (path := pending.pop()) not in found:
            found.add(path)
            pending += _used_by(path)
    return found


def _used_by(path: Path) -> Iterator[Path]:
    source = path.read_text(encoding="utf-8")
    modules = set(DOTTED_NAME.findall(source))
    for package, names in FROM_IMPORT.findall(source):
        modules.update(f"{package}.{name}".lstrip(".") for name in re.findall(r"\w+", names))
    for module in modules - PLUMBING:
        yield from _locate(module)
    yield from map(path.with_name, SIBLING_FILE.findall(source))
    if path.parent in RUN_AS_A_WHOLE:
        yield from path.parent.glob("*.py")


def _locate(module: str) -> list[Path]:
    stem = module.replace(".", "/")
    return [path for path in (PACKAGE / f"{stem}.py", PACKAGE / stem / "__init__.py") if path.is_file()]
