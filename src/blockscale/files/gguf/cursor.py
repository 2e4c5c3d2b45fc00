"""Read a header front to back, checking every count and length before anything is allocated."""

import os
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any

from blockscale.errors import BlockscaleError

# The largest vocabularies take about 15 MB. Without a limit, one wrong length in a
# 50 GB file would pass the check against its size and exhaust the memory.
HEADER_LIMIT = 128 * 2**20
_READ_AHEAD = 2**18
_LENGTH = struct.Struct("<Q")


@contextmanager
def open_input(path: Path) -> Iterator[BufferedReader]:
    """Open a regular file. The system's errors, then or while it is read, become ours."""
    try:
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode):
            kind = "a folder" if stat.S_ISDIR(mode) else "a pipe or device"
            raise BlockscaleError(f"{path} is {kind}; give the path of a file")
        with path.open("rb") as file:
            yield file
    except FileNotFoundError:
        cause = "is a link to a file that is gone" if path.is_symlink() else "does not exist"
        raise BlockscaleError(f"{path} {cause}; check the path") from None
    except OSError as error:
        raise BlockscaleError(f"cannot read {path}: {error.strerror}") from None


def damaged(path: Path, cause: str) -> BlockscaleError:
    return BlockscaleError(f"{path} is damaged: {cause}; download or create it again")


def decode_text(raw: bytes) -> str:
    """Bytes that are not UTF-8, as some vocabularies hold, survive until `encode_text`."""
    return raw.decode("utf-8", "surrogateescape")


def encode_text(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


class Cursor:
    """A position in a file. `what` names the item being read, for the message if it does not fit."""

    def __init__(self, path: Path, file: BufferedReader) -> None:
        self.path = path
        self.status = os.fstat(file.fileno())
        self.position = 0
        self._file = file
        self._buffer = bytearray()  # the file from its first byte on

    def require(self, size: int, what: str) -> None:
        end = self.position + size
        if end > self.status.st_size:
            raise BlockscaleError(
                f"{self.path} is cut short or damaged: {what} would end at byte {end:,}, "
                f"but the file has {self.status.st_size:,}; download or create it again"
            )
        if end > HEADER_LIMIT:
            raise damaged(self.path, f"{what} would take the header past {HEADER_LIMIT >> 20} MiB")

    def skip(self, size: int, what: str) -> None:
        self._load(size, what)
        self.position += size

    def take(self, size: int, what: str) -> bytes:
        self.skip(size, what)
        return self.since(self.position - size)

    def since(self, start: int) -> bytes:
        with memoryview(self._buffer) as view:
            return bytes(view[start : self.position])

    def number(self, code: str, what: str) -> Any:
        """One little-endian number, by its `struct` code."""
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code), what))[0]

    def string(self, what: str) -> str:
        return decode_text(self.take(self.number("Q", what), what))

    def skip_strings(self, count: int, what: str) -> None:
        """Runs once per token and merge, so it lets `struct` find the end of what is loaded."""
        self.require(count * _LENGTH.size, what)
        length_at, buffer, start = _LENGTH.unpack_from, self._buffer, self.position
        end = start
        for _ in range(count):
            try:
                end += 8 + length_at(buffer, end)[0]
            except (struct.error, OverflowError):
                self._load(end + 8 - start, what)
                end += 8 + length_at(buffer, end)[0]
        self.skip(end - start, what)

    def _load(self, size: int, what: str) -> None:
        end = self.position + size
        if end > len(self._buffer):
            self.require(size, what)
        while end > len(self._buffer):
            more = self._file.read(_READ_AHEAD)
            if not more:
                raise changed_meanwhile(self.path)
            self._buffer += more


def version_of(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def changed_meanwhile(path: Path) -> BlockscaleError:
    return BlockscaleError(f"{path} changed while it was being read; let its writer finish, then try again")
