"""Hashes the code that a stage runs, ours and plugins, by following imports in the source without running any."""

import ast
import symtable
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from importlib.machinery import all_suffixes
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

from nudgeflow.errors import InputError
from nudgeflow.system.files import digest_file, digest_value
from nudgeflow.system.plugins import add_workspace_to_path

PACKAGE = Path(__file__).parents[1]
# These hand a stage its settings and record its work, but do not shape its output. Through them every stage
# would depend on all the code.
PLUMBING = {"config.loading", "config.settings", "workspace.repository"}
PLUMBING |= {"pipeline.code", "pipeline.context", "pipeline.store"}
RUN_AS_A_WHOLE = {PACKAGE / "rewards" / "guest"}  # mounted in the sandbox, where its files start each other

Versions = dict[str, str | None]  # by the name that is imported; None where it is not installed

READING = ("pyarrow", "openpyxl")
VALIDATING = ("great_expectations", "pandas")
MATCHING = ("numpy", "scipy", "scikit_learn")
TOKENIZING = ("transformers", "tokenizers", "jinja2")
MODELLING = ("torch", "numpy", *TOKENIZING)
ACTING = ("gymnasium", "minigrid", "mujoco", "pillow")
GRADING = ("math_verify", "latex2sympy2_extended", "sympy")

_distributions = cache(metadata.packages_distributions)  # it reads every package's list of files

# With one of these, a module may have names that its source does not show.
DYNAMIC_NAMES = {"__getattr__", "globals", "locals", "vars", "setattr", "exec"}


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


def installed_versions(names: Iterable[str]) -> Versions:
    return {name: _version(name) for name in sorted(set(names))}


def module_version(module: str) -> str | None:
    """For an installed module, whose distribution may have another name, as `yaml` and PyYAML do."""
    return _version(module) or " ".join(map(str, installed_versions(_distributions().get(module, ())).values())) or None


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution).partition("+")[0]  # torch's +cpu and +cu128 are builds for hardware
    except (metadata.PackageNotFoundError, ValueError):
        return None


@dataclass(frozen=True)
class Module:
    name: str
    file: Path

    @property
    def package(self) -> str:
        return self.name.partition(".")[0]

    @property
    def top(self) -> Path:
        """The outermost package's folder, or the file if it is in none."""
        return [self.file, *self.file.parents][self.name.count(".") + (self.file.stem == "__init__")]

    @property
    def is_installed(self) -> bool:
        return self.top.parent.name in ("site-packages", "dist-packages")

    @property
    def is_in_workspace(self) -> bool:
        return self.top.parent.resolve() == Path.cwd()


@dataclass
class PluginCode:
    """`own` must be the same wherever the stage runs. `libraries` are whatever is installed there."""

    main: Module
    modules: list[Module] = field(default_factory=list)  # all that count by their code
    own: dict[str, str] = field(default_factory=dict)  # the plugin's package, the workspace's modules, and nudgeflow's
    installed: Versions = field(default_factory=dict)
    # By package, the modules found elsewhere, as through an editable install, whose version says nothing.
    unpackaged: dict[str, dict[str, str]] = field(default_factory=dict)

    @property
    def digest(self) -> str:
        return digest_value(self.own)

    @property
    def libraries(self) -> Versions:
        return self.installed | {package: digest_value(digests)[:12] for package, digests in self.unpackaged.items()}


def read_plugin(import_path: str) -> PluginCode:
    add_workspace_to_path()
    name = import_path.partition(":")[0]
    if (main := _find(name)) is None:
        raise InputError(f"Cannot find the module of {import_path!r}. Install it, or put it in {Path.cwd()}.")
    code, seen, pending = PluginCode(main), set(), [name]
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        package = name.partition(".")[0]
        if package == "nudgeflow":
            code.own[name] = code_digest(name)
            continue
        if package in sys.stdlib_module_names and package != main.package:
            continue
        pending.append(name.rpartition(".")[0] or name)  # importing a module runs its packages
        if (module := _find(name)) is None:
            continue
        if module.is_installed and package != main.package:
            code.installed[package] = code.installed.get(package) or module_version(package)
            continue
        is_own = package == main.package or module.is_in_workspace
        digests = code.own if is_own else code.unpackaged.setdefault(package, {})
        code.modules.append(module)
        if tree := _parse(module, must=module == main):
            digests[name] = digest_value(_structure(tree))
            pending += imported_names(
                ast.walk(tree), name if module.file.stem == "__init__" else name.rpartition(".")[0]
            )
        else:
            digests[name] = digest_file(module.file)
    return code


def check_defined(import_path: str, module: Module) -> None:
    """Refuse a name that the module's source never binds."""
    if (tree := _parse(module, must=True)) is None:
        return
    source, name = ast.unparse(tree), import_path.partition(":")[2]
    if " import *" in source or any(f"{each}(" in source for each in DYNAMIC_NAMES):
        return
    symbols = symtable.symtable(source, str(module.file), "exec").get_symbols()
    if name not in [each.get_name() for each in symbols if each.is_local() or each.is_declared_global()]:
        defined = [each.get_name() for each in symbols if each.is_namespace()]
        remedy = f"It defines: {', '.join(defined)}." if defined else "Define it, or correct the import path."
        raise InputError(f"Cannot load {import_path!r}: {module.file} has no {name!r}. {remedy}")


def _find(name: str) -> Module | None:
    """`find_spec` would import the packages above a module."""
    package, *parts = name.split(".")
    try:
        spec = find_spec(package)
    except (ImportError, ValueError):
        spec = None
    if spec is None:
        return None
    if not parts:
        return Module(name, Path(spec.origin)) if spec.origin and spec.has_location else None
    stems = [Path(folder, *parts) for folder in spec.submodule_search_locations or ()]
    files = (Path(f"{each}{end}") for stem in stems for each in (stem / "__init__", stem) for end in all_suffixes())
    return next((Module(name, file) for file in files if file.is_file()), None)


def _parse(module: Module, must: bool) -> ast.Module | None:
    """None for compiled code, and for a broken module that the plugin may never reach."""
    try:
        return ast.parse(module.file.read_bytes()) if module.file.suffix == ".py" else None
    except (SyntaxError, ValueError) as error:
        if must:
            raise InputError(
                f"Cannot load {module.file}: {str(error).replace('<unknown>, ', '')}. Correct it."
            ) from error
        return None


def _structure(node: Any) -> Any:
    """The code without comments and layout. Unlike `ast.dump`, it is the same in each version of Python."""
    if isinstance(node, list):
        return [_structure(each) for each in node]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AST):
        filled = {name: _structure(value) for name, value in ast.iter_fields(node) if value not in (None, [])}
        return [type(node).__name__, filled]
    return node
