"""Importance matrices, in llama.cpp's GGUF format and in its legacy .dat one."""

import os
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path

import numpy as np

from blockscale.errors import BlockscaleError
from blockscale.files.gguf_cursor import damaged, decode_text, open_input
from blockscale.files.gguf_foreign import SNIFF_BYTES, foreign_kind
from blockscale.files.gguf_header import MAGIC
from blockscale.files.gguf_reader import read_gguf
from blockscale.files.model import LazyTensor, Metadata, ValueType
from blockscale.formats import F32

_SUMS, _COUNTS = ".in_sum2", ".counts"
_LEGACY_ENTRY_LIMIT = 2**18
_LEGACY_TEXT_LIMIT = 2**16
_LEGACY_VALUE_LIMIT = 2**25  # in one entry: 1024 experts with rows of 32768
_REMEDY = "give a file written by llama-imatrix"


@dataclass(frozen=True)
class Imatrix:
    # By weight tensor: the mean squared input of each column, as float32; one run of columns per expert.
    entries: dict[str, np.ndarray]
    datasets: list[str]
    chunk_count: int  # 0 if the file does not say


def read_imatrix(path: Path) -> Imatrix:
    """Either format; the contents decide, not the name."""
    path = Path(path)
    with open_input(path) as file, np.errstate(all="ignore"):
        start = file.read(SNIFF_BYTES)
        if start.startswith(MAGIC):
            imatrix = _read_gguf_format(path)
        elif foreign := foreign_kind(start):
            raise BlockscaleError(f"{path} is not an importance matrix: it is {foreign[0]}; {_REMEDY}")
        else:
            file.seek(0)
            imatrix = _read_legacy_format(_LegacyFile(path, file))
    for name, values in imatrix.entries.items():
        _check_finite(path, name, values)
    return imatrix


def _check_finite(path: Path, name: str, values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise BlockscaleError(f"{path}: the entry {name} holds a NaN or Inf; collect the imatrix again")


def _read_gguf_format(path: Path) -> Imatrix:
    model = read_gguf(path)
    tensors = {tensor.name: tensor for tensor in model.tensors}
    names = dict.fromkeys(name.rpartition(".")[0] for name in tensors if name.endswith((_SUMS, _COUNTS)))
    if not names:
        raise BlockscaleError(f"{path} is a GGUF file, but holds no importance data; {_REMEDY}")
    entries = {}
    for name in names:
        for part in (name + _SUMS, name + _COUNTS):
            if part not in tensors:
                raise damaged(path, f"the tensor {part} is missing")
        entries[name] = _mean_squares(path, name, tensors[name + _SUMS], tensors[name + _COUNTS])
    return Imatrix(entries, *_provenance(path, model.metadata))


def _mean_squares(path: Path, name: str, sums: LazyTensor, counts: LazyTensor) -> np.ndarray:
    if sums.format != F32 or counts.format != F32 or counts.rows * counts.columns != sums.rows:
        raise damaged(path, f"the entry {name} needs F32 sums, and an F32 count for each row of them")
    means, tokens = sums.read(0, sums.rows), counts.read(0, counts.rows).reshape(-1)
    _check_finite(path, name, tokens)
    means /= tokens[:, None]
    means[tokens <= 0] = 1  # an expert that no token reached
    return means.reshape(-1)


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


def _read_legacy_format(file: _LegacyFile) -> Imatrix:
    count = file.integer("the entry count")
    if not 1 <= count <= _LEGACY_ENTRY_LIMIT:
        raise file.refuse(f"it claims {count:,} entries")
    entries = {}
    for _ in range(count):
        name = file.text("an entry's name")
        what = f"the entry {name}"
        calls, length = file.integer(what), file.integer(what)
        if name in entries or length < 1:
            raise file.refuse(f"{what} appears twice" if name in entries else f"{what} has no values")
        if length > _LEGACY_VALUE_LIMIT:
            raise file.refuse(f"{what} claims {length:,} values")
        entries[name] = np.frombuffer(file.take(4 * length, what), "<f4") / np.float32(max(calls, 1))
    # Older files end after the entries, or after the chunk count.
    chunk_count = file.integer("the chunk count") if file.remaining else 0
    dataset = file.text("the dataset's name") if file.remaining else ""
    return Imatrix(entries, [dataset] if dataset else [], max(chunk_count, 0))
