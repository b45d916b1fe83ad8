"""The kinds of fault. Each is given a stage that is paused in its work, and says whether it landed."""

import os
import resource
import shutil
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from benchmarks.faults.rig import Defect, Rig, Target, family, is_gone, signal_all

TRAINING = ("reward-model", "sft", "rl", "feedback")


def trains(stage: str) -> bool:
    return stage.partition(":")[0] in TRAINING


def kill_stage(rig: Rig, target: Target) -> bool:
    target.process.kill()
    _await_end(rig, target)
    return True


def terminate_stage(rig: Rig, target: Target) -> bool:
    signal_all([target.process], signal.SIGTERM)
    target.process.resume()
    _await_end(rig, target)
    return True


def hang(rig: Rig, target: Target) -> bool:
    """The stage is simply left paused."""
    with_words = _expecting(rig, f"{target.stage} has hung")
    _await_end(rig, target)
    return with_words()


def truncate_checkpoint(rig: Rig, target: Target) -> bool:
    with_words = _expecting(rig, "is damaged")
    largest = max(target.checkpoints[-1].iterdir(), key=lambda path: path.stat().st_size)
    os.truncate(largest, largest.stat().st_size // 2)
    kill_stage(rig, target)
    return with_words()


def fill_disk(rig: Rig, target: Target) -> bool:
    """The workspace, the embedded stores and the temporary folder stay full until the attempt ends."""
    disk = rig.root.parent
    if not disk.is_mount():
        return _forbid_writing(rig, target)
    with_words, filler = _expecting(rig, f"{target.stage}: a disk is full"), disk / "filler"
    try:
        _fill(filler)
        target.process.resume()
        rig.until("the attempt's end", lambda: _fill(filler) or is_gone(target.process))
    finally:
        filler.unlink(missing_ok=True)
    return not rig.committed(target.stage) and with_words()


def stop_flow(how: signal.Signals, rig: Rig, target: Target) -> bool:
    """Ctrl-C reaches the terminal's process group; a shutdown or a power cut reaches every process. Then run again."""
    flow = next(flow for flow in rig.flows if target.process in family(flow.pid))
    processes = family(flow.pid)
    with_words = _expecting(rig, "The same command takes up")
    rig.flows.remove(flow)
    if how == signal.SIGINT:
        with_stop = _expecting(rig, f"{target.stage}: stopping")
        os.killpg(flow.pid, how)
        with_stop()
    else:
        signal_all(processes, how)
    signal_all([target.process], signal.SIGCONT)
    rig.until("the stopped run's processes to end", lambda: all(map(is_gone, processes)))
    if flow.wait() != (-how if how == signal.SIGKILL else 1):
        raise Defect(f"After {how.name} the run ended with status {flow.returncode}.")
    rig.start_flow()
    return how == signal.SIGKILL or with_words()


def second_run(rig: Rig, target: Target) -> bool:
    """The two meet at this stage, and race through the rest."""
    with_words = _expecting(rig, f"{target.stage}: waiting for another run")
    rig.start_flow()
    with_words()
    target.process.resume()
    return True


def outage(server: str, rig: Rig, target: Target) -> bool:
    """The server is killed. It is started again only once the stage has finished, unless the stage cannot."""
    if server in rig.outages:
        target.process.resume()
        return False
    rig.servers[server].wait()
    rig.servers[server].kill()
    target.process.resume()
    if server == "prefect" or trains(target.stage):
        rig.outages[server] = target.stage
    else:
        rig.servers[server].start()
    return True


KINDS: dict[str, Callable[[Rig, Target], bool]] = {
    "kill-stage": kill_stage,
    "terminate-stage": terminate_stage,
    "hang": hang,
    "truncate-checkpoint": truncate_checkpoint,
    "full-disk": fill_disk,
    "kill-flow": partial(stop_flow, signal.SIGKILL),
    "shutdown": partial(stop_flow, signal.SIGTERM),
    "ctrl-c": partial(stop_flow, signal.SIGINT),
    "second-run": second_run,
    "mlflow-outage": partial(outage, "mlflow"),
    "prefect-outage": partial(outage, "prefect"),
}


def _await_end(rig: Rig, target: Target) -> None:
    rig.until("the attempt's end", lambda: is_gone(target.process))


def _expecting(rig: Rig, words: str) -> Callable[[], bool]:
    """Gives a function that waits until the run has said these words once more."""
    before = rig.said(words)
    return lambda: rig.until(f"the words {words!r}", lambda: rig.said(words) > before)


def _fill(filler: Path) -> None:
    with suppress(OSError), filler.open("ab") as file:
        if free := shutil.disk_usage(filler.parent).free:
            os.posix_fallocate(file.fileno(), file.tell(), free)


def _forbid_writing(rig: Rig, target: Target) -> bool:
    """Where no disk can be mounted: each of the stage's writes to a file fails, though with another error."""
    target.process.rlimit(resource.RLIMIT_FSIZE, (0, 0))
    target.process.resume()
    _await_end(rig, target)
    return not rig.committed(target.stage)
