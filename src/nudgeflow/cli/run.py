"""The commands that train, or say what training would take."""

import json
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from nudgeflow.cli.options import AT_LEAST_ONE, NUMBER, Json, Overrides
from nudgeflow.cli.servers import check_mlflow, check_prefect, prefect_api
from nudgeflow.cli.tables import print_summary, print_table
from nudgeflow.errors import FatalError, InputError
from nudgeflow.executors import make_executor
from nudgeflow.executors.base import require_servers
from nudgeflow.executors.entry import run_attempt
from nudgeflow.pipeline.omissions import omissions
from nudgeflow.pipeline.overrides import conceal, resolve_run
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.preflight import check_fit
from nudgeflow.pipeline.scaffold import receipt, sync_dvc_file, write_dvc_metrics
from nudgeflow.pipeline.stage import Stage
from nudgeflow.pipeline.summary import cached_summary, outlook, plan_run
from nudgeflow.system.commands import exit_on_sigterm, long_lived_objects
from nudgeflow.system.files import read_json, write_json
from nudgeflow.workspace.repository import Workspace


def run(*, overrides: Overrides = (), dry_run: bool = False, as_json: Json = False) -> None:
    """Retrain, evaluate, and promote the model if it is better.

    For example:
      nudgeflow run
      nudgeflow run --dry-run --set data.train=mine
      nudgeflow run --set 'rl.phases=[{method: grpo, steps: 60}]' --json

    Args:
        dry_run: Show which stages would run, why, and for how long.
    """
    (_dry_run if dry_run else _retrain)(overrides, as_json)


def _dry_run(overrides: Sequence[str], as_json: bool) -> None:
    with redirect_stdout(sys.stderr):
        steps = plan_run(pipeline := with_inputs(Pipeline.load(overrides)))
        notes = outlook(pipeline)
    if as_json:
        print(json.dumps({"stages": steps, "notes": notes}))
    else:
        print_table(["stage", "status", "why"], [[step["name"], step["status"], step["reason"]] for step in steps])
        for note in notes:
            print(note)


def _retrain(overrides: Sequence[str], as_json: bool) -> None:
    with redirect_stdout(sys.stderr), resolve_run(overrides) as pipeline:
        summary = cached_summary(with_inputs(pipeline))  # as the flow would find, but with no server to wait for
        if summary is None:
            waiting = [stage for stage in pipeline.stages if stage.name not in pipeline.finished]
            check_fit(pipeline.workspace, pipeline.settings, waiting)
            with _flow_services(pipeline):
                from nudgeflow.flows.retrain import retrain

                summary = retrain(conceal(overrides))
    if as_json:
        print(json.dumps(summary))
    else:
        print_summary(summary)


def with_inputs(pipeline: Pipeline) -> Pipeline:
    """The pipeline, once its datasets are on disk and its models and plugins are found."""
    pipeline.provide_datasets()
    pipeline.check_sources()
    return pipeline


