"""Each command's arguments and help. The module that carries a command out is imported only when it runs."""

import argparse
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

INIT_EXAMPLES = """examples:
  nudgeflow init team
  nudgeflow init trial --recipe smoke"""
ADD_EXAMPLES = """examples:
  nudgeflow data add mine january.csv february.xlsx
  nudgeflow data add mine march.csv --append"""
DATA_IMPORT_EXAMPLES = """examples:
  nudgeflow data import demos ~/.minari/datasets/fetch/expert-v0
  nudgeflow data import demos ./pick-and-place --image observation.images.top"""
RUN_EXAMPLES = """examples:
  nudgeflow run
  nudgeflow run --dry-run --set data.train=mine
  nudgeflow run --set 'rl.phases=[{method: grpo, steps: 60}]' --json"""
PLAN_EXAMPLES = """examples:
  nudgeflow plan
  nudgeflow plan --gpu-gb 80 --set model.name=Qwen/Qwen3-8B --set compute.processes=8"""
JOIN_EXAMPLES = """Run it in the workspace, which every host must see under the same path.

examples:
  nudgeflow run --set compute.hosts=2    # on the first host
  nudgeflow join                         # on the second"""
METHOD_HELP = """a preset, your own loss as module:function, a phase or a list of phases in YAML, or `schedule` for
rl.phases; NAME= before it names it. `sft.KEY=[A, B]` tries each value of an SFT setting. The first is the baseline"""
COMPARE_EXAMPLES = """examples:
  nudgeflow compare grpo mintrl nfpo --seeds 5 --steps 60
  nudgeflow compare 'sft.learning_rate=[1e-4, 3e-4, 1e-3]' --validation-only
  nudgeflow compare grpo schedule my_losses:cispo --json
  nudgeflow compare grpo 'fast={method: grpo, learning_rate: 1e-4}' --first-seed 100 --validation-only
  nudgeflow compare grpo 'both=[{method: mintrl, steps: 40}, {method: nfpo, steps: 20}]' --steps 60"""
STAGE_EXAMPLES = """examples:
  nudgeflow stage ingest
  nudgeflow stage rl:guided --set rl.phases.0.steps=50"""
GRADE_EXAMPLES = """examples:
  nudgeflow grade answers.jsonl
  nudgeflow grade queries.csv --grader sql --set rewards.database=shop.sqlite
  nudgeflow grade programs.jsonl --set rewards.seconds=10"""
GRADER_HELP = """exact, choice, json, regex, sql, rubric, math, code, reward-model, package.module:function, or a
weighted list in YAML (default: by the golds)"""
EVALUATE_EXAMPLES = """examples:
  nudgeflow evaluate champion 7 ./my-model
  nudgeflow evaluate base Qwen/Qwen3-0.6B --on validation
  nudgeflow evaluate champion --set 'data.benchmarks=[june]' --on june --json"""
MODEL_HELP = """champion, a version's number, base, a folder, or a hub name with an optional @REVISION. The others are
compared with the first"""
IMPORT_EXAMPLES = """No gate judges the model. The next run must beat it to be promoted.

examples:
  nudgeflow import ./production-model
  nudgeflow import my-team/ticket-router"""
EXPORT_EXAMPLES = """examples:
  nudgeflow export ../router
  nudgeflow export ../router-lora --version 7 --adapter"""
SERVE_EXAMPLES = """It runs vLLM where that is installed, and `transformers serve` otherwise.

examples:
  nudgeflow serve
  nudgeflow serve --version 7 --port 8007"""
METHODS_EXAMPLES = """examples:
  nudgeflow methods
  nudgeflow run --set 'rl.phases=[{method: nfpo, steps: 60}]'"""
LINEAGE_EXAMPLES = """examples:
  nudgeflow lineage                   # the champion, and the commands that reproduce it
  nudgeflow lineage nudgeflow@3       # version 3
  nudgeflow lineage --dataset mine    # the models that were trained on a dataset"""
ROLLBACK_EXAMPLES = """examples:
  nudgeflow rollback
  nudgeflow rollback other-model"""
APPROVE_EXAMPLES = """With gate.require_approval, a model that passes the gate is registered and waits for this command.

examples:
  nudgeflow approve
  nudgeflow approve 7 --by release-team
  nudgeflow approve 7 --decline "answers in the wrong language\""""
PROMOTE_EXAMPLES = """The gate is not asked. After a rollback, this also lets the gate promote again.

examples:
  nudgeflow promote 7 --reason "it alone knows the new team"
  nudgeflow promote champion --reason "the cause of the rollback is mended\""""
UI_EXAMPLES = """examples:
  nudgeflow ui
  nudgeflow ui --no-browser --mlflow-port 5001"""
