"""The folder OUTPUT.calibration, where finished tensors wait, so that a killed run can resume.

Work is finished in units, such as a sublayer. A unit's record is written once its tensors are on disk.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from blockscale.errors import BlockscaleError
from blockscale.files.model import LazyTensor
from blockscale.files.staging.destination import check_space
from blockscale.files.staging.disk import sync, write_at
from blockscale.files.staging.work import WorkFolder
from blockscale.formats import Format


class FittedTensor(LazyTensor):
    def __init__(self, name: str, shape: tuple[int, ...], format: Format, path: Path) -> None:
        super().__init__(name, shape, format)
        self.path = path

    def read(self, start: int, stop: int) -> np.ndarray:
        width = self.format.row_bytes(self.columns)
        data = np.fromfile(self.path, np.uint8, (stop - start) * width, offset=start * width)
        return self.format.typed(data.reshape(-1, width))

    def write(self, start: int, data: np.ndarray) -> None:
        self.path.touch()
        write_at(self.path, np.ascontiguousarray(data).data, start * self.format.row_bytes(self.columns))


class Store:
    def __init__(self, output: Path) -> None:
        self._output = output
        self.folder = output.with_name(f"{os.fsdecode(os.fsencode(output.name)[:240])}.calibration")
        self.journal = self.folder / "blockscale-calibration"  # rewritten whenever the work starts afresh

    def check_space(self, output_size: int) -> None:
        needed = 2 * output_size - sum(file.stat().st_size for file in self.folder.glob("*"))
        check_space(self.folder.parent, needed, f"calibrating {self._output}, which is written twice")

    @contextmanager
    def opened(self, fingerprint: bytes) -> Iterator[None]:
        """Work with another fingerprint is discarded. The folder is removed on success, or if it is empty."""
        try:
            if not self.journal.exists() and any(self.folder.glob("*")):
                raise BlockscaleError(
                    f"{self.folder} is in the way of calibration's work; move it, or choose another output"
                )
            work, done = WorkFolder(self.journal, "*", self._output, "calibrating"), False
            try:
                if work.read_journal() != fingerprint:
                    work.start_afresh(fingerprint)
                yield
                done = True
            finally:
                work.close(keep=not done and bool(work.files()))
        except OSError as error:
            raise BlockscaleError(
                f"cannot calibrate in {self.folder}: {error.strerror}; mend that, and repeat the command"
            ) from error

    def path(self, name: str) -> Path:
        """Tensors' names come from the model, so they are no file names."""
        return self.folder / hashlib.sha256(ascii(name).encode()).hexdigest()[:24]

    def tensor(self, name: str, shape: tuple[int, ...], fmt: Format) -> FittedTensor:
        return FittedTensor(name, shape, fmt, self.path(name))

    def finished(self, unit: str) -> Any:
        """The unit's record, or None if it or one of its tensors is not whole."""
        try:
            sizes, record = json.loads(self.path(f"unit {unit}").read_bytes())
            is_whole = all(self.path(name).stat().st_size == size for name, size in sizes.items())
            return record if is_whole else None
        except (OSError, ValueError):
            return None

    def finish(self, unit: str, tensors: Iterable[LazyTensor], record: Any) -> None:
        sizes = {tensor.name: tensor.nbytes for tensor in tensors}
        for name in sizes:
            sync(self.path(name))
        self.path(f"unit {unit}").write_text(json.dumps([sizes, record]))
