"""Starts a Python job in bubblewrap: no network, no environment, and no files but Python's own."""

import importlib.util
import json
import marshal
import math
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from nudgeflow.config.rewards import RewardSettings
from nudgeflow.errors import InputError
from nudgeflow.rewards.base import CLOCK_FACTOR
from nudgeflow.rewards.guest import launch
from nudgeflow.rewards.worker import kill_group

NOBODY = 65534
START_SECONDS = 30
PYTHON = Path(sys.executable).resolve()
BOOT = "import sys; from nudgeflow_guest.launch import main; main(*map(int, sys.argv[1:]))"
ENVIRONMENT = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OMP_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
SYSTEM_LIBRARIES = ("/usr/lib", "/usr/lib64", "/usr/local/lib", "/lib", "/lib64", "/etc/ld.so.cache")
REMEDY = (
    "Install bubblewrap and allow user namespaces (docs/graders.md), or, to run generated programs with your own "
    "rights, files and network, set rewards.code.sandbox=none."
)


class SandboxError(Exception):
    """The sandbox itself failed, before the job began."""


@dataclass(frozen=True)
class Outcome:
    timed_out: bool
    crashed: bool
    output: bytes


class Sandbox:
    """Runs untrusted Python under limits on time, memory and output. Making one checks that it works here."""

    def __init__(self, settings: RewardSettings) -> None:
        self._settings = settings
        self._isolated = settings.code.sandbox != "none"
        self._packages = _package_folders(settings.code.packages)
        self._bwrap = shutil.which("bwrap")
        # The kernel exempts root from the process limit, so root's jobs run as nobody.
        self._user = NOBODY if self._isolated and os.getuid() == 0 and _user_exists_here(NOBODY) else None
        if self._isolated and self._bwrap is None:
            raise InputError(f"Code is graded in a sandbox, and there is no `bwrap` on the PATH. {REMEDY}")
        try:
            with self.start({"role": "script", "source": "import decimal, statistics"}) as job:
                if job.wait().crashed:
                    raise SandboxError("Python's standard library is not readable there")
        except (SandboxError, OSError) as error:
            raise InputError(f"The code sandbox does not start: {error}. {REMEDY}") from error

    @contextmanager
    def start(self, job: dict[str, Any], stdin: str = "") -> Iterator["SandboxProcess"]:
        """Start a job for `guest.launch`. Its `link`, if any, is a descriptor that it inherits."""
        with ExitStack() as stack:
            job_file, stdin_file, output, errors, ready = (
                stack.enter_context(tempfile.TemporaryFile()) for _ in range(5)
            )
            _fill(job_file, marshal.dumps(job | self._limits()))
            _fill(stdin_file, stdin.encode(errors="replace"))
            command = [str(PYTHON), "-SBPs", "-c", BOOT, str(job_file.fileno()), str(ready.fileno())]
            inherited = [job_file.fileno(), ready.fileno(), *([job["link"]] if "link" in job else [])]
            options = {"stdin": stdin_file, "stdout": output, "stderr": errors, "start_new_session": True}
            if self._isolated:
                process = self._spawn_isolated(command, inherited, options)
            else:
                process = self._spawn_bare(command, inherited, options, stack)
            running = SandboxProcess(
                process, output, errors, ready, self._settings.seconds * CLOCK_FACTOR + START_SECONDS
            )
            stack.callback(running.kill)
            yield running

    def _limits(self) -> dict[str, Any]:
        settings = self._settings
        limits = {
            "RLIMIT_CPU": math.ceil(settings.seconds) + 1,
            "RLIMIT_AS": settings.memory_mb << 20,
            "RLIMIT_FSIZE": settings.code.output_mb << 20,
            "RLIMIT_NOFILE": 64,
            "RLIMIT_CORE": 0,
        }
        if self._isolated:  # outside a user namespace this would count all of the user's processes
            limits["RLIMIT_NPROC"] = settings.code.processes + (self._user is None)  # the supervisor is one
        clock_seconds = settings.seconds * CLOCK_FACTOR
        return {"limits": limits, "seconds": settings.seconds, "clock_seconds": clock_seconds, "user": self._user}

    def _spawn_bare(self, command: list[str], fds: list[int], options: dict, stack: ExitStack) -> subprocess.Popen:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        for name, source in self._packages.items():
            (folder / name).symlink_to(source)
        env = ENVIRONMENT | {"PYTHONPATH": str(folder)}
        return subprocess.Popen(command, pass_fds=fds, env=env, cwd=folder, **options)

    def _spawn_isolated(self, command: list[str], fds: list[int], options: dict) -> subprocess.Popen:
        bwrap = [str(self._bwrap), "--unshare-all", "--unshare-user", "--as-pid-1", "--die-with-parent"]
        bwrap += ["--cap-drop", "ALL", *self._mounts()]
        env = ENVIRONMENT | {"PYTHONPATH": "/packages", "HOME": "/tmp", "LD_LIBRARY_PATH": f"{sys.base_prefix}/lib"}
        if self._user is None:
            return subprocess.Popen([*bwrap, *command], pass_fds=fds, env=env, **options)
        # bubblewrap maps one user only. Have it wait while we map two: root to mount with, and nobody to become.
        info, their_info = os.pipe()
        their_go, go = os.pipe()
        bwrap += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        bwrap += ["--info-fd", str(their_info), "--userns-block-fd", str(their_go)]
        with os.fdopen(info, "rb") as report, os.fdopen(go, "wb"):
            try:
                process = subprocess.Popen(
                    [*bwrap, *command], pass_fds=[*fds, their_info, their_go], env=env, **options
                )
            finally:
                os.close(their_info)
                os.close(their_go)
            _map_users(process, report.read())
        return process

    def _mounts(self) -> list[str]:
        # The folders that hold Python may lie in a home or a workspace, so its own parts are named one by one.
        python = [PYTHON, Path(sys.base_prefix, "lib"), Path(sysconfig.get_path("stdlib"))]
        visible = [*map(Path, SYSTEM_LIBRARIES), *python, *(path.resolve() for path in python)]
        binds = {str(path): path for path in visible if path.exists()}
        binds |= {f"/packages/{name}": source for name, source in self._packages.items()}
        mounts = ["--dev", "/dev", "--size", str(self._settings.code.output_mb << 20), "--perms", "1777"]
        mounts += ["--tmpfs", "/tmp"]
        for target, source in binds.items():
            mounts += ["--perms", "0755", "--dir", str(Path(target).parent), "--ro-bind", str(source), target]
        return [*mounts, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]


