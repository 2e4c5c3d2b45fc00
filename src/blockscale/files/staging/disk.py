"""Writes, flushes and locks that also work on network file systems."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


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


def try_to_lock(descriptor: int) -> bool:
    """False if another process holds it. A file system without locks must still be usable."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def remove_if_empty(folder: Path) -> None:
    """Close its files first: NFS keeps a deleted file in the folder for as long as it is open."""
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
