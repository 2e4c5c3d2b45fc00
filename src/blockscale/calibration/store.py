"""The folder OUTPUT.calibration, where finished tensors wait, so that a killed run can resume.

Work is finished in units, such as a sublayer. A unit's record is written once its tensors are on disk.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from blockscale.errors import BlockscaleError
from blockscale.files.model import LazyTensor
from blockscale.files.staging.disk import remove_if_empty, try_to_lock
from blockscale.formats import FloatFormat, Format

_MARK = "blockscale-calibration"


def store_folder(output: Path) -> Path:
    return output.with_name(f"{os.fsdecode(os.fsencode(output.name)[:240])}.calibration")


class StoredTensor(LazyTensor):
    def __init__(self, name: str, shape: tuple[int, ...], format: Format, path: Path) -> None:
        super().__init__(name, shape, format)
        self.path = path

    def read(self, start: int, stop: int) -> np.ndarray:
        width = self.format.row_bytes(self.columns)
        data = np.fromfile(self.path, np.uint8, (stop - start) * width, offset=start * width).reshape(
            -1, width
        )
        return data.view(self.format.dtype) if isinstance(self.format, FloatFormat) else data

    def write(self, start: int, data: np.ndarray) -> None:
        with os.fdopen(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(start * self.format.row_bytes(self.columns))
            file.write(np.ascontiguousarray(data).data)


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.mark = folder / _MARK  # holds the fingerprint, and the lock

    def path(self, name: str) -> Path:
        """Tensors' names come from the model, so they are no file names."""
        return self.folder / hashlib.sha256(ascii(name).encode()).hexdigest()[:24]

    def tensor(self, name: str, shape: tuple[int, ...], fmt: Format) -> StoredTensor:
        return StoredTensor(name, shape, fmt, self.path(name))

    def finished(self, unit: str) -> Any:
        """The unit's record, or None if it or one of its tensors is not whole."""
        try:
            sizes, record = json.loads(self.path(f"unit {unit}").read_bytes())
            return (
                record
                if all(self.path(name).stat().st_size == size for name, size in sizes.items())
                else None
            )
        except (OSError, ValueError):
            return None

    def finish(self, unit: str, tensors: Iterable[LazyTensor], record: Any) -> None:
        sizes = {tensor.name: tensor.nbytes for tensor in tensors}
        for name in sizes:
            with self.path(name).open("rb") as file:
                os.fsync(file.fileno())
        self.path(f"unit {unit}").write_text(json.dumps([sizes, record]))


@contextmanager
def opened_store(output: Path, fingerprint: bytes) -> Iterator[Store]:
    """Work with another fingerprint is discarded. The folder is removed on success, or if it is empty."""
    store = Store(store_folder(output))
    try:
        store.folder.mkdir(exist_ok=True)
        if not store.mark.exists() and any(store.folder.iterdir()):
            raise BlockscaleError(
                f"{store.folder} is in the way of calibration's work; move it, or choose another output"
            )
        with store.mark.open("a+b") as mark:
            if not try_to_lock(mark.fileno()):
                raise BlockscaleError(
                    f"another run is calibrating {output}; wait for it, or choose another output"
                )
            if store.mark.read_bytes() != fingerprint:
                for path in set(store.folder.iterdir()) - {store.mark}:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
                mark.truncate(0)
                mark.write(fingerprint)
                mark.flush()
            done = False
            try:
                yield store
                done = True
            finally:
                if done or list(store.folder.iterdir()) == [store.mark]:
                    shutil.rmtree(store.folder, ignore_errors=True)
                    mark.close()
                    remove_if_empty(store.folder)
    except OSError as error:
        raise BlockscaleError(
            f"cannot calibrate in {store.folder}: {error.strerror}; mend that, and repeat the command"
        ) from error
