"""`nudgeflow methods`, `schema` and `completion`: what nudgeflow offers, for people, editors and shells."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import shtab

from nudgeflow.cli.tables import print_table
from nudgeflow.config.loading import RECIPES
from nudgeflow.config.methods import describe_presets
from nudgeflow.config.reference import params_schema


def methods(arguments: argparse.Namespace) -> None:
    presets = describe_presets()
    if arguments.json:
        print(json.dumps(presets))
    else:
        print_table(list(presets[0]), [list(preset.values()) for preset in presets])


def schema(arguments: argparse.Namespace) -> None:
    print(json.dumps(params_schema(), indent=2))


def completion(arguments: argparse.Namespace) -> None:
    for action in _actions(arguments.root):
        if action.type is Path:
            action.complete = shtab.FILE
        elif action.dest == "recipe":
            action.choices = sorted(path.stem for path in RECIPES.glob("*.yaml"))
    print(shtab.complete(arguments.root, arguments.shell))


def _actions(parser: argparse.ArgumentParser) -> Iterator[Any]:
    for action in parser._actions:
        yield action
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from _actions(command)