DEPLOY_EXAMPLES = """examples:
  nudgeflow deploy --cron '0 2 * * *' --serve    # every night at 02:00 UTC, on this machine
  nudgeflow deploy --cron '0 2 * * 1' --timezone Europe/Paris --set schedule.revision=origin/main
  nudgeflow deploy                               # the pools and the deployment, with no schedule"""
DOCTOR_EXAMPLES = """The exit status is 1 if a check fails. A warning is about something that these settings
can run without.

examples:
  nudgeflow doctor
  nudgeflow doctor --set executor.kind=docker"""
GC_EXAMPLES = """It keeps what a registered version was made from, what params.yaml would reuse, what a run under way
needs, and for a week what a stopped run could resume from. With `retention` set, old versions lose their weights.

examples:
  nudgeflow gc --dry-run
  nudgeflow gc --set retention.versions=7"""
CHECK_EXAMPLES = """examples:
  nudgeflow data check problems.xlsx --sheet Week2
  nudgeflow data check export.csv --column prompt=task --rejects rejects.jsonl"""
SHOW_EXAMPLES = """examples:
  nudgeflow data show problems.xlsx | head -3"""
DIFF_EXAMPLES = """examples:
  nudgeflow data diff mine newer.csv"""
SCHEMA_EXAMPLES = """examples:
  nudgeflow schema > params.schema.json
  and begin params.yaml with:  # yaml-language-server: $schema=params.schema.json"""
COMPLETION_EXAMPLES = """examples:
  eval "$(nudgeflow completion bash)"
  nudgeflow completion zsh > ~/.zfunc/_nudgeflow"""


def add_init(commands: Any) -> None:
    summary = "make a workspace with a recipe's settings and sample data"
    parser = _command(commands, "init", "workspace:init", summary, INIT_EXAMPLES)
    parser.add_argument("directory", metavar="DIR", type=Path)
    parser.add_argument("--recipe", metavar="NAME", default="demo", help="demo (the default), smoke, or another")


def add_data_add(commands: Any) -> None:
    summary = "version files in DVC as a dataset, or append them to one"
    parser = _command(commands, "add", "workspace:add", summary, ADD_EXAMPLES)
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("files", metavar="FILE", type=Path, nargs="+", help="files or folders, the oldest first")
    parser.add_argument(
        "--append", action="store_true", help="keep the dataset's rows; a later gold replaces an earlier"
    )
    summary = "convert Minari or LeRobot v3 episodes, and version them as a dataset"
    parser = _command(commands, "import", "workspace:import_episodes", summary, DATA_IMPORT_EXAMPLES)
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("folders", metavar="FOLDER", type=Path, nargs="+", help="each the root of one dataset")
    parser.add_argument("--image", metavar="KEY", help="the camera, if there are several")
    parser.add_argument("--instruction", metavar="TEXT", help="for episodes that have none")
    parser.add_argument("--codec", metavar="FILE", type=Path, help="a model's action_codec.json, whose range to keep")


def add_run(commands: Any) -> None:
    summary = "retrain, evaluate, and promote the model if it is better"
    parser = _command(commands, "run", "run:run", summary, RUN_EXAMPLES)
    add_set_option(parser)
    parser.add_argument("--dry-run", action="store_true", help="show which stages would run, and why")
    parser.add_argument("--json", action="store_true", help="print one JSON value")


def add_plan_and_join(commands: Any) -> None:
    summary = "show the memory and disk that each stage needs, without loading weights"
    plan = _command(commands, "plan", "plan:plan", summary, PLAN_EXAMPLES)
    add_set_option(plan)
    plan.add_argument("--gpu-gb", type=float, metavar="G", help="plan for GPUs of this size, in place of this machine")
    plan.add_argument("--host-gb", type=float, metavar="G", help="the memory of each host")
    plan.add_argument("--json", action="store_true", help="print one JSON value")
    join = _command(commands, "join", "join:join", "lend this host to a run with several compute.hosts", JOIN_EXAMPLES)
    join.add_argument("--once", action="store_true", help="leave after one stage")


def add_set_option(parser: Any) -> None:
    parser.add_argument(
        "--set",
        dest="overrides",
        metavar="KEY=YAML",
        action="append",
        default=[],
        help="override params.yaml this once, as in data.train=mine or rl.phases.-1.steps=50",
    )