@dataclass(frozen=True)
class SandboxProcess:
    """A program that is running in the sandbox."""

    process: subprocess.Popen
    output: IO[bytes]
    errors: IO[bytes]
    ready: IO[bytes]
    deadline_seconds: float  # the job keeps its own time; this is for one that stops its clock

    def wait(self) -> Outcome:
        deadline = threading.Timer(self.deadline_seconds, self.kill)
        deadline.daemon = True
        deadline.start()
        status = self.process.wait()
        deadline.cancel()
        if _contents(self.ready) != launch.READY:
            raise SandboxError(_contents(self.errors).decode(errors="replace").strip()[-300:] or f"status {status}")
        return Outcome(status in (launch.TIMED_OUT, -signal.SIGKILL), status != 0, _contents(self.output))

    def kill(self) -> None:
        kill_group(self.process.pid)
        self.process.wait()


def _map_users(process: subprocess.Popen, info: bytes) -> None:
    if not info:  # bubblewrap failed, and `SandboxProcess.wait` will say why
        return
    try:
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{json.loads(info)['child-pid']}/{name}").write_text(f"0 0 1\n{NOBODY} {NOBODY} 1\n")
    except OSError as error:
        kill_group(process.pid)
        process.wait()
        raise SandboxError(f"root may not switch to the user nobody ({error.strerror}); run as another user") from error


def _user_exists_here(user: int) -> bool:
    """A rootless container may hold one user alone. Its root is then no real root, and the limit binds it."""
    try:
        ranges = [[int(word) for word in line.split()] for line in Path("/proc/self/uid_map").read_text().splitlines()]
    except OSError:
        return True
    return any(first <= user < first + count for first, _, count in ranges)


def _package_folders(names: tuple[str, ...]) -> dict[str, Path]:
    folders = {"nudgeflow_guest": Path(launch.__file__).resolve().parent}
    for spec in filter(None, map(importlib.util.find_spec, names)):
        if spec.has_location and spec.origin:
            path = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
            bundled_libraries = path.with_suffix(".libs")
            folders |= {found.name: found for found in (path, bundled_libraries) if found.exists()}
    return folders


def _fill(file: IO[bytes], content: bytes) -> None:
    file.write(content)
    file.seek(0)


def _contents(file: IO[bytes]) -> bytes:
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0)
