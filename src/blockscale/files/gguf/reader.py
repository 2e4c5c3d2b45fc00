"""A GGUF file, or a set of shards, as a Model."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from blockscale.errors import BlockscaleError
from blockscale.files.gguf.cursor import changed_meanwhile, open_input
from blockscale.files.gguf.dialects import Dialect, identify, relabelled
from blockscale.files.gguf.header import Header, StoredTensor
from blockscale.files.gguf.shards import read_shards, without_split_keys
from blockscale.files.model import LazyTensor, Model
from blockscale.formats import BF16


class GgufTensor(LazyTensor):
    """Each read opens the file anew, so a model of many shards holds no descriptor and needs no closing."""

    def __init__(self, stored: StoredTensor, header: Header, shard: int) -> None:
        super().__init__(stored.name, stored.shape, header.formats[stored.type_id])
        self.path = header.path
        self.shard = shard  # its index in Model.files
        self.offset = header.data_start + stored.offset
        self._version = _version_of(header.status)

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.format.typed(self._read_bytes(start, stop))

    def read_for_kernels(self, start: int, stop: int) -> np.ndarray:
        return (
            self._read_bytes(start, stop).view(np.uint16) if self.format == BF16 else self.read(start, stop)
        )

    def _read_bytes(self, start: int, stop: int) -> np.ndarray:
        if not 0 <= start <= stop <= self.rows:
            raise IndexError(f"{self.name} has {self.rows} rows, so no rows {start}..{stop}")
        row_bytes = self.format.row_bytes(self.columns)
        data = np.empty((stop - start, row_bytes), np.uint8)
        with open_input(self.path) as file:
            file.seek(self.offset + start * row_bytes)
            received = file.readinto(data.reshape(-1).data)
            if received != data.size or _version_of(os.fstat(file.fileno())) != self._version:
                raise changed_meanwhile(self.path)
        return data


def _version_of(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


@dataclass(kw_only=True)
class GgufModel(Model):
    """`metadata` is that of one whole file with the rocmfpx ids. `headers` has it as stored."""

    headers: list[Header]  # one per shard
    dialect: Dialect | None  # None if every type is a stock one

    @property
    def size(self) -> int:
        return sum(header.status.st_size for header in self.headers)


def read_gguf(path: Path) -> GgufModel:
    """Read and check the headers, given any one shard. No tensor data is read yet."""
    whole, headers = read_shards(Path(path))
    dialect = _detect_dialect(headers)
    metadata = without_split_keys(headers[0].metadata)
    return GgufModel(
        name=whole.name.removesuffix(".gguf"),
        metadata=relabelled(metadata, dialect.preset_number) if dialect else metadata,
        tensors=[
            GgufTensor(stored, header, shard)
            for shard, header in enumerate(headers)
            for stored in header.tensors
        ],
        files=[header.path for header in headers],
        headers=headers,
        dialect=dialect,
    )


def _detect_dialect(headers: list[Header]) -> Dialect | None:
    """The tensor ids decide. general.file_type is only a label, and forks disagree about it."""
    found, found_id = None, None
    for header in headers:
        for type_id in header.formats:
            _, dialect = identify(type_id)
            if dialect and found and dialect is not found:
                raise BlockscaleError(
                    f"{header.path} mixes the type ids {found_id} ({found.name}) and {type_id} "
                    f"({dialect.name}), so one of them means something else; start from the original model"
                )
            if dialect:
                found, found_id = dialect, type_id
    return found
