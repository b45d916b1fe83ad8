"""The `nudgeflow` command. Each command is a function, whose signature and docstring are its help.

The commands, in the order in which a user meets them:

    workspace    init, methods, schema, completion
    data         data add, import, check, show, diff
    feedback     data collect, erase
    run          run, plan, stage, compare, join
    evaluate     evaluate
    grade        grade
    registry     lineage, promote, approve, rollback, import, export
    serve        serve, predict
    ui           ui
    deploy       deploy, which uses deployments and schedule_worker
    doctor       doctor
    garbage      gc

They share options, tables and servers. Help and completion import these modules, so torch, MLflow, Prefect and DVC
are imported inside the functions that need them.
"""

import gc
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from nudgeflow.errors import InputError
from nudgeflow.system.commands import exit_status, quieten_dependencies

if TYPE_CHECKING:
    from cyclopts import App

# Each command's place in this package, and its line in `nudgeflow --help`.
COMMANDS = {
    "init": ("workspace:init", "Make a workspace for your data, or from a recipe."),
    "data": ("data:app", "Add, collect, check, show and compare datasets."),
    "run": ("run:run", "Retrain, evaluate, and promote the model if it is better."),
    "plan": ("run:plan", "Show the memory and disk that each stage needs, without loading weights."),
    "stage": ("run:run_stage", "Run one stage unless it is cached, and print its folder."),
    "compare": ("run:compare", "Train several methods with several seeds, and show which helps."),
    "join": ("run:join", "Lend this host to a run with several compute.hosts."),
    "evaluate": ("evaluate:evaluate", "Score any models on the workspace's sets, without training."),
    "grade": ("grade:grade", "Grade the `response` of each row of a file."),
    "lineage": ("registry:show_lineage", "Show where a registered model came from, and how to reproduce it."),
    "promote": ("registry:promote", "Make any version the champion, and record why."),
    "approve": ("registry:approve", "Promote or decline a version that awaits approval."),
    "rollback": ("registry:rollback", "Give the champion alias back to the version that had it before."),
    "import": ("registry:import_model", "Register a model that was trained elsewhere as the champion."),
    "export": ("registry:export", "Write the champion to a folder."),
    "serve": ("serve:serve", "Answer OpenAI's chat routes with the champion."),
    "predict": ("serve:predict", "Answer each row of a file with the champion."),
    "ui": ("ui:ui", "Serve the MLflow and Prefect UIs on loopback, until Ctrl-C."),
    "deploy": ("deploy:deploy", "Create the work pools, and retrain on a schedule."),
    "doctor": ("doctor:doctor", "Check the GPU, engine, sandbox, servers, remotes and disk."),
    "gc": ("garbage:gc", "Remove the stage outputs that nothing needs."),
    "methods": ("workspace:methods", "List the RL presets and their four parts."),
    "schema": ("workspace:schema", "Print the JSON Schema of params.yaml."),
    "completion": ("workspace:completion", "Print a shell's completion script."),
}
HELP = """Usage: nudgeflow COMMAND

Retrain a language model, and promote it only on evidence.

For example:
  nudgeflow init team && cd team
  nudgeflow data add mine problems.csv
  nudgeflow run
  nudgeflow ui

Commands, each with its own --help:"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. Returns 0 when it finished, 2 for bad usage, settings or data, 1 for anything else."""
    words = list(sys.argv[1:] if argv is None else argv)
    if words in (["--help"], ["-h"]):  # importing cyclopts and rich would double the time that this takes
        print(HELP, *(f"  {name:<12}{summary}" for name, (_, summary) in COMMANDS.items()), sep="\n")
        return 0
    quieten_dependencies()
    gc.set_threshold(10_000)  # importing makes many objects and little garbage
    return exit_status(lambda: _dispatch(words))


def build_app() -> "App":
    """A command's module is imported only when the command is used."""
    from cyclopts import App, Parameter

    defaults = Parameter(
        negative=(),  # no --no-FLAG
        json_dict=False,  # a file's name may look like JSON
        json_list=False,
        allow_repeating=True,
        show_default=lambda value: value or None,
    )
    # `--version` is an option of commands, where it names a model's version.
    app = App(name="nudgeflow", help_format="plaintext", version_flags=[], default_parameter=defaults)
    for name, (function, _) in COMMANDS.items():
        app.command(f"{__name__}.{function}", name=name)
    return app


def _dispatch(words: list[str]) -> int | None:
    from cyclopts import CycloptsError

    if words in ([], ["data"]):  # cyclopts would print the help, and succeed
        raise InputError(f"Give a command. `{' '.join(['nudgeflow', *words])} --help` lists them.")
    try:
        command, arguments, _ = build_app().parse_args(words, print_error=False, exit_on_error=False)
    except CycloptsError as error:
        usage = " ".join(["nudgeflow", *(error.command_chain or ()), "--help"])
        raise InputError(f"{error} See `{usage}`.") from None
    return command(*arguments.args, **arguments.kwargs)