@contextmanager
def _flow_services(pipeline: Pipeline) -> Iterator[None]:
    """Import the flow inside this block: Prefect reads its address on import."""
    if pipeline.settings.executor.kind == "pool":
        require_servers()  # before an embedded server can pass for the user's
    print("Starting Prefect and MLflow.", file=sys.stderr, flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with prefect_api(pipeline.workspace) as wait_for_server:
        # Three slow starts overlap: the server's, the executor's, and this process's imports.
        make_executor(pipeline.settings.executor.kind).warm_up()
        with long_lived_objects():
            from prefect.events.worker import EventsWorker
            from prefect.exceptions import TerminationSignal
            from prefect.logging.handlers import APILogWorker

            from nudgeflow.tracking.tracker import server_is_away

            if not server_is_away(pipeline.workspace):  # training does not wait for it
                check_mlflow(pipeline.workspace, pipeline.settings.tracking.model_name)
        wait_for_server()
        check_prefect()
        try:
            yield
        except TerminationSignal:
            raise KeyboardInterrupt from None
        finally:
            # Prefect reports in the background, and the server is about to stop.
            EventsWorker.drain_all(timeout=10)
            APILogWorker.drain_all(timeout=10)


def plan(
    *,
    overrides: Overrides = (),
    gpu_gb: Annotated[float | None, NUMBER] = None,
    host_gb: Annotated[float | None, NUMBER] = None,
    as_json: Json = False,
) -> None:
    """Show the memory and disk that each stage needs, without loading weights.

    For example:
      nudgeflow plan
      nudgeflow plan --gpu-gb 80 --set model.name=Qwen/Qwen3-8B --set compute.processes=8

    Args:
        gpu_gb: Plan for GPUs of this size, in place of this machine.
        host_gb: The memory of each host.
    """
    from nudgeflow.models.source import fingerprint
    from nudgeflow.pipeline.row_limits import shorter_limits
    from nudgeflow.pipeline.sizing import machine_for, size_stages
    from nudgeflow.training.footprint import GB

    for option, size in (("--gpu-gb", gpu_gb), ("--host-gb", host_gb)):
        if size is not None and not 0 < size < 1e6:
            raise InputError(f"{option} is {size:g}. Give the memory in gigabytes, such as 80.")
    with redirect_stdout(sys.stderr):
        pipeline = Pipeline.load(overrides)
        settings = pipeline.settings
        for name, revision in {model for stage in pipeline.stages for model in stage.models}:
            if not Path(name).is_dir():  # a folder's weights would be read
                fingerprint(name, revision)
        machine = machine_for(settings, gpu_gb, host_gb)
        stages = size_stages(settings, machine, partial(shorter_limits, pipeline))
    if as_json:
        print(json.dumps({"stages": stages}))
        return
    rows = []
    for each in stages:
        sizes = [f"{each[key]:.1f}" for key in ("gpu_gb", "host_gb", "disk_gb")]
        rows.append([each["name"], *sizes, "yes" if each["fits"] else "no"])
    print_table(["stage", "GB a GPU", "GB a host", "GB of disk", "fits"], rows)
    compute = settings.compute
    devices = f"{compute.processes} x {machine.gpu / GB:.0f} GB of GPU" if machine.gpu else "no GPU"
    print(f"For {compute.hosts} x ({devices}, {machine.host / GB:.0f} GB of memory), at the longest sequences allowed.")
    remedies = {each["name"]: " ".join(f"--set {one}" for one in each["remedy"]) for each in stages if not each["fits"]}
    for remedy in dict.fromkeys(remedies.values()):
        names = ", ".join(name for name, own in remedies.items() if own == remedy)
        print(f"{names} would fit with: {remedy}" if remedy else f"{names} would need a larger machine.")


def run_stage(name: str, /, *, overrides: Overrides = (), dvc: bool = False, request: Path | None = None) -> int:
    """Run one stage unless it is cached, and print its folder.

    For example:
      nudgeflow stage ingest
      nudgeflow stage rl:guided --set rl.phases.0.steps=50

    Args:
        name: Such as prepare, sft or rl:guided.
        dvc: As dvc.yaml calls it: leave a receipt for DVC to track.
        request: As the flow calls it: a file with the settings and inputs to use.
    """
    if sum(map(bool, (overrides, dvc, request))) > 1:
        raise InputError("Give only one of --set, --dvc and --request.")
    if request:
        return run_attempt(name, request)
    exit_on_sigterm()
    pipeline = Pipeline.load(overrides)
    pipeline.provide_datasets()
    (_run_for_dvc if dvc else _run_alone)(pipeline, name)
    return 0


def _run_alone(pipeline: Pipeline, name: str) -> None:
    stage = pipeline.stage(name)
    for earlier in pipeline.before(stage):
        if not pipeline.find(earlier):
            raise InputError(f"{name} comes after {earlier.name}: run `nudgeflow stage {earlier.name}` first.")
    run_unless_cached(pipeline, stage)
    print(pipeline.folder(stage.name))


def _run_for_dvc(pipeline: Pipeline, name: str) -> None:
    """DVC read dvc.yaml before we could update it, so it may miss a new phase or ask for an old one."""
    if sync_dvc_file(pipeline.workspace):
        print("dvc.yaml was out of date, and is rewritten: commit it. The stages follow params.yaml.", file=sys.stderr)
    path = pipeline.workspace.root / receipt(name)
    if name not in [stage.slug for stage in pipeline.stages]:
        print(f"{name}: no longer in params.yaml", file=sys.stderr)
        write_json(path, {"stage": name, "key": None})
        return
    stage = pipeline.stage(name)
    for earlier in pipeline.before(stage):
        if not pipeline.find(earlier):
            run_unless_cached(pipeline, earlier)
    run_unless_cached(pipeline, stage)
    folder = pipeline.folder(stage.name).relative_to(pipeline.workspace.root)
    write_json(path, {"stage": stage.name, "key": folder.name, "path": folder.as_posix()})
    write_dvc_metrics(pipeline.workspace, stage, pipeline.finished[stage.name])


def run_unless_cached(pipeline: Pipeline, stage: Stage, is_tracked: bool = True) -> None:
    if manifest := pipeline.find(stage):
        print(f"{stage.name}: cached", file=sys.stderr)
        lines = list(manifest.notes)
    else:
        print(f"{stage.name}: running", file=sys.stderr, flush=True)
        from nudgeflow.pipeline.runner import execute_stage

        manifest = execute_stage(pipeline, stage, {} if is_tracked else None)
        lines = [*manifest.notes, *([manifest.result["reason"]] if stage.kind == "gate" else [])]
    for line in [*lines, *(omissions(pipeline) if stage.kind == "prepare" else [])]:
        print(line, file=sys.stderr)


def compare(
    *methods: Annotated[str, AT_LEAST_ONE],
    seeds: Annotated[int, NUMBER] = 3,
    first_seed: Annotated[int, NUMBER] = 0,
    steps: Annotated[int | None, NUMBER] = None,
    validation_only: bool = False,
    cpu_time: bool = False,
    overrides: Overrides = (),
    as_json: Json = False,
) -> None:
    """Train several methods with several seeds, and show which helps.

    A method is a preset, your own loss as module:function, a phase or a list of
    phases in YAML, or `schedule` for rl.phases. NAME= before it names it.
    `sft.KEY=[A, B]` tries each value of an SFT setting.

    For example:
      nudgeflow compare grpo mintrl nfpo --seeds 5 --steps 60
      nudgeflow compare 'sft.learning_rate=[1e-4, 3e-4, 1e-3]' --validation-only
      nudgeflow compare grpo schedule my_losses:cispo --json
      nudgeflow compare grpo 'fast={method: grpo, learning_rate: 1e-4}' --first-seed 100 --validation-only
      nudgeflow compare grpo 'both=[{method: mintrl, steps: 40}, {method: nfpo, steps: 20}]' --steps 60

    Args:
        methods: The first is the baseline.
        seeds: Runs of each method.
        first_seed: Where the seeds start. By default 0.
        steps: The steps of a method that gives none. By default, the sum over rl.phases.
        validation_only: Score no benchmark, as when tuning.
        cpu_time: Compare by CPU time, which other load distorts less.
    """
    from nudgeflow.comparison.trials import RESULT, Study, StudyPlan

    for option, value, lowest in (("--seeds", seeds, 1), ("--first-seed", first_seed, 0), ("--steps", steps, 1)):
        if value is not None and value < lowest:
            raise InputError(f"{option} is {value}. Give {lowest} or more.")
    study_plan = StudyPlan(
        methods=list(methods),
        seeds=list(range(first_seed, first_seed + seeds)),
        steps=steps,
        validation_only=validation_only,
        clock="cpu_seconds" if cpu_time else "seconds",
        overrides=list(overrides),
    )
    with redirect_stdout(sys.stderr):
        study = Study(study_plan)
        study.check_sources()
        if study.is_reported():
            result = read_json(study.folder / RESULT)
        else:
            with _flow_services(study.pipeline):
                from nudgeflow.flows.compare import compare as compare_flow

                result = compare_flow(study_plan)
    if as_json:
        print(json.dumps(result))
    else:
        _print_comparison(result)


def _print_comparison(result: dict[str, Any]) -> None:
    from nudgeflow.comparison.results import tables

    print()
    for table in tables(result):
        print_table(*table)
    count = len(result["seeds"])
    start = "each with its own SFT" if "sft" in result["runs"][0]["stages"] else "from one SFT model"
    print(f"Intervals are over {count} seeds, {start}." if count > 1 else "One seed gives no intervals.")
    print(f"The plots are in {result['path']}, and in `nudgeflow ui`.")


def join(*, once: bool = False) -> None:
    """Lend this host to a run with several compute.hosts.

    Run it in the workspace, which every host must see under the same path.

    For example:
      nudgeflow run --set compute.hosts=2    # on the first host
      nudgeflow join                         # on the second

    Args:
        once: Leave after one stage.
    """
    from nudgeflow.training.ranks import join_hosts

    workspace = Workspace.enter()
    print("Waiting for a training stage that needs this host. Ctrl-C stops it.", file=sys.stderr, flush=True)
    with suppress(KeyboardInterrupt):
        if (status := join_hosts(workspace.state("hosts"), once)) and once:
            raise FatalError(f"This host's ranks ended with status {status}.")
