"""Importance matrices, in llama.cpp's GGUF format and in its legacy .dat one."""

import os
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path

import numpy as np

from blockscale.errors import BlockscaleError
from blockscale.files.gguf.cursor import damaged, decode_text, open_input
from blockscale.files.gguf.foreign import SNIFF_BYTES, foreign_kind
from blockscale.files.gguf.header import MAGIC
from blockscale.files.gguf.reader import read_gguf
from blockscale.files.model import Metadata, ValueType
from blockscale.formats import F32

SUMS, COUNTS = ".in_sum2", ".counts"
_LEGACY_ENTRY_LIMIT = 2**18
_LEGACY_TEXT_LIMIT = 2**16
_LEGACY_VALUE_LIMIT = 2**25  # in one entry: 1024 experts with rows of 32768
_REMEDY = "give a file written by `blockscale imatrix` or llama-imatrix"


@dataclass(frozen=True)
class Imatrix:
    # By weight tensor: the mean squared input of each column, as float32; one run of columns per expert.
    entries: dict[str, np.ndarray]
    datasets: list[str]
    chunk_count: int  # 0 if the file does not say


@dataclass(frozen=True)
class Totals:
    """An importance matrix before the division, in which form two can be added."""

    sums: dict[str, np.ndarray]  # [experts or 1, columns] of squared inputs
    counts: dict[str, np.ndarray]  # [experts or 1] of tokens
    datasets: list[str]
    chunk_count: int

    def means(self, name: str) -> np.ndarray:
        """Flat. An expert that no token reached gets ones."""
        sums, counts = self.sums[name], self.counts[name][:, None]
        with np.errstate(over="ignore"):
            return np.divide(sums, counts, out=np.ones_like(sums), where=counts > 0).reshape(-1)


def read_imatrix(path: Path) -> Imatrix:
    """Either format; the contents decide, not the name."""
    totals = read_totals(path, chunk_size=1)
    entries = {name: totals.means(name) for name in totals.sums}
    for name, values in entries.items():
        _check_values(path, name, values)
    return Imatrix(entries, totals.datasets, totals.chunk_count)


def read_totals(path: Path, chunk_size: int) -> Totals:
    """A legacy file counts chunks without giving their size, and holds all experts as one row."""
    path = Path(path)
    with open_input(path) as file, np.errstate(all="ignore"):
        start = file.read(SNIFF_BYTES)
        if start.startswith(MAGIC):
            totals = _read_gguf_format(path)
        elif foreign := foreign_kind(start):
            raise BlockscaleError(f"{path} is not an importance matrix: it is {foreign[0]}; {_REMEDY}")
        else:
            file.seek(0)
            totals = _read_legacy_format(_LegacyFile(path, file), chunk_size)
    for name in totals.sums:
        _check_values(path, name, totals.sums[name])
        _check_values(path, name, totals.counts[name])
    return totals


def _check_values(path: Path, name: str, values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise BlockscaleError(f"{path}: the entry {name} holds a NaN or Inf; collect the imatrix again")
    if (values < 0).any():
        raise BlockscaleError(
            f"{path}: the entry {name} holds a negative number, which no count or sum of squares is; "
            "collect the imatrix again"
        )


def _read_gguf_format(path: Path) -> Totals:
    model = read_gguf(path)
    tensors = {tensor.name: tensor for tensor in model.tensors}
    names = dict.fromkeys(name.rpartition(".")[0] for name in tensors if name.endswith((SUMS, COUNTS)))
    if not names:
        raise BlockscaleError(f"{path} is a GGUF file, but holds no importance data; {_REMEDY}")
    totals = Totals({}, {}, *_provenance(path, model.metadata))
    for name in names:
        for part in (name + SUMS, name + COUNTS):
            if part not in tensors:
                raise damaged(path, f"the tensor {part} is missing")
        sums, counts = tensors[name + SUMS], tensors[name + COUNTS]
        if sums.format != F32 or counts.format != F32 or counts.weights != sums.rows:
            raise damaged(path, f"the entry {name} needs F32 sums, and an F32 count for each row of them")
        totals.sums[name] = sums.read(0, sums.rows)
        totals.counts[name] = counts.read(0, counts.rows).reshape(-1)
    return totals


def _provenance(path: Path, metadata: Metadata) -> tuple[list[str], int]:
    """Only labels depend on these keys, so a file may lack them."""
    datasets, chunks = metadata.get("imatrix.datasets"), metadata.get("imatrix.chunk_count")
    if datasets and datasets.item_type is not ValueType.STRING:
        raise damaged(path, "imatrix.datasets is not a list of strings")
    if chunks and (type(chunks.value) is not int or not 0 <= chunks.value < 2**32):
        raise damaged(path, "imatrix.chunk_count is not a count")
    return list(datasets.value) if datasets else [], chunks.value if chunks else 0


class _LegacyFile:
    """The format has no magic number, so a size that does not fit may also mean another kind of file."""

    def __init__(self, path: Path, file: BufferedReader) -> None:
        self.path = path
        self.remaining = os.fstat(file.fileno()).st_size
        self._file = file

    def refuse(self, cause: str) -> BlockscaleError:
        return BlockscaleError(f"{self.path} is damaged or not an importance matrix: {cause}; {_REMEDY}")

    def take(self, size: int, what: str) -> bytes:
        data = self._file.read(size) if 0 <= size <= self.remaining else None
        if data is None or len(data) != size:
            raise self.refuse(f"{what} needs {size:,} bytes, and {self.remaining:,} are left")
        self.remaining -= size
        return data

    def integer(self, what: str) -> int:
        return int.from_bytes(self.take(4, what), "little", signed=True)

    def text(self, what: str) -> str:
        length = self.integer(what)
        if length > _LEGACY_TEXT_LIMIT:
            raise self.refuse(f"{what} has {length:,} bytes")
        return decode_text(self.take(length, what))


def _read_legacy_format(file: _LegacyFile, chunk_size: int) -> Totals:
    count = file.integer("the entry count")
    if not 1 <= count <= _LEGACY_ENTRY_LIMIT:
        raise file.refuse(f"it claims {count:,} entries")
    sums, counts = {}, {}
    for _ in range(count):
        name = file.text("an entry's name")
        what = f"the entry {name}"
        calls, length = file.integer(what), file.integer(what)
        if name in sums or length < 1:
            raise file.refuse(f"{what} appears twice" if name in sums else f"{what} has no values")
        if length > _LEGACY_VALUE_LIMIT:
            raise file.refuse(f"{what} claims {length:,} values")
        sums[name] = np.frombuffer(file.take(4 * length, what), "<f4")[None] * np.float32(chunk_size)
        counts[name] = np.array([max(calls, 1) * chunk_size], np.float32)
    # Older files end after the entries, or after the chunk count.
    chunk_count = file.integer("the chunk count") if file.remaining else 0
    dataset = file.text("the dataset's name") if file.remaining else ""
    return Totals(sums, counts, [dataset] if dataset else [], max(chunk_count, 0))
