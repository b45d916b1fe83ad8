"""Lists the modules, names and parameters of a release: `python record_names.py CHECKOUT > names-COMMIT.txt`."""

import ast
import sys
from pathlib import Path

FOLDERS = {"src/nudgeflow": "nudgeflow", "flows": "nudgeflow.flows", "tasks": "nudgeflow.tasks"}


def parameters(function, is_method):
    """In order. `=` marks those with a default, and `*` the start of those that only take a keyword."""
    given = function.args
    positional = [*given.posonlyargs, *given.args]
    required = len(positional) - len(given.defaults)
    names = [each.arg + "=" * (index >= required) for index, each in enumerate(positional)]
    keywords = [each.arg + "=" * bool(value) for each, value in zip(given.kwonlyargs, given.kw_defaults, strict=True)]
    static = "staticmethod" in map(ast.unparse, function.decorator_list)
    return ",".join(names[is_method and not static :] + ["*"] * bool(keywords) + keywords)


def definitions(body, in_class=False):
    for node in body:
        if isinstance(node, ast.FunctionDef):
            plain = "property" not in " ".join(map(ast.unparse, node.decorator_list))
            yield f"{node.name}({parameters(node, in_class)})" if plain else node.name
        elif isinstance(node, ast.ClassDef):
            yield from class_definitions(node)
        elif isinstance(node, ast.Assign | ast.AnnAssign) and not in_class:
            targets = ast.walk(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            yield from (each.id for each in targets if isinstance(each, ast.Name))


def class_definitions(node):
    members = list(definitions(node.body, in_class=True))
    constructor = next((each.removeprefix("__init__") for each in members if each.startswith("__init__")), "")
    if any(word in ast.unparse(each) for each in node.decorator_list + node.bases for word in ("dataclass", "Tuple")):
        fields = [each.target.id + "=" * bool(each.value) for each in node.body if isinstance(each, ast.AnnAssign)]
        keywords = ["*"] * any("kw_only" in ast.unparse(each) for each in node.decorator_list)
        constructor = f"({','.join(keywords + fields)})"
    yield node.name + constructor
    yield from (f"{node.name}.{each}" for each in members if not each.startswith("_"))


if __name__ == "__main__":
    for folder, package in FOLDERS.items():
        root = Path(sys.argv[1], folder)
        for path in sorted(root.rglob("*.py")):
            module = ".".join([package, *path.relative_to(root).with_suffix("").parts]).removesuffix(".__init__")
            print(module, *(each for each in definitions(ast.parse(path.read_text()).body) if each[0] != "_"))
