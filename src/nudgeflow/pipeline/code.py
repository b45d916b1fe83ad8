"""Hashes the code that a stage runs, ours and plugins alike, by following its imports without running any.

Comments and layout do not count. Docstrings do, because a tool's docstring is part of the prompt.
"""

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
MASKING = ("llguidance",)
ACTING = ("gymnasium", "minigrid", "mujoco", "pillow")
GRADING = ("math_verify", "latex2sympy2_extended", "sympy")

_distributions = cache(metadata.packages_distributions)  # it reads every package's list of files

# With one of these, a module may have names that its source does not show.
DYNAMIC_NAMES = {"__getattr__", "globals", "locals", "vars", "setattr", "exec"}


@dataclass(frozen=True)
class Source:
    """One parsed file."""

    digest: str
    imports: frozenset[str]  # every name that may be a module
    strings: frozenset[str]


@cache  # by content, so each file is parsed once and an edit is still seen
def parse_source(text: bytes, package: str) -> Source:
    """`package` is the one that relative imports start from."""
    nodes, words = _flatten(ast.parse(text))
    strings = (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    return Source(digest_value(words), frozenset(_imported_names(nodes, package)), frozenset(strings))


def _flatten(tree: ast.AST) -> tuple[list[ast.AST], list[str]]:
    """The nodes, breadth first, and words that spell them out. Unlike `ast.dump`, these are the same in each Python."""
    nodes, words = [tree], []
    for node in nodes:  # it grows as we go
        words.append(type(node).__name__)
        if isinstance(node, ast.Constant):
            words.append(ascii(node.value))
            continue
        if isinstance(node, ast.JoinedStr):  # some releases of 3.12 put empty strings into format specifications
            node.values = [each for each in node.values if not (isinstance(each, ast.Constant) and each.value == "")]
        for name in node._fields:
            value = getattr(node, name)
            for item in value if isinstance(value, list) else () if value is None else (value,):
                if isinstance(item, ast.AST):
                    nodes.append(item)
                    words.append(name)
                else:
                    words.append(f"{name}={item}")
    return nodes, words


def _imported_names(nodes: Iterable[ast.AST], package: str) -> Iterator[str]:
    for node in (node for node in nodes if isinstance(node, (ast.Import, ast.ImportFrom, ast.Call))):
        with suppress(ImportError):  # a relative import that leads out of the package
            match node:
                case ast.Import(names=names):
                    yield from (each.name for each in names)
                case ast.ImportFrom(module=source, names=names, level=level):
                    base = resolve_name("." * level + (source or ""), package)
                    yield from (base, *(f"{base}.{each.name}" for each in names))
                case ast.Call(
                    func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
                    args=[ast.Constant(value=str(name)), *_],
                ):
                    yield resolve_name(name, package)


def code_digest(module: str) -> str:
    """The hash of one of nudgeflow's modules, and of all the others that it uses."""
    sources = source_files(module)
    return digest_value({path.relative_to(PACKAGE).as_posix(): source.digest for path, source in sources.items()})


def source_files(module: str) -> dict[Path, Source]:
    found: dict[Path, Source] = {}
    pending = _locate(module.removeprefix("nudgeflow."))
    while pending:
        if (path := pending.pop()) not in found:
            package = ".".join(("nudgeflow", *path.parent.relative_to(PACKAGE).parts))
            found[path] = parse_source(path.read_bytes(), package)
            pending += _used_by(path, found[path])
    return found


@cache
def _used_by(path: Path, source: Source) -> set[Path]:
    """What one of our files imports, and what it names in a string: a worker's module, or a script beside it."""
    names = [*source.imports, *(string.partition(":")[0] for string in source.strings)]
    modules = {name.removeprefix("nudgeflow.") for name in names if name.startswith("nudgeflow.")}
    is_whole = path.parent in RUN_AS_A_WHOLE
    siblings = [each for each in path.parent.glob("*.py") if is_whole or each.name in source.strings]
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
    """A plugin and what it imports. `own` must be the same wherever the stage runs, while `libraries` may differ."""

    main: Module
    modules: list[Module] = field(default_factory=list)  # all that are hashed by their code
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
        source = _read(module, is_required=module == main)
        digests[name] = source.digest
        pending += sorted(source.imports)
    return code


def check_defined(import_path: str, module: Module) -> None:
    """Refuse a name that the module's source never binds. `read_plugin` has checked its syntax."""
    if module.file.suffix != ".py":
        return
    source, name = ast.unparse(ast.parse(module.file.read_bytes())), import_path.partition(":")[2]
    if " import *" in source or any(f"{each}(" in source for each in DYNAMIC_NAMES):
        return
    symbols = symtable.symtable(source, str(module.file), "exec").get_symbols()
    if name not in [each.get_name() for each in symbols if each.is_local() or each.is_declared_global()]:
        defined = [each.get_name() for each in symbols if each.is_namespace()]
        remedy = f"It defines: {', '.join(defined)}." if defined else "Define it, or correct the import path."
        raise InputError(f"Cannot load {import_path!r}: {module.file} has no {name!r}. {remedy}")


def _find(name: str) -> Module | None:
    """Searches by hand, since `find_spec` would import the packages above the module."""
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


def _read(module: Module, is_required: bool) -> Source:
    """Compiled code is hashed by its bytes. So is a broken module, since the plugin may never import it."""
    if module.file.suffix == ".py":
        package = module.name if module.file.stem == "__init__" else module.name.rpartition(".")[0]
        try:
            return parse_source(module.file.read_bytes(), package)
        except (SyntaxError, ValueError) as error:
            if is_required:
                cause = str(error).replace("<unknown>, ", "")
                raise InputError(f"Cannot load {module.file}: {cause}. Correct it.") from error
    return Source(digest_file(module.file), frozenset(), frozenset())
