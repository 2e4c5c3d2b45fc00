"""Names, writes and flushes that also work on network file systems."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_LONGEST_NAME = 255


def beside(path: Path, suffix: str) -> Path:
    """The name with a suffix, or its hash if that would be too long."""
    name = os.fsencode(path.name)
    too_long = len(name) + len(suffix) > _LONGEST_NAME
    return path.with_name(f"{hashlib.sha256(name).hexdigest() if too_long else path.name}{suffix}")


def write_at(path: Path, data: bytes | memoryview, offset: int) -> None:
    """Write into a part. Opening it each time lets any thread or process do so, with any number of parts."""
    rest = memoryview(data).cast("B")
    with _opened(path, os.O_WRONLY) as descriptor:
        while rest:
            written = os.pwrite(descriptor, rest, offset)
            rest, offset = rest[written:], offset + written


def sync(path: Path) -> None:
    with _opened(path, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
