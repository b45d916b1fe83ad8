"""Ties a process to its parent, and finds the memory that it may use, which in a container is not the machine's."""

import ctypes
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None  # looked up now: callers may have just forked

LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")  # cgroups 2 and 1


def die_with_parent(how: signal.Signals = signal.SIGKILL) -> None:
    """On Linux this holds across exec, and the parent is the thread that started this process."""
    if _prctl:
        _prctl(PR_SET_PDEATHSIG, how)
    else:
        threading.Thread(target=_watch, args=(os.getppid(), how), daemon=True).start()


def _watch(parent: int, how: signal.Signals) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os.kill(os.getpid(), how)


def host_bytes() -> int:
    sizes = [int(psutil.virtual_memory().total)]
    for path in LIMITS:
        with suppress(OSError, ValueError):  # "max" is no limit
            sizes.append(int(Path(path).read_text()))
    return min(sizes)


def free_host_bytes() -> int:
    return int(min(psutil.virtual_memory().available, host_bytes() - psutil.Process().memory_info().rss))
