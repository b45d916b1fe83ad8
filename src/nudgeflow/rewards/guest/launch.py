"""The sandbox's first process: sets the limits, runs one job in a child, and exits with how it ended."""

import marshal
import os
import resource
import signal
import site
import sys

TIMED_OUT = 124
READY = b"ready"


def main(job_fd: int, ready_fd: int) -> None:
    with os.fdopen(job_fd, "rb") as file:
        job = marshal.load(file)
    # Loaded before rights are dropped, and before the clock starts.
    if job["role"] == "checker":
        from .checker import check as run
    elif job["role"] == "library":
        from .library import serve as run
    else:
        run = run_script
    if child := os.fork():
        os._exit(supervise(child, job))
    confine(job)
    os.write(ready_fd, READY)  # from here on, a failure is the program's and not the sandbox's
    os.close(ready_fd)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    run(job)


def supervise(child: int, job: dict) -> int:
    if "link" in job:
        os.close(job["link"])
    signal.signal(signal.SIGALRM, lambda *_: os._exit(TIMED_OUT))
    signal.setitimer(signal.ITIMER_REAL, job["clock_seconds"])
    _, status, usage = os.wait4(child, 0)
    if os.waitstatus_to_exitcode(status) == -signal.SIGPROF or usage.ru_utime + usage.ru_stime > job["seconds"]:
        return TIMED_OUT
    return int(status != 0)


def confine(job: dict) -> None:
    if (user := job["user"]) is not None:
        os.setgid(user)
        os.setuid(user)
    for name, limit in job["limits"].items():
        kind = getattr(resource, name)
        ceiling = resource.getrlimit(kind)[1]
        if ceiling != resource.RLIM_INFINITY:
            limit = min(limit, ceiling)
        resource.setrlimit(kind, (limit, limit))
    signal.setitimer(signal.ITIMER_PROF, job["seconds"])
    sys.set_int_max_str_digits(0)
    sys.setrecursionlimit(20_000)
    site.setquit()


def run_script(job: dict) -> None:
    module = sys.modules["__main__"] = type(sys)("__main__")
    sys.argv = ["solution.py"]
    exec(compile(job["source"], "solution.py", "exec"), vars(module))
