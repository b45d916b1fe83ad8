"""Breaks runs of the smoke recipe in seeded ways, and checks that each ends exactly as an unbroken run does."""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.commands import nudgeflow
from benchmarks.faults.kinds import KINDS, trains
from benchmarks.faults.rig import Defect, Rig, Server, Target, clean_environment, signal_all
from nudgeflow.config.loading import parse_settings, read_params
from nudgeflow.pipeline.graph import build_graph
from nudgeflow.system.commands import quieten_dependencies
from nudgeflow.system.files import digest_file, write_json_lines

SETTINGS = [
    "data.train=[sample, pairs, unsolved]",
    "model.start_from=champion",
    "feedback={dataset: traffic, batch_size: 4}",
    "rewards.reward_model={name: builtin:tiny, train: {batch_size: 4, epochs: 2, learning_rate: 1.0e-3}}",
    *(f"rl.phases.{phase}.steps=4" for phase in range(4)),
]
WHEN_BROKEN = ["compute.checkpoint_seconds=0", "executor.retries=8", "executor.retry_delay_seconds=0.5"]
# A run has all the cheap faults, and one of these sets in turn. Those cost a restart of the flow or a server.
CHEAP = [*["kill-stage"] * 8, *["terminate-stage"] * 5, *["full-disk"] * 7, *["truncate-checkpoint"] * 4]
COSTLY = [
    ["shutdown", "second-run", "mlflow-outage", "mlflow-outage", "prefect-outage"],
    ["kill-flow", "ctrl-c", "hang", "hang"],
]
DISK_MB = 256
IN_NAMESPACE = "FAULTS_MOUNT_NAMESPACE"


@dataclass(frozen=True)
class Fault:
    kind: str
    stage: str
    moment: float  # the share of the stage's CPU time that passes first


@dataclass(frozen=True)
class Reference:
    weights: dict[str, str]
    curves: dict[str, list[list[Any]]]
    cpu_seconds: dict[str, float]


