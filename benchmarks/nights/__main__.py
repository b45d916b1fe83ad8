"""Thirty nights of a real schedule, with changing data and injected faults. Linux only.

python -m benchmarks.nights [--nights N] [--seed N] [--json]

Each night brings more problems, the same ones, a spoilt file, or a spoilt learning rate. Most nights get a fault.
The exit status is 1 if a night ends with the wrong champion, too many copies of weights, or a process left over.
"""

import argparse
import json
import random
import signal
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import httpx
import psutil
import yaml
from mlflow import MlflowClient

from benchmarks.commands import nudgeflow
from benchmarks.faults.rig import (
    DEADLINE_SECONDS,
    Defect,
    Server,
    clean_environment,
    family,
    is_gone,
    signal_all,
    start_python,
)
from nudgeflow.data.generator import write_sample_data
from nudgeflow.system.files import digest_file, read_json

KEPT = 3
# The champion and its predecessor besides the newest; and for those two and the newest, sft, rl and export.
MOST_COPIES = (KEPT + 2) + 3 * 3
NIGHTS = ["more", "more", "same", "more", "spoilt-file", "more", "spoilt-rate", "more", "more", "more"]
FAULTS = ["kill-stage", "terminate-stage", "kill-mlflow", "kill-run", "kill-prefect", None]


class Team:
    def __init__(self, folder: Path, running: ExitStack) -> None:
        self.folder, self.root, self.rows = folder, folder / "team", 300
        self.servers = {name: Server(name, folder) for name in ("mlflow", "prefect")}
        for server in self.servers.values():
            server.start()
            running.callback(server.kill)
        self.environment = clean_environment() | {"PREFECT_WORKER_QUERY_SECONDS": "1", "TMPDIR": str(folder)}
        self.nudgeflow("init", str(self.root), "--recipe", "smoke", cwd=folder)
        self.environment |= {"MLFLOW_TRACKING_URI": self.servers["mlflow"].url}
        self.environment |= {"PREFECT_API_URL": self.servers["prefect"].url}
        self.set_up("more")
        for server in self.servers.values():
            server.wait()
        log = running.enter_context((folder / "schedule.log").open("w"))
        options = {"cwd": self.root, "env": self.environment, "stdout": log, "stderr": log}
        self.worker = start_python("nudgeflow", "deploy", "--serve", **options)
        running.callback(lambda: signal_all(family(self.worker.pid), signal.SIGKILL))
        self.prefect = httpx.Client(base_url=self.servers["prefect"].url, trust_env=False, timeout=60)
        self.mlflow = MlflowClient(self.servers["mlflow"].url, self.servers["mlflow"].url)
        until("the schedule", lambda: "Serving" in (folder / "schedule.log").read_text())
        self.deployment = self.prefect.get("/deployments/name/scheduled-retrain/nudgeflow").json()["id"]

    def nudgeflow(self, *arguments: str, cwd: Path | None = None) -> None:
        nudgeflow(cwd or self.root, *arguments, environment=self.environment)

    def set_up(self, night: str) -> None:
        params, file = yaml.safe_load((self.root / "params.yaml").read_text()), self.root / "data/mine/problems.jsonl"
        if night == "same":
            return
        params["data"]["train"], params["retention"] = "mine", {"versions": KEPT}
        params["compute"]["checkpoint_seconds"], params["executor"] = 1, {"retry_delay_seconds": 0.1}
        params["sft"]["learning_rate"] = 1e-7 if night == "spoilt-rate" else 5e-3
        params["rl"]["phases"] = [{"method": "nfpo", "steps": 2}]
        (self.root / "params.yaml").write_text(yaml.safe_dump(params))
        self.rows += 60
        file.parent.mkdir(exist_ok=True)
        write_sample_data(file, "sums", self.rows, 0)
        if night == "spoilt-file":
            file.write_text("".join(f"{line[:-9]}\n" for line in file.read_text().splitlines()))

    def run(self, fault: str | None) -> dict[str, Any]:
        """The state that the night's run ends in. One that is killed is started again, as the next night's would be."""
        route, once = f"/deployments/{self.deployment}/create_flow_run", {"idempotency_key": uuid.uuid4().hex}
        run = until("Prefect", lambda: self.prefect.post(route, json=once).raise_for_status().json()["id"], 60)
        if fault:
            stage = until("sft", lambda: self.training() or self.ended(run))
            if not isinstance(stage, psutil.Process):
                raise Defect(f"The run ended before its fault: {stage['message']}")
            self.inject(fault, stage)
        state = until("the run", lambda: self.ended(run))
        return self.run(None) if fault == "kill-run" else state

    def inject(self, fault: str, stage: psutil.Process) -> None:
        if server := self.servers.get(fault.removeprefix("kill-")):
            server.kill()
            server.wait()
        else:
            victims = family(self.worker.pid)[1:] if fault == "kill-run" else [stage]
            signal_all(victims, signal.SIGTERM if fault == "terminate-stage" else signal.SIGKILL)

    def training(self) -> psutil.Process | None:
        if not any(self.root.glob(".nudgeflow/stages/sft/*.work/checkpoints/step-*")):
            return None
        return next((each for each in self.strays() if " stage sft " in " ".join(each.info["cmdline"] or [])), None)

    def ended(self, run: str) -> dict[str, Any] | None:
        state = self.prefect.get(f"/flow_runs/{run}").raise_for_status().json()["state"]
        return state if state["type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED") else None

    def strays(self) -> list[psutil.Process]:
        """All but the schedule's worker that work in the workspace."""
        found = [each for each in psutil.process_iter(["cwd", "cmdline"]) if each.info["cwd"] == str(self.root)]
        return [each for each in found if each.pid != self.worker.pid and not is_gone(each)]

    def registry_state(self) -> tuple[int, int]:
        """The newest version, and the champion. 0 stands for none."""
        if not (versions := self.mlflow.search_model_versions()):
            return 0, 0
        return len(versions), int(self.mlflow.get_registered_model("nudgeflow").aliases.get("champion", 0))

    def deserves_promotion(self, newest: int, champion: int) -> int:
        """By the newest verdicts."""
        gate = read_json(
            max(self.root.glob(".nudgeflow/stages/gate/*/gate.json"), key=lambda path: path.stat().st_mtime)
        )
        judged = [gate | {"version": newest}, *gate["challengers"]]
        return int(next((each["version"] for each in judged if each["outcome"] == "better"), champion))

    def fact(self, number: int, name: str) -> str:
        run_id = self.mlflow.get_model_version("nudgeflow", str(number)).run_id
        return str(self.mlflow.get_run(run_id).data.tags[f"nudgeflow.model.{name}"])

    def is_whole(self, number: int) -> bool:
        version = self.mlflow.get_model_version("nudgeflow", str(number))
        stored = self.folder.glob(f"mlartifacts/*/models/{version.source.rpartition('/')[2]}/**/*.safetensors")
        return [digest_file(path) for path in stored] == [self.fact(number, "weights_sha256")]


