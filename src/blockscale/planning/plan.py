"""The plan: every tensor's type, place and reason, as plain data, complete before anything is written."""

import math
from dataclasses import dataclass
from pathlib import Path

from blockscale.files.gguf.writer import TensorEntry
from blockscale.files.model import LazyTensor
from blockscale.formats import Format
from blockscale.planning.roles import stored_shape


@dataclass(frozen=True)
class PlannedTensor(TensorEntry):
    source: Format
    reason: str
    wanted: Format | None = None  # the type that its rows did not fit
    search: bool = False
    scale: str | None = None  # the tensor that receives its NVFP4 tensor scale
    fused: tuple[str, ...] = ()  # the tensors, itself included, that must have the same tensor scale
    shard: int = 0
    offset: int = 0  # from the start of its shard

    @classmethod
    def copy_of(cls, tensor: LazyTensor, reason: str = "copied") -> "PlannedTensor":
        return cls(tensor.name, stored_shape(tensor.shape), tensor.format, tensor.format, reason)

    @property
    def copied(self) -> bool:
        return self.format == self.source

    @property
    def weights(self) -> int:
        return math.prod(self.shape)

    @property
    def columns(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def rows(self) -> int:
        return self.weights // self.columns

    @property
    def matrices(self) -> int:
        """The number of experts, or 1."""
        return math.prod(self.shape[:-2])


@dataclass(frozen=True)
class Shard:
    path: Path
    header: bytes
    size: int


@dataclass(frozen=True)
class Plan:
    tensors: tuple[PlannedTensor, ...]  # in file order
    shards: tuple[Shard, ...]
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)
