import argparse
import json
import shlex
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from nudgeflow.cli import build_parser, main
from nudgeflow.config.loading import RECIPES, read_params, recipe_file
from nudgeflow.config.reference import params_schema, settings_reference

DOCS = Path(__file__).parents[2] / "docs"


def parsers(parser):
    yield parser
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from parsers(command)


@pytest.mark.parametrize("parser", list(parsers(build_parser())), ids=lambda parser: parser.prog)
def test_each_command_shows_examples_that_parse(parser):
    lines = [line.strip() for line in parser.format_help().partition("examples:\n")[2].splitlines()]
    examples = [shlex.split(line, comments=True) for line in lines if line.startswith("nudgeflow ")]
    assert examples
    for words in examples:
        end = next((index for index, word in enumerate(words) if word in ("|", ">", "&&")), None)
        assert build_parser().parse_args(words[1:end]).handler


def test_help_imports_no_slow_library():
    program = "import sys, nudgeflow.cli; nudgeflow.cli.build_parser().format_help(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "prefect", "mlflow", "dvc", "pandas", "numpy", "pydantic"} & set(loaded)


@pytest.mark.parametrize(
    ("words", "offered"), [("ro", "rollback"), ("run --dry", "--dry-run"), ("init --recipe sm", "smoke")]
)
def test_bash_completes(words, offered, capsys):
    assert main(["completion", "bash"]) == 0
    script = capsys.readouterr().out
    ask = f"COMP_WORDS=(nudgeflow {words}); COMP_CWORD={len(words.split())}; _shtab_nudgeflow; echo ${{COMPREPLY[@]}}"
    done = subprocess.run(["bash"], input=f"{script}\n{ask}", capture_output=True, text=True, check=True)
    assert done.stdout.split() == [offered]


@pytest.mark.parametrize("recipe", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_the_schema_accepts_every_recipe(recipe):
    assert list(jsonschema.Draft202012Validator(params_schema()).iter_errors(read_params(recipe))) == []


@pytest.mark.parametrize(
    ("override", "valid"),
    [
        ("sft=off", True),
        ("rl.phases.0.loss=gspo", True),
        ("rl.phases.1.explore={judge: self, reviews: 2}", True),
        ("sede=1", False),
        ("rl.phases.0.method=grop", False),
        ("rl.phases.0.loss={clip_lo: 1}", False),
        ("gate.confidence=2", False),
    ],
)
def test_the_schema_knows_shorthands_from_mistakes(override, valid, capsys):
    main(["schema"])
    validator = jsonschema.Draft202012Validator(json.loads(capsys.readouterr().out))
    assert validator.is_valid(read_params(recipe_file("smoke"), [override])) == valid


def test_the_settings_reference_is_current():
    assert (DOCS / "settings.md").read_text(encoding="utf-8") == settings_reference(), "run `make docs`"
