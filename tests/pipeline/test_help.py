import json
import shlex
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from nudgeflow.cli import COMMANDS, build_app, main
from nudgeflow.config.loading import RECIPES, read_params, recipe_file
from nudgeflow.config.reference import params_schema, settings_reference

DOCS = Path(__file__).parents[2] / "docs"
HEAVY = {"torch", "transformers", "prefect", "mlflow", "dvc", "pandas", "matplotlib"}


def parse(*words):
    return build_app().parse_args(words, print_error=False, exit_on_error=False)[1].arguments


def modules_after(*words):
    program = "import sys, nudgeflow.cli; assert not nudgeflow.cli.main(); print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", program, *words], capture_output=True, text=True, check=True)
    return set(done.stderr.split())


@pytest.mark.parametrize(
    "command", ["", *COMMANDS, *(f"data {name}" for name in build_app()["data"] if not name.startswith("-"))]
)
def test_each_command_shows_examples_that_parse(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    assert main([*command.split(), "--help"]) == 0
    lines = [line.strip() for line in capsys.readouterr().out.partition("For example:")[2].splitlines()]
    examples = [shlex.split(line, comments=True) for line in lines if line.startswith("nudgeflow ")]
    assert examples
    for words in examples:
        end = next((index for index, word in enumerate(words) if word in ("|", ">", "&&")), None)
        parse(*words[1:end])


def test_the_list_of_commands_quotes_their_help():
    app = build_app()
    assert [app[name].help.splitlines()[0] for name in COMMANDS] == [summary for _, summary in COMMANDS.values()]


def test_help_imports_no_slow_library():
    assert not {*HEAVY, "numpy", "pydantic", "cyclopts"} & modules_after("--help")
    assert not HEAVY & modules_after("completion", "bash")  # which imports every command


@pytest.mark.parametrize("text", ["none", "null", "-", "- a list", "-5%", "[1]", '{"a": 1}', "a,b", "a=b", "1", "@a"])
def test_text_stays_text(text):
    assert parse("approve", "--decline", text, "--by", text) == {"decline": text, "by": text}
    assert parse("data", "check", "--sheet", text, "a")["reading"].sheet == text
    assert parse("run", f"--set={text}", f"--set={text}") == {"overrides": [text, text]}
    assert parse("compare", "--", text) == {"methods": (text,)}
    assert parse("data", "show", "--", text) == {"files": (Path(text),)}


@pytest.mark.parametrize(
    "words",
    [
        "",
        "data",
        "rum",
        "run --dry-rum",
        "run extra",
        "data add mine",
        "compare grpo --seeds 2.5",
        "serve --port none",
        "promote 7",
        "promote 7 --reason --by=me",
        "doctor --only",
        "stage ingest --dvc --set seed=1",
        "completion dash",
    ],
)
def test_bad_usage_is_status_2_and_a_sentence(words, shell, capsys):
    with shell.inside():
        assert main(words.split()) == 2
    printed = capsys.readouterr()
    assert not printed.out and printed.err.startswith("error: ")


@pytest.mark.parametrize(
    ("words", "offered"), [("ro", "rollback"), ("run --dry", "--dry-run"), ("init --recipe sm", "smoke")]
)
def test_bash_completes(words, offered, capsys):
    assert main(["completion", "bash"]) == 0
    script = capsys.readouterr().out
    ask = f"COMP_WORDS=(nudgeflow {words}); COMP_CWORD={len(words.split())}; _nudgeflow; echo ${{COMPREPLY[@]}}"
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
