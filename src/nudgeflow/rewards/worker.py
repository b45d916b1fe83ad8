"""Runs the methods of a grader or of tools in processes that can be killed.

A fork server is a subprocess that builds one object, which pays for its imports. It then forks a child on request, and
the child answers calls on its own copy of that object. So a child that hangs or crashes is cheap to replace.
"""

import asyncio
import itertools
import os
import pickle
import resource
import signal
import socket
import struct
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NoReturn

from nudgeflow.errors import InputError
from nudgeflow.system.processes import die_with_parent

START_SECONDS = 300
STOP_SECONDS = 10
MAX_REPLY_BYTES = 2**27
# A child's number and its memory limit. With a socket attached it asks for that child, and without one it kills it.
REQUEST = struct.Struct("qq")


class CallError(Exception):
    """The other process raised an exception. An `InputError` is raised as itself instead."""


class ProcessEndedError(ChildProcessError):
    def __init__(self, status: int | None = None) -> None:
        super().__init__("the process ended")
        self.status = status  # a child's exit status, or minus its signal. None if the fork server was lost


class ForkServer:
    """It is a plain subprocess, so any thread or daemon process may own one. It ends when its owner does."""

    def __init__(self) -> None:
        self._control, theirs = socket.socketpair()
        self._numbers, self._is_loaded = itertools.count(), False
        with theirs:
            for end in (self._control, theirs):
                end.setblocking(True)  # a library may have set a default timeout
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "nudgeflow.rewards.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # a plugin's prints must not reach a command's JSON output
                env=os.environ | {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,
            )

    def load(self, build: Callable[[], object]) -> None:
        """Have the server call `build`, which is pickled, for the object that its children will serve."""
        with Connection(os.dup(self._control.fileno())) as connection:
            connection.send(build)
            _receive(connection, START_SECONDS)
        self._is_loaded = True

    def fork(self, memory_mb: int | None = None) -> "Child":
        number, (ours, theirs) = next(self._numbers), Pipe()
        with theirs:
            socket.send_fds(self._control, [REQUEST.pack(number, memory_mb or 0)], [theirs.fileno()])
        return Child(ours, partial(self._control.sendall, REQUEST.pack(number, 0)))

    def close(self) -> None:
        """Kills the children too, and whatever they started."""
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)  # closing is not enough, as a fork of ours may hold a copy
        self._control.close()
        if self._process.returncode is None:
            if self._is_loaded:
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(STOP_SECONDS)
            kill_group(self._process.pid)
            self._process.wait()


class Child:
    """A call raises `InputError` or `CallError` if the method fails, and an `OSError` if the child ends or is late."""

    def __init__(self, connection: Connection, kill: Callable[[], None]) -> None:
        self._connection, self._kill = connection, kill

    def call(self, method: str, *arguments: Any, seconds: float) -> Any:
        self._connection.send((method, arguments))
        return _receive(self._connection, seconds)

    async def call_async(self, method: str, *arguments: Any, seconds: float) -> Any:
        self._connection.send((method, arguments))
        loop, answered = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._connection, answered.set)
        try:
            await asyncio.wait_for(answered.wait(), seconds)
        finally:
            loop.remove_reader(self._connection)
        return _receive(self._connection, 0)

    def close(self) -> None:
        """Kills it, and whatever it started."""
        with suppress(OSError):
            self._kill()
        self._connection.close()


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _receive(connection: Connection, seconds: float) -> Any:
    if not connection.poll(seconds):
        raise TimeoutError(f"A worker gave no answer in {seconds:g} s.")
    try:
        kind, value = pickle.loads(connection.recv_bytes(MAX_REPLY_BYTES))
    except (EOFError, OSError, pickle.UnpicklingError) as error:
        raise ProcessEndedError from error
    if kind == "result":
        return value
    raise {"refusal": InputError, "failure": CallError, "ended": ProcessEndedError}[kind](value)


# The rest runs in the fork server and its children.


def main(control: socket.socket) -> None:
    # A shutdown sends this to every process, and training still needs its graders and tools for the step that it saves.
    signal.signal(signal.SIGTERM, lambda *_: None)
    with Connection(os.dup(control.fileno())) as connection:
        try:
            target = connection.recv()()
        except Exception as error:
            connection.send(_error_reply(error))
            return
        connection.send(("result", None))
    children: dict[int, tuple[int, Connection]] = {}
    try:
        with suppress(ConnectionError):
            _fork_on_request(control, target, children)
    finally:
        for pid, _ in children.values():
            kill_group(pid)
        for pid, _ in children.values():
            os.waitpid(pid, 0)
    kill_group(os.getpid())  # with any process that a plugin started when it was imported


def _fork_on_request(control: socket.socket, target: object, children: dict[int, tuple[int, Connection]]) -> None:
    """Until the owner closes `control` or dies. `children` has each one's process id and connection, by its number."""
    signalled, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    previous_handler = signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        if signalled in wait([control, signalled]):
            os.read(signalled, 4096)
            _report_ended(children)
            continue
        request, descriptors, _, _ = socket.recv_fds(control, REQUEST.size, 1)
        if not request:
            return
        number, memory_mb = REQUEST.unpack(request)
        if descriptors:
            connection = Connection(descriptors[0])
            if not (pid := os.fork()):
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, previous_handler)
                os.close(signalled)
                os.close(wakeup)
                control.close()
                for _, sibling in children.values():
                    sibling.close()
                _serve(connection, target, memory_mb)
            with suppress(OSError):  # the child does this too, so the group exists whichever runs first
                os.setpgid(pid, pid)
            children[number] = pid, connection
        elif number in children:
            kill_group(children[number][0])


def _report_ended(children: dict[int, tuple[int, Connection]]) -> None:
    """A child that has ended cannot say why, so the server answers in its place."""
    for number, (pid, connection) in list(children.items()):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            del children[number]
            kill_group(pid)
            with connection, suppress(OSError):
                os.set_blocking(connection.fileno(), False)  # nobody may be reading
                connection.send(("ended", os.waitstatus_to_exitcode(status)))


def _serve(connection: Connection, target: object, memory_mb: int) -> NoReturn:
    status = 1
    try:
        os.setpgid(0, 0)
        die_with_parent()
        if memory_mb:
            resource.setrlimit(resource.RLIMIT_DATA, (memory_mb << 20, resource.getrlimit(resource.RLIMIT_DATA)[1]))
        while True:
            method, arguments = connection.recv()
            try:
                connection.send(("result", getattr(target, method)(*arguments)))
            except Exception as error:
                connection.send(_error_reply(error))
    except SystemExit as error:
        status = error.code if isinstance(error.code, int) else 1
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)  # exit handlers could remove what the server and its other children still use


def _error_reply(error: Exception) -> tuple[str, str]:
    """As text, since the owner may not be able to import the exception's class."""
    return ("refusal", str(error)) if isinstance(error, InputError) else ("failure", repr(error))


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