def add_compare(commands: Any) -> None:
    summary = "train several methods with several seeds, and show which helps"
    parser = _command(commands, "compare", "compare:compare", summary, COMPARE_EXAMPLES)
    parser.add_argument("methods", metavar="METHOD", nargs="+", help=METHOD_HELP)
    parser.add_argument("--seeds", metavar="N", type=int, default=3, help="runs of each method (default: 3)")
    parser.add_argument("--first-seed", metavar="N", type=int, default=0, help="where the seeds start (default: 0)")
    parser.add_argument("--steps", metavar="N", type=int, help="of a method that gives none (default: rl.phases' sum)")
    parser.add_argument("--validation-only", action="store_true", help="score no benchmark, as when tuning")
    parser.add_argument("--cpu-time", action="store_true", help="compare by CPU time, which other load distorts less")
    add_set_option(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON value")


def add_stage(commands: Any) -> None:
    summary = "run one stage unless it is cached, and print its folder"
    parser = _command(commands, "stage", "stage:update_stage", summary, STAGE_EXAMPLES)
    parser.description = summary
    parser.add_argument("name", metavar="NAME", help="such as prepare, sft or rl:guided")
    mode = parser.add_mutually_exclusive_group()
    add_set_option(mode)
    mode.add_argument("--dvc", action="store_true", help="as dvc.yaml calls it: leave a receipt for DVC to track")
    mode.add_argument("--request", metavar="FILE", type=Path, help="as the flow calls it: settings and inputs to use")


def add_grade(subparsers: Any) -> None:
    parser = _command(subparsers, "grade", "grade:grade", "grade the `response` of each row of a file", GRADE_EXAMPLES)
    parser.add_argument("file", type=Path, metavar="FILE", help="problems in any known layout, with a `response`")
    parser.add_argument("--grader", help=GRADER_HELP)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=YAML", help="such as rewards.seconds=10")
    _add_source_options(parser)


def add_models(commands: Any) -> None:
    summary = "score any models on the workspace's sets, without training"
    evaluate = _command(commands, "evaluate", "evaluate:evaluate", summary, EVALUATE_EXAMPLES)
    evaluate.add_argument("models", metavar="MODEL", nargs="+", help=MODEL_HELP)
    evaluate.add_argument("--on", metavar="SET", action="append", default=[], help="only this set; may be repeated")
    evaluate.add_argument("--json", action="store_true", help="print one JSON value")
    summary = "register a model that was trained elsewhere as the champion"
    importing = _command(commands, "import", "models:import_model", summary, IMPORT_EXAMPLES)
    importing.add_argument("model", metavar="MODEL", help="a folder, or a hub name with an optional @REVISION")
    export = _command(commands, "export", "models:export", "write the champion to a folder", EXPORT_EXAMPLES)
    export.add_argument("directory", metavar="DIR", type=Path, help="a new or empty folder")
    export.add_argument("--adapter", action="store_true", help="only the LoRA adapter, for PEFT")
    serve = _command(commands, "serve", "serve:serve", "answer OpenAI's chat routes with the champion", SERVE_EXAMPLES)
    serve.add_argument("--port", type=int, metavar="P", help="by default 8000, or any free port")
    serve.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: loopback)")
    for parser in (export, serve):
        parser.add_argument("--version", metavar="N", help="this version in place of the champion")
    for parser in (evaluate, importing, export, serve):
        add_set_option(parser)


def add_methods(commands: Any) -> None:
    summary = "list the RL presets and their four parts"
    parser = _command(commands, "methods", "reference:methods", summary, METHODS_EXAMPLES)
    parser.add_argument("--json", action="store_true", help="print one JSON value")


def add_lineage_and_rollback(commands: Any) -> None:
    summary = "show where a registered model came from, and how to reproduce it"
    lineage = _command(commands, "lineage", "registry:show_lineage", summary, LINEAGE_EXAMPLES)
    lineage.add_argument(
        "model", metavar="MODEL@ALIAS", nargs="?", default="", help="or MODEL@VERSION; by default, the champion"
    )
    lineage.add_argument("--dataset", metavar="NAME", help="list the models that were trained on this dataset")
    lineage.add_argument("--json", action="store_true", help="print one JSON value")
    summary = "give the champion alias back to the version that had it before"
    rollback = _command(commands, "rollback", "registry:rollback", summary, ROLLBACK_EXAMPLES)
    rollback.add_argument("model", metavar="MODEL", nargs="?", default="", help="by default, tracking.model_name")


def add_approve(commands: Any) -> None:
    summary = "promote or decline a version that awaits approval"
    parser = _command(commands, "approve", "registry:review", summary, APPROVE_EXAMPLES)
    parser.add_argument("version", metavar="VERSION", nargs="?", help="needed only if several are waiting")
    parser.add_argument("--decline", metavar="REASON", help="keep the champion, and record why")
    summary = "make any version the champion, and record why"
    promote = _command(commands, "promote", "registry:promote_by_hand", summary, PROMOTE_EXAMPLES)
    promote.add_argument("version", metavar="VERSION", help="a number, or an alias such as challenger")
    promote.add_argument("--reason", metavar="TEXT", required=True, help="it is stored with the version")
    for each in (parser, promote):
        each.add_argument("--by", metavar="NAME", help="who decides; by default git's user.email, or your login")
        add_set_option(each)


