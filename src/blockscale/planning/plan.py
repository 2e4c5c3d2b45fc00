"""The plan: every tensor's type, place and reason, as plain data, complete before anything is written."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING

from blockscale.files.gguf.writer import TensorEntry
from blockscale.files.model import LazyTensor
from blockscale.files.staging.output import OutputFile
from blockscale.formats import Format
from blockscale.planning.recipe import Override
from blockscale.planning.roles import stored_shape

if TYPE_CHECKING:  # it brings ml_dtypes
    from blockscale.planning.schemes import Scheme


class Decider(StrEnum):
    """What chooses a tensor's type, if no Override does."""

    NEVER_QUANTIZED = "never quantized"
    COPY = "copied"
    PRESET = "preset"
    PURE = "--pure"
    EMBEDDING_TYPE = "--token-embedding-type"
    OUTPUT_TYPE = "--output-tensor-type"
    LEAVE_OUTPUT = "--leave-output-tensor"
    SIZE_TARGET = "size target"
    TRAINED_TYPE = "trained in this type"


@dataclass(frozen=True)
class PlannedTensor(TensorEntry):
    source: Format
    reason: str  # for people alone
    decider: Decider | Override = Decider.NEVER_QUANTIZED
    wanted: Format | None = None  # the type that its rows did not fit
    search: bool = False
    scale: str | None = None  # the name of its NVFP4 tensor scale
    fused: tuple[str, ...] = ()  # the tensors, itself included, that must have the same tensor scale
    scheme: "Scheme | None" = None  # parts its blocks into several outputs
    shard: int = 0
    offset: int = 0  # from the start of its shard
    scale_offsets: tuple[int, ...] = ()  # of the scheme's other outputs

    @classmethod
    def copy_of(cls, tensor: LazyTensor, decider: Decider = Decider.COPY) -> "PlannedTensor":
        return cls(
            tensor.name, stored_shape(tensor.shape), tensor.format, tensor.format, str(decider), decider
        )

    @property
    def copied(self) -> bool:
        return self.format == self.source


@dataclass(frozen=True)
class OutputPlan:
    tensors: tuple[PlannedTensor, ...]  # in file order
    shards: tuple[OutputFile, ...]
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    folder: Path | None = None  # the new folder, if the shards are its files
    runtimes: tuple[str, ...] = ()  # that load it

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)
