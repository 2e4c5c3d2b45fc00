"""Output files that appear only when complete, and that an interrupted run can take up again.

Work happens in the folder OUTPUT.partial, which holds a part for each file and a journal. The journal
starts with a fingerprint of the job and goes on with a checksummed record for each finished step. It
never runs ahead of the disk: a background thread flushes the parts, and only then appends records.
A lock on the journal keeps a second run out.
"""

import errno
import hashlib
import os
import shutil
import struct
import threading
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Self

from blockscale.errors import BlockscaleError, is_interruption
from blockscale.files.staging.destination import already_exists, cannot_write, check_destination, explained
from blockscale.files.staging.disk import remove_if_empty, sync, try_to_lock, write_at

Record = tuple[float, float]

_RECORD = struct.Struct("<dd")
_CHECKSUM_BYTES = 4
_FLUSH_SECONDS = 0.1
_LONGEST_NAME = 255
_PART_SUFFIX = ".blockscale-part"


class StagedOutput:
    """A context in which to fill `parts`, `record` each finished step, and at last `publish`.

    An interruption keeps the work, and `records` then starts with the steps already done, provided
    that the fingerprint is the same. An error removes it.
    """

    def __init__(self, files: Sequence[tuple[Path, int]], fingerprint: bytes, *, force: bool) -> None:
        self._paths = [path for path, _ in files]
        self._sizes = [size for _, size in files]
        self._fingerprint = fingerprint
        self._force = force
        self._folder = work_folder(self._paths[0])
        self._journal_path = self._folder / "blockscale-journal"
        self._stop = threading.Event()
        self._flusher = threading.Thread(target=self._flush_until_stopped, daemon=True)
        self._flush_error: OSError | None = None
        self._unflushed: list[tuple[int, Record]] = []
        # A worker that outlives its run must not find another job's parts under the same names.
        self.parts = [self._folder / f"{fingerprint.hex()[:16]}-{n}{_PART_SUFFIX}" for n in range(len(files))]
        self.records: list[Record] = []

    def __enter__(self) -> Self:
        with explained(self._paths[0]):
            self._journal = self._lock()
        try:
            if not self._resume():
                self._start_afresh()
            self._flusher.start()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            self._stop_flushing()
            with suppress(OSError):
                if is_interruption(error) and self.records and not self._flush_error:
                    self._flush()
                else:
                    self._remove_parts()
                    self._journal_path.unlink()
        finally:
            os.close(self._journal)
            remove_if_empty(self._folder)
        if isinstance(error, OSError) and not isinstance(error, BrokenPipeError):
            raise cannot_write(self._paths[0], error) from error

    def record(self, part: int, record: Record) -> None:
        """The next step is done: its bytes are in `parts[part]`."""
        if self._flush_error:
            raise self._flush_error
        self.records.append(record)
        self._unflushed.append((part, record))

    def publish(self, headers: Sequence[bytes]) -> None:
        """Write the headers, without which no reader takes a part for a model, and name the files."""
        self._stop_flushing()
        if self._flush_error:
            raise self._flush_error
        for path, part, header in zip(self._paths, self.parts, headers, strict=True):
            check_destination(path, force=self._force)
            write_at(part, header, 0)
            sync(part)
        # Readers open the first shard. While it is absent, they cannot mix old shards with new.
        if self._force and len(self._paths) > 1:
            self._paths[0].unlink(missing_ok=True)
        for path, part in reversed(list(zip(self._paths, self.parts, strict=True))):
            if self._force:
                part.replace(path)
            else:
                _move_unless_taken(part, path)
        with suppress(OSError):  # not every file system can flush a folder
            sync(self._paths[0].parent)

    def _lock(self) -> int:
        while True:
            try:
                self._folder.mkdir(exist_ok=True)
            except FileExistsError:
                raise BlockscaleError(
                    f"cannot write {self._paths[0]}: the file {self._folder} has the name of its work "
                    "folder; move that file, or choose another output"
                ) from None
            try:
                journal = os.open(
                    self._journal_path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o666
                )
            except FileNotFoundError:  # a finishing run has just removed the folder
                continue
            if not try_to_lock(journal):
                os.close(journal)
                raise BlockscaleError(
                    f"another run is writing {self._paths[0]}; wait for it, or choose another output"
                )
            if os.fstat(journal).st_nlink:
                return journal
            os.close(journal)

    def _resume(self) -> bool:
        journal = os.pread(self._journal, os.fstat(self._journal).st_size, 0)
        sizes = [part.stat().st_size if part.exists() else None for part in self.parts]
        if not journal.startswith(self._fingerprint) or sizes != self._sizes:
            return False
        end, step = len(self._fingerprint), _RECORD.size + _CHECKSUM_BYTES
        while end + step <= len(journal):
            record = _RECORD.unpack_from(journal, end)
            if journal[end : end + step] != self._entry(record):
                break
            self.records.append(record)
            end += step
        os.ftruncate(self._journal, end)
        self._check_space(sum(self._sizes) - sum(part.stat().st_blocks * 512 for part in self.parts))
        return True

    def _start_afresh(self) -> None:
        os.ftruncate(self._journal, 0)
        os.fsync(self._journal)  # or a power cut could leave old records to vouch for new parts
        self._remove_parts()
        self._check_space(sum(self._sizes))
        for part, size in zip(self.parts, self._sizes, strict=True):
            with part.open("xb") as file:
                file.truncate(size)
        os.write(self._journal, self._fingerprint)

    def _check_space(self, needed: int) -> None:
        usage = shutil.disk_usage(self._folder)
        if usage.total and usage.free < needed:  # some network file systems report no size at all
            raise BlockscaleError(
                f"not enough disk space for {self._paths[0]}: it needs {needed / 1e6:,.1f} MB and "
                f"{usage.free / 1e6:,.1f} MB is free; make room, or choose an output on another disk"
            )

    def _remove_parts(self) -> None:
        for part in self._folder.glob(f"*{_PART_SUFFIX}"):
            part.unlink()

    def _entry(self, record: Record) -> bytes:
        packed = _RECORD.pack(*record)
        return packed + zlib.crc32(self._fingerprint + packed).to_bytes(_CHECKSUM_BYTES, "little")

    def _flush(self) -> None:
        steps = self._unflushed[:]
        for part in {part for part, _ in steps}:
            sync(self.parts[part])
        del self._unflushed[: len(steps)]
        entries = b"".join(self._entry(record) for _, record in steps)
        if os.write(self._journal, entries) < len(entries):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _flush_until_stopped(self) -> None:
        try:
            while not self._stop.wait(_FLUSH_SECONDS):
                self._flush()
        except OSError as error:
            self._flush_error = error

    def _stop_flushing(self) -> None:
        self._stop.set()
        if self._flusher.is_alive():
            self._flusher.join()


def work_folder(output: Path) -> Path:
    name = os.fsencode(output.name)
    too_long = len(name + b".partial") > _LONGEST_NAME
    return output.with_name(f"{hashlib.sha256(name).hexdigest() if too_long else output.name}.partial")


def _move_unless_taken(part: Path, path: Path) -> None:
    try:
        os.link(part, path)  # unlike a rename, this never replaces a file
    except FileExistsError:
        raise already_exists(path) from None
    except OSError:  # FAT and many network file systems have no links
        part.rename(path)