def add_ui(commands: Any) -> None:
    summary = "serve the MLflow and Prefect UIs on loopback, until Ctrl-C"
    parser = _command(commands, "ui", "ui:ui", summary, UI_EXAMPLES)
    parser.add_argument("--mlflow-port", type=int, metavar="PORT", help="by default 5000, or any free port")
    parser.add_argument("--prefect-port", type=int, metavar="PORT", help="by default 4200, or any free port")
    parser.add_argument("--no-browser", action="store_true", help="only print the addresses")


def add_deploy(commands: Any) -> None:
    summary = "create the work pools, and retrain on a schedule"
    parser = _command(commands, "deploy", "deploy:deploy", summary, DEPLOY_EXAMPLES)
    parser.add_argument("--cron", help="when to run. It replaces the schedule before; without it, there is none")
    parser.add_argument("--timezone", default="UTC", help="the schedule's time zone (default: UTC)")
    parser.add_argument("--serve", action="store_true", help="stay, and run the schedule here until Ctrl-C")
    add_set_option(parser)


def add_doctor(commands: Any) -> None:
    summary = "check the GPU, engine, sandbox, servers, remotes and disk"
    parser = _command(commands, "doctor", "doctor:doctor", summary, DOCTOR_EXAMPLES)
    parser.add_argument("--only", metavar="CHECK", nargs="+", default=[], help="make only these checks")
    add_set_option(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON value")


def add_gc(commands: Any) -> None:
    parser = _command(commands, "gc", "gc:gc", "remove the stage outputs that nothing needs", GC_EXAMPLES)
    add_set_option(parser)
    parser.add_argument("--dry-run", action="store_true", help="only list them")
    parser.add_argument("--json", action="store_true", help="print one JSON value")


def add_data_inspection(subparsers: Any) -> None:
    summary = "report the layout, row counts and faults of files"
    check = _command(subparsers, "check", "data:check", summary, CHECK_EXAMPLES)
    check.add_argument("files", nargs="+", type=Path, metavar="FILE", help="files or folders, read as one dataset")
    check.add_argument("--rejects", type=Path, metavar="NEW_FILE", help="write every dropped row here")
    show = _command(subparsers, "show", "data:show", "print the kept rows, normalised, as JSON Lines", SHOW_EXAMPLES)
    show.add_argument("files", nargs="+", type=Path, metavar="FILE", help="files or folders, read as one dataset")
    diff = _command(subparsers, "diff", "data:show_diff", "show what swapping dataset A for B changes", DIFF_EXAMPLES)
    diff.add_argument("old", metavar="A", help="a file, a folder, or a dataset of this workspace")
    diff.add_argument("new", metavar="B", help="the same")
    for parser in (check, diff):
        parser.add_argument("--json", action="store_true", help="print one JSON value")
    for parser in (check, show, diff):
        _add_source_options(parser)
        parser.add_argument("--template", metavar="TEXT", help="as model.prompt_template, such as '{subject}\\n{body}'")


def _add_source_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading options", "as in data.sources.NAME; detected when left out")
    group.add_argument("--column", action="append", default=[], metavar="ROLE=COLUMN", help="such as prompt=task")
    group.add_argument("--layout", help="such as gsm8k or mbpp")
    group.add_argument("--encoding", help="such as cp1251")
    group.add_argument("--delimiter", help="the character between cells")
    group.add_argument("--sheet", help="the worksheet of an xlsx file")
    group.add_argument("--max-row-mb", type=int, metavar="MB", help="the size of the largest row")


def add_schema_and_completion(commands: Any, root: argparse.ArgumentParser) -> None:
    _command(commands, "schema", "reference:schema", "print the JSON Schema of params.yaml", SCHEMA_EXAMPLES)
    summary = "print a shell's completion script"
    completion = _command(commands, "completion", "reference:completion", summary, COMPLETION_EXAMPLES)
    completion.add_argument("shell", choices=["bash", "zsh", "fish"])
    completion.set_defaults(root=root)


def _command(commands: Any, name: str, handler: str, summary: str, examples: str) -> argparse.ArgumentParser:
    """`handler` is MODULE:FUNCTION in this folder."""
    parser = commands.add_parser(name, help=summary, epilog=examples)
    parser.set_defaults(handler=lambda arguments: resolve_name(f"nudgeflow.cli.{handler}")(arguments))
    return parser


# In the order of `nudgeflow --help`.
COMMANDS: list[Callable[[Any], None]] = [
    add_init,
    add_run,
    add_plan_and_join,
    add_compare,
    add_models,
    add_stage,
    add_grade,
]
COMMANDS += [add_methods, add_lineage_and_rollback, add_approve, add_ui, add_deploy, add_doctor, add_gc]
