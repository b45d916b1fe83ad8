"""Hashes the code that a stage runs, found by following imports in the source without running any."""

import ast
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

from nudgeflow.system.files import digest_file, digest_value

PACKAGE = Path(__file__).parents[1]
# These hand a stage its settings and record its work, but do not shape its output. Through them every stage
# would depend on all the code.
PLUMBING = {"config.loading", "config.settings", "workspace.repository"}
PLUMBING |= {"pipeline.code", "pipeline.context", "pipeline.store"}
RUN_AS_A_WHOLE = {PACKAGE / "rewards" / "guest"}  # mounted in the sandbox, where its files start each other


def code_digest(module: str) -> str:
    return digest_value({path.relative_to(PACKAGE).as_posix(): digest_file(path) for path in source_files(module)})


def source_files(module: str) -> set[Path]:
    found: set[Path] = set()
    pending = _locate(module.removeprefix("nudgeflow."))
    while pending:
        if (path := pending.pop()) not in found:
            found.add(path)
            pending += _used_by(path, path.read_bytes())
    return found


def imported_names(nodes: Iterable[ast.AST], within: str) -> Iterator[str]:
    """Every name that may be a module, also of `import_module("name")`. `within` is the importer's package."""
    for node in (node for node in nodes if isinstance(node, (ast.Import, ast.ImportFrom, ast.Call))):
        with suppress(ImportError):  # a relative import that leads out of the package
            match node:
                case ast.Import(names=names):
                    yield from (each.name for each in names)
                case ast.ImportFrom(module=source, names=names, level=level):
                    base = resolve_name("." * level + (source or ""), within)
                    yield from (base, *(f"{base}.{each.name}" for each in names))
                case ast.Call(
                    func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
                    args=[ast.Constant(value=str(name)), *_],
                ):
                    yield resolve_name(name, within)


@cache  # by content too, so each file is parsed once and an edit is still seen
def _used_by(path: Path, source: bytes) -> set[Path]:
    """What a file imports, and what it names in a string: a worker's module, or a script beside it."""
    nodes = list(ast.walk(ast.parse(source)))
    strings = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    within = ".".join(("nudgeflow", *path.parent.relative_to(PACKAGE).parts))
    names = [*imported_names(nodes, within), *(string.partition(":")[0] for string in strings)]
    modules = {name.removeprefix("nudgeflow.") for name in names if name.startswith("nudgeflow.")}
    siblings = [each for each in path.parent.glob("*.py") if each.name in strings or path.parent in RUN_AS_A_WHOLE]
    return {*siblings, *(file for module in modules - PLUMBING for file in _locate(module))}


def _locate(module: str) -> list[Path]:
    stem = module.replace(".", "/")
    return [path for path in (PACKAGE / f"{stem}.py", PACKAGE / stem / "__init__.py") if path.is_file()]
