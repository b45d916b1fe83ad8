"""Hard links, through which equal files take the room of one."""

import filecmp
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

READ_ONLY = 0o555


def share_if_equal(original: Path, copy: Path) -> None:
    """The shared file is read-only, since a write through one name would reach the other."""
    if original.is_file() and copy.is_file() and filecmp.cmp(original, copy, shallow=False):
        link = copy.with_name(f".{copy.name}.link")
        with suppress(OSError):  # they are on two file systems, or theirs has no hard links
            link.hardlink_to(original)
            link.chmod(link.stat().st_mode & READ_ONLY)
            link.replace(copy)
        link.unlink(missing_ok=True)


def share_weights(original: Path, copy: Path) -> None:
    """Of two model folders."""
    for shard in original.glob("*.safetensors"):
        share_if_equal(shard, copy / shard.name)


def freed_bytes(paths: Iterable[Path]) -> dict[Path, int]:
    """What removing each file or folder gives back, in this order. A shared file counts with its last name."""
    removed, freed = Counter[tuple[int, int]](), {}
    for path in paths:
        freed[path] = 0
        for file in (each.lstat() for each in (path, *path.rglob("*")) if not each.is_dir()):
            removed[file.st_dev, file.st_ino] += 1
            freed[path] += file.st_size * (removed[file.st_dev, file.st_ino] == file.st_nlink)
    return freed
