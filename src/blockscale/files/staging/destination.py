"""Whether a path may be written, and what to say when it cannot."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from blockscale.errors import BlockscaleError


def check_destination(path: Path, *, force: bool, inputs: Iterable[Path] = ()) -> None:
    """Refuse a path that cannot, or must not, be written."""
    with explained(path):
        if not path.parent.is_dir():
            raise BlockscaleError(f"cannot write {path}: there is no folder {path.parent}; create it first")
        if not os.access(path.parent, os.W_OK | os.X_OK):
            raise BlockscaleError(f"cannot write {path}: the folder is read-only; choose another output")
        if path.exists():
            if not path.is_file():
                raise BlockscaleError(f"cannot write {path}: it is not a regular file; choose another output")
            if any(source.exists() and path.samefile(source) for source in inputs):
                raise BlockscaleError(f"the output {path} is also an input; choose another output")
        if os.path.lexists(path) and not force:
            raise already_exists(path)


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise cannot_write(path, error) from error


def already_exists(path: Path) -> BlockscaleError:
    return BlockscaleError(f"{path} already exists; pass --force to replace it, or choose another output")


def cannot_write(path: Path, error: OSError) -> BlockscaleError:
    cause = f"{error.strerror} ({error.filename})" if error.filename else error.strerror
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    remedy = "; make room, or choose an output on another disk" if full else ""
    return BlockscaleError(f"cannot write {path}: {cause}{remedy}")