def plan(rng: random.Random, kinds: Sequence[str], stages: Sequence[str]) -> list[Fault]:
    """The stages share the faults evenly. Training gets every truncation, and the first MLflow outage."""
    slots = [*stages] * (len(kinds) // len(stages)) + rng.sample(stages, len(kinds) % len(stages))
    rng.shuffle(slots)
    faults, in_training = [], Counter({"truncate-checkpoint": len(kinds), "mlflow-outage": 1})
    for kind in sorted(kinds, key=lambda kind: kind not in in_training):
        stage = next(stage for stage in slots if trains(stage) or in_training[kind] <= 0)
        in_training[kind] -= 1
        slots.remove(stage)
        faults.append(Fault(kind, stage, rng.uniform(0, 0.8)))
    return faults


def inject(rig: Rig, fault: Fault, cpu_seconds: float) -> bool:
    """Pauses the stage to see that it is still at work, so that only a fault which lands is counted."""
    first_seen: dict[int, float] = {}

    def ripe() -> Target | bool:
        with suppress(psutil.NoSuchProcess):
            if target := rig.at_work(fault.stage):
                used = _cpu(target) - first_seen.setdefault(target.process.pid, _cpu(target))
                saved = len(target.checkpoints) > 1 or fault.kind != "truncate-checkpoint"  # one to fall back to
                if used >= fault.moment * cpu_seconds and saved:
                    return target
        return rig.committed(fault.stage)

    while isinstance(target := rig.until(f"{fault.stage} to start", ripe), Target):
        signal_all([target.process], signal.SIGSTOP)
        time.sleep(0.05)
        if rig.at_work(fault.stage) == target:
            return KINDS[fault.kind](rig, target)
        signal_all([target.process], signal.SIGCONT)
    return False


def unbroken_run(rig: Rig, stages: Sequence[str]) -> Reference:
    readings: dict[str, list[float]] = {stage: [] for stage in stages}

    def watch(stage: str) -> bool:
        with suppress(psutil.NoSuchProcess):
            if target := rig.at_work(stage):
                readings[stage].append(_cpu(target))
        return rig.committed(stage)

    rig.start_flow()
    for stage in stages:
        rig.until(stage, lambda: watch(stage))  # noqa: B023
    (summary,) = rig.summaries()
    results = {stage["name"]: stage["result"] for stage in summary["stages"]}
    if not (results["distil"]["tokens"] and results["feedback"].get("steps")):
        raise Defect("The teacher or the feedback stage had no work, so no fault could land in it.")
    seconds = {stage: cpu[-1] - cpu[0] if cpu else 0.0 for stage, cpu in readings.items()}
    return Reference(_weights(summary), _curves(rig, summary), seconds)


def broken_run(rig: Rig, faults: Sequence[Fault], reference: Reference) -> dict[str, Any]:
    stages, landed = list(reference.cpu_seconds), []
    rig.start_flow()
    try:
        for fault in sorted(faults, key=lambda fault: (stages.index(fault.stage), fault.moment)):
            # Training resumes, so its faults share one stage's worth of time. Any other stage starts over.
            sharing = sum(other.stage == fault.stage for other in faults) if trains(fault.stage) else 1
            landed.append(f"{fault.kind}@{fault.stage}")  # now, in case the run does not survive it
            hit = inject(rig, fault, reference.cpu_seconds[fault.stage] / sharing)
            print(f"  {landed[-1]}" if hit else f"  {landed.pop()} missed", file=sys.stderr, flush=True)
        for summary in rig.summaries():
            verify(rig, summary, reference)
    except Defect as defect:
        print(f"  {defect} The log ends:\n{rig.log.read_text(errors='replace')[-4000:]}", file=sys.stderr)
        return {"landed": landed, "planned": len(faults), "defect": str(defect)}
    return {"landed": landed, "planned": len(faults), "defect": None}


def verify(rig: Rig, summary: dict[str, Any], reference: Reference) -> None:
    if differing := [name for name, sha in reference.weights.items() if _weights(summary).get(name) != sha]:
        raise Defect(f"The weights differ: {', '.join(differing)}.")
    client, name = _mlflow(rig), summary["model"]["name"]
    versions = client.search_model_versions(f"name = '{name}'")
    hashes = [client.get_run(each.run_id).data.tags["nudgeflow.model.weights_sha256"] for each in versions]
    if hashes != [reference.weights["export/model.safetensors"]]:
        raise Defect(f"The registry has {len(versions)} versions, or one of other weights.")
    runs = client.search_runs([client.get_experiment_by_name(name).experiment_id])
    computed = [
        run for run in runs if "nudgeflow.stage" in run.data.tags and "nudgeflow.cached_from" not in run.data.tags
    ]
    if sorted(run.info.run_id for run in computed) != sorted(stage["mlflow_run_id"] for stage in summary["stages"]):
        raise Defect("A stage has several MLflow runs, or none.")
    if any(run.info.status != "FINISHED" for run in computed) or any(run.info.status == "RUNNING" for run in runs):
        raise Defect("An MLflow run was not ended.")
    if differing := [name for name, curve in _curves(rig, summary).items() if curve != reference.curves[name]]:
        raise Defect(f"The loss curve has gaps, doubles or other values: {', '.join(differing)}.")


def _weights(summary: dict[str, Any]) -> dict[str, str]:
    """The hash of every file of weights that any stage wrote."""
    return {
        f"{stage['name']}/{path.relative_to(stage['path'])}": digest_file(path)
        for stage in summary["stages"]
        for path in Path(stage["path"]).rglob("*.safetensors")
    }


def _curves(rig: Rig, summary: dict[str, Any]) -> dict[str, list[list[Any]]]:
    history = _mlflow(rig).get_metric_history
    return {
        stage["name"]: sorted([point.step, point.value] for point in history(stage["mlflow_run_id"], "loss"))
        for stage in summary["stages"]
        if trains(stage["name"])
    }


def _mlflow(rig: Rig) -> Any:
    from mlflow import MlflowClient

    uri = rig.environment.get("MLFLOW_TRACKING_URI", f"sqlite:///{rig.root}/.nudgeflow/mlflow/mlflow.db")
    return MlflowClient(uri, uri)


def _cpu(target: Target) -> float:
    return float(sum(target.process.cpu_times()[:2]))


def make_workspace(root: Path, folder: Path) -> None:
    """With data for every stage. The files and a teacher, which is the recipe's SFT model, are left in `folder`."""
    run, teaching = partial(nudgeflow, environment=clean_environment()), folder / "teaching"
    for workspace in (root, teaching):
        run(folder, "init", workspace, "--recipe", "smoke")
    run(teaching, "run", "--set=rl=off")
    run(teaching, "export", folder / "teacher", "--version=1")
    files = {
        "pairs": ({"prompt": f"Help {n}?", "chosen": f"Yes, {n}.", "rejected": f"No! {n}."} for n in range(80)),
        "unsolved": ({"question": f"Say {n} + {m}.", "answer": str(n + m)} for n in range(9) for m in range(9)),
        "traffic": ({"prompt": f"Greet user {n}.", "answer": f"Hello, {n}.", "score": n % 2} for n in range(120)),
    }
    for name, rows in files.items():
        write_json_lines(file := folder / f"{name}.jsonl", rows)
        run(root, "data", "collect" if name == "traffic" else "add", name, file)


class Bench:
    """Gives each run a copy of one new workspace, on a disk small enough to fill."""

    def __init__(self, folder: Path, overrides: Sequence[str], cleanup: ExitStack) -> None:
        self.folder, self.disk, self.template = folder, folder / "disk", folder / "template"
        self.overrides = [*SETTINGS, f"distil={{model: {folder / 'teacher'}}}", *overrides]
        self.disk.mkdir()
        if os.environ.get(IN_NAMESPACE):
            subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK_MB}m", "faults", self.disk], check=True)
            cleanup.callback(subprocess.run, ["umount", "--lazy", self.disk])
        self.servers = {name: Server(name, folder) for name in ("mlflow", "prefect")}
        for server in self.servers.values():
            cleanup.callback(server.kill)
        make_workspace(self.template, folder)
        settings = parse_settings(read_params(self.template / "params.yaml", self.overrides))
        self.stages = [stage.name for stage in build_graph(settings)]

    @contextmanager
    def rig(self, name: str, faults: Sequence[Fault]) -> Iterator[Rig]:
        print(f"Run {name}:", file=sys.stderr, flush=True)
        kinds, root = {fault.kind for fault in faults}, self.disk / name
        shutil.copytree(self.template, root)
        overrides = [*self.overrides, f"tracking.model_name={name}", *(WHEN_BROKEN if faults else [])]
        overrides += ["executor.heartbeat_seconds=15"] if "hang" in kinds else []
        servers = {name: server for name, server in self.servers.items() if f"{name}-outage" in kinds}
        with closing(Rig(root, self.folder / f"{name}.log", overrides, servers)) as rig:
            yield rig
        shutil.rmtree(root)


