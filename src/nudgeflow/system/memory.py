"""The host's memory as this process may use it, which in a container is less than the machine has."""

from contextlib import suppress
from pathlib import Path

import psutil

LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")  # cgroups 2 and 1


def host_bytes() -> int:
    sizes = [int(psutil.virtual_memory().total)]
    for path in LIMITS:
        with suppress(OSError, ValueError):  # "max" is no limit
            sizes.append(int(Path(path).read_text()))
    return min(sizes)


def free_host_bytes() -> int:
    return int(min(psutil.virtual_memory().available, host_bytes() - psutil.Process().memory_info().rss))
