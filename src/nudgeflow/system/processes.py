"""Ties a process to its parent, so that it does not outlive one that is killed outright."""

import ctypes
import os
import signal
import sys
import threading
import time

PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None  # looked up now: callers may have just forked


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
