"""Files of lines that are plain while they are small. A large NAME is stored as NAME.zst, and read by either name."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Self

COMPRESSED = ".zst"
MAX_PLAIN_BYTES = 1 << 22  # also the size of each frame of a compressed file


class LineWriter:
    """The same lines always give the same bytes."""

    def __init__(self, path: Path) -> None:
        self._plain, self._compressed = path, _compressed(path)
        self._pending = bytearray()
        for earlier in (self._plain, self._compressed):
            earlier.unlink(missing_ok=True)

    def write(self, line: bytes) -> None:
        self._pending += line
        if len(self._pending) > MAX_PLAIN_BYTES:
            self._append_frame()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._compressed.exists():
            self._append_frame()
        else:
            self._plain.write_bytes(self._pending)

    def _append_frame(self) -> None:
        import pyarrow  # only now, as every command imports this module

        with self._compressed.open("ab") as file:
            file.write(pyarrow.compress(self._pending, "zstd"))
        self._pending = bytearray()


def read_lines(path: Path) -> Iterator[bytes]:
    if not path.exists() and _compressed(path).exists():
        path = _compressed(path)
    if path.suffix == COMPRESSED:
        import pyarrow

        with path.open("rb") as file:
            yield from io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"), 1 << 20)
    else:
        with path.open("rb") as file:
            yield from file


def _compressed(path: Path) -> Path:
    return path.with_name(path.name + COMPRESSED)
