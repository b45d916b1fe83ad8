"""`nudgeflow schema` and `nudgeflow completion`: help for editors and shells."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

SCHEMA_EXAMPLES = """examples:
  nudgeflow schema > params.schema.json
  and begin params.yaml with:  # yaml-language-server: $schema=params.schema.json"""
COMPLETION_EXAMPLES = """examples:
  eval "$(nudgeflow completion bash)"
  nudgeflow completion zsh > ~/.zfunc/_nudgeflow"""


def add_commands(commands: Any, root: argparse.ArgumentParser) -> None:
    schema = commands.add_parser("schema", help="print the JSON Schema of params.yaml", epilog=SCHEMA_EXAMPLES)
    schema.set_defaults(handler=_schema)
    completion = commands.add_parser("completion", help="print a shell's completion script", epilog=COMPLETION_EXAMPLES)
    completion.add_argument("shell", choices=["bash", "zsh", "fish"])
    completion.set_defaults(handler=lambda arguments: _completion(root, arguments.shell))


def _schema(arguments: argparse.Namespace) -> None:
    from nudgeflow.config.schema import params_schema

    print(json.dumps(params_schema(), indent=2))


def _completion(root: argparse.ArgumentParser, shell: str) -> None:
    import shtab

    from nudgeflow.config.loading import RECIPES

    for action in _actions(root):
        if action.type is Path:
            action.complete = shtab.FILE
        elif action.dest == "recipe":
            action.choices = sorted(path.stem for path in RECIPES.glob("*.yaml"))
    print(shtab.complete(root, shell))


def _actions(parser: argparse.ArgumentParser) -> Iterator[Any]:
    for action in parser._actions:
        yield action
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from _actions(command)