def until(what: str, condition: Any, seconds: float = DEADLINE_SECONDS) -> Any:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(httpx.HTTPError):  # a server may be starting, or its database busy
            if found := condition():
                return found
        time.sleep(0.3)
    raise Defect(f"We waited in vain for {what}.")


def spend_night(team: Team, night: str, fault: str | None) -> dict[str, Any]:
    newest, champion = team.registry_state()
    state = team.run(fault)
    expected = {"same": "Unchanged", "spoilt-file": "Failed"}.get(night, "Completed")
    if expected == "Completed":
        newest += 1
        champion = team.deserves_promotion(newest, champion) if night == "more" else champion
    if (found := (state["name"], *team.registry_state())) != (expected, newest, champion):
        raise Defect(f"Expected {expected, newest, champion}, and found {found}: {state['message']}")
    predecessor = team.fact(champion, "replaced") if champion else ""
    if not all(team.is_whole(int(each)) for each in (str(champion or ""), predecessor) if each.isdigit()):
        raise Defect("The champion or its predecessor has lost its weights.")
    until("the run's processes to end", lambda: not team.strays(), 30)
    files = [path for top in (team.root, team.folder / "mlartifacts") for path in top.rglob("*") if path.is_file()]
    if (copies := sum(path.suffix == ".safetensors" for path in files)) > MOST_COPIES:
        raise Defect(f"There are {copies} copies of weights.")
    megabytes = round(sum(path.stat().st_size for path in files) / 1e6, 1)
    return {"night": night, "fault": fault, "newest": newest, "champion": champion, "copies": copies, "mb": megabytes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nights", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    faults, nights = random.Random(arguments.seed).sample(FAULTS, len(FAULTS)), []
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        team = Team(Path(folder), running)
        for number in range(arguments.nights):
            team.set_up(night := NIGHTS[number % len(NIGHTS)])
            fault = None if night in ("same", "spoilt-file") else faults[number % len(faults)]
            try:
                nights.append(spend_night(team, night, fault))
            except Defect as defect:
                log = (team.folder / "schedule.log").read_text()[-3000:]
                sys.exit(f"{log}\nNight {number + 1} ({night}, {fault}): {defect}")
            print(number + 1, nights[-1], file=sys.stderr if arguments.json else sys.stdout, flush=True)
    if arguments.json:
        print(json.dumps({"nights": nights}))


if __name__ == "__main__":
    main()
