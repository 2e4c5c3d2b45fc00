"""Rules that tie each GGUF tensor to the checkpoint tensors it is made of, in both directions."""

import re
from dataclasses import dataclass

import numpy as np

from blockscale.errors import BlockscaleError
from blockscale.files.lazy_array import InMemory, LazyArray, Stacked, Window
from blockscale.models.convert.steps import Step

# The same weights are saved under different prefixes by a base model, a causal one and a multimodal one.
WRAPPERS = re.compile(r"^(?:(?:model|language_model|transformer)\.)+")


def unwrapped(name: str) -> str:
    """One name for all of a weight's spellings. transformers 5 calls Mixtral's experts `mlp`."""
    return WRAPPERS.sub("", name).replace(".block_sparse_moe.", ".mlp.")


class CheckpointWeights:
    """A checkpoint's tensors, found under any wrapper, and a record of those taken."""

    def __init__(self, source: str, arrays: dict[str, LazyArray], remedy: str = "") -> None:
        self.source = source
        self.remedy = remedy or "check that config.json belongs to these weights"  # for any that do not fit
        self.arrays = arrays
        self.stored_names: dict[str, str] = {}
        self.taken: list[str] = []
        self.zeroed: list[str] = []
        for name in arrays:
            if (other := self.stored_names.setdefault(unwrapped(name), name)) != name:
                raise BlockscaleError(f"{source}: {other} and {name} name the same weight; remove one")

    def __contains__(self, name: str) -> bool:
        return unwrapped(name) in self.stored_names

    def take(self, name: str, shape: tuple[int, ...]) -> LazyArray:
        from blockscale.files.safetensors.quantized import PLAIN_FLOATS  # its ml_dtypes is slow to import

        if name not in self:
            raise BlockscaleError(f"{self.source}: the tensor {name} is missing; {self.remedy}")
        name = self.stored_names[unwrapped(name)]
        array = self.arrays[name]
        if array.shape != shape:
            raise BlockscaleError(
                f"{self.source}: {name} has the shape {list(array.shape)}, but config.json implies "
                f"{list(shape)}; {self.remedy}"
            )
        if array.dtype not in PLAIN_FLOATS:
            raise BlockscaleError(f"{self.source}: {name} holds {array.dtype}; use the BF16 checkpoint")
        self.taken.append(name)
        return array

    def zeros(self, name: str, shape: tuple[int, ...]) -> LazyArray:
        self.zeroed.append(name)
        return InMemory(np.zeros(shape, np.float32))

    def stand_in(self, name: str, other: str) -> None:
        """If `name` is missing, `other` goes by that name instead of its own."""
        if name not in self and other in self:
            self.stored_names[unwrapped(name)] = self.stored_names.pop(unwrapped(other))

    def left_over(self) -> list[str]:
        taken = set(self.taken)
        return [name for name in self.arrays if name not in taken]


@dataclass(frozen=True)
class Rule:
    name: str  # in GGUF
    source: str  # in the checkpoint
    shape: tuple[int, ...]  # in the checkpoint
    steps: tuple[Step, ...] = ()
    optional: bool = False
    starts_at_zero: bool = False  # so that is what transformers uses where it is missing

    def to_gguf(self, weights: CheckpointWeights) -> LazyArray | None:
        is_missing = self.source not in weights
        if is_missing and self.optional:
            return None
        array = (weights.zeros if is_missing and self.starts_at_zero else weights.take)(
            self.source, self.shape
        )
        for step in self.steps:
            array = step.apply(array)
        return array

    def to_checkpoint(self, array: LazyArray) -> dict[str, LazyArray]:
        for step in reversed(self.steps):
            array = step.undo(array)
        return {self.source: array}


@dataclass(frozen=True)
class ExpertsRule:
    """One projection of all a layer's experts: stored a matrix each, or fused into one tensor."""

    name: str
    source: str  # with {} for the expert's number
    shape: tuple[int, int, int]  # experts, rows, columns
    fused_source: str  # [experts, parts × rows, columns]
    part: int = 0
    parts: int = 1

    def to_gguf(self, weights: CheckpointWeights) -> LazyArray:
        count, rows, columns = self.shape
        for name in (self.fused_source, f"{self.fused_source}.weight"):
            if name in weights:
                fused = weights.take(name, (count, self.parts * rows, columns))
                firsts = range(self.part * rows, fused.rows, self.parts * rows)
                return Stacked([Window(fused, (rows, columns), first) for first in firsts])
        return Stacked([weights.take(self.source.format(expert), (rows, columns)) for expert in range(count)])

    def to_checkpoint(self, array: LazyArray) -> dict[str, LazyArray]:
        """A matrix each, which every version of transformers loads."""
        count, rows, columns = self.shape
        return {self.source.format(i): Window(array, (rows, columns), i * rows) for i in range(count)}


AnyRule = Rule | ExpertsRule
