"""What a user's plugin consists of, found by following its imports in the source without running any."""

import ast
import symtable
import sys
from dataclasses import dataclass, field
from importlib.machinery import all_suffixes
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nudgeflow.pipeline.code import code_digest, imported_names
from nudgeflow.pipeline.libraries import Versions, module_version
from nudgeflow.system.errors import InputError
from nudgeflow.system.files import digest_file, digest_value
from nudgeflow.system.plugins import add_workspace_to_path

# With one of these, a module may have names that its source does not show.
DYNAMIC_NAMES = {"__getattr__", "globals", "locals", "vars", "setattr", "exec"}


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