def measure(bench: Bench, seed: int, least: int, chosen: Sequence[str]) -> dict[str, Any]:
    with bench.rig("unbroken", []) as rig:
        reference = unbroken_run(rig, bench.stages)
    rng, runs = random.Random(seed), []
    while not runs or (not chosen and sum(len(run["landed"]) for run in runs) < least):
        if chosen:
            faults = [Fault(*each.split("@", 1), moment=rng.uniform(0, 0.5)) for each in chosen]
        else:
            faults = plan(rng, [*CHEAP, *COSTLY[len(runs) % len(COSTLY)]], bench.stages)
        with bench.rig(f"broken-{len(runs) + 1}", faults) as rig:
            runs.append(broken_run(rig, faults, reference))
    landed = [fault.split("@") for run in runs for fault in run["landed"]]
    return {
        "faults": len(landed),
        "identical": sum(len(run["landed"]) for run in runs if not run["defect"]),
        "kinds": dict(Counter(kind for kind, _ in landed)),
        "stages": dict(Counter(stage.partition(":")[0] for _, stage in landed)),
        "full_disk": "tmpfs" if bench.disk.is_mount() else "a limit on file size",
        "runs": runs,
    }


def enter_mount_namespace() -> None:
    """Start again where we may mount, if the system allows that. No other process sees what is mounted there."""
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if not os.environ.get(IN_NAMESPACE) and shutil.which("unshare"):
        trial = subprocess.run([*unshare, "mount", "-t", "tmpfs", "trial", tempfile.gettempdir()], capture_output=True)
        if trial.returncode == 0:
            os.execvpe("unshare", [*unshare, sys.executable, *sys.orig_argv[1:]], os.environ | {IN_NAMESPACE: "1"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=50, help="break runs until this many faults have landed")
    parser.add_argument("--only", nargs="+", default=[], metavar="KIND@STAGE", help=f"kinds: {', '.join(KINDS)}")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=YAML", help="as for `nudgeflow run`")
    arguments = parser.parse_args()
    enter_mount_namespace()
    quieten_dependencies()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="faults-") as folder, ExitStack() as cleanup:
        bench = Bench(Path(folder), arguments.set, cleanup)
        result = measure(bench, arguments.seed, arguments.faults, arguments.only)
    if arguments.json:
        print(json.dumps(result))
        return
    print(f"After {result['identical']} of {result['faults']} faults the run ended identical, with one version.")
    for title in ("kinds", "stages"):
        print(f"By {title}: {', '.join(f'{name} {count}' for name, count in result[title].items())}.")
    print(f"The full disk was {result['full_disk']}.")


if __name__ == "__main__":
    main()
