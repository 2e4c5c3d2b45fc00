"""What happens to a tensor on its way from a checkpoint to GGUF. Every step can be undone.

Where several tensors are picked from one, undoing gives zeros for the others, so they sum to the whole.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from blockscale.files.lazy_array import (
    Concatenated,
    InMemory,
    LazyArray,
    Mapped,
    Reordered,
    Reshaped,
    Transposed,
    TransposedStack,
)


class Step(Protocol):
    def apply(self, x: LazyArray) -> LazyArray: ...

    def undo(self, x: LazyArray) -> LazyArray: ...


@dataclass(frozen=True)
class Regroup:
    """See the entries along an axis as [..., outer, inner, width], and swap outer with inner.

    The first `skip` entries stay in place.
    """

    outer: int
    inner: int
    width: int = 1
    skip: int = 0
    axis: int = 0

    def apply(self, x: LazyArray) -> LazyArray:
        if 1 in (self.outer, self.inner):
            return x
        order = np.arange(x.shape[self.axis])
        moved = order[self.skip :].reshape(-1, self.outer, self.inner, self.width).swapaxes(1, 2)
        return Reordered(x, np.concatenate([order[: self.skip], moved.ravel()]), self.axis)

    def undo(self, x: LazyArray) -> LazyArray:
        return replace(self, outer=self.inner, inner=self.outer).apply(x)


def halves_to_neighbours(size: int) -> Regroup:
    """transformers rotates entry j of a head with entry j + size/2; llama.cpp often rotates neighbours."""
    return Regroup(2, size // 2)


class Transpose:
    def apply(self, x: LazyArray) -> LazyArray:
        return Transposed(x) if len(x.shape) == 2 else TransposedStack(x)

    undo = apply


@dataclass(frozen=True)
class Reshape:
    old: tuple[int, ...]
    new: tuple[int, ...]

    def apply(self, x: LazyArray) -> LazyArray:
        return Reshaped(x, self.new)

    def undo(self, x: LazyArray) -> LazyArray:
        return Reshaped(x, self.old)


@dataclass(frozen=True)
class Pick:
    """Some of each matrix's `length` rows, or with axis -1, of its columns."""

    wanted: Sequence[int]
    length: int
    axis: int = -2

    def apply(self, x: LazyArray) -> LazyArray:
        if self.axis == -1:
            return Reordered(x, np.array(self.wanted), 1)
        return Reshaped(Reordered(x, self._rows(x), 0), (*x.shape[:-2], len(self.wanted), x.columns))

    def undo(self, x: LazyArray) -> LazyArray:
        shape, by_columns = list(x.shape), self.axis == -1
        shape[self.axis] = self.length
        taken = np.array(self.wanted) if by_columns else self._rows(x)
        order = np.full(self.length * (1 if by_columns else x.matrices), len(taken))
        order[taken] = np.arange(len(taken))
        zeros = InMemory(np.zeros((x.rows, 1) if by_columns else (1, x.columns), x.dtype))
        return Reshaped(Reordered(Concatenated([x, zeros], by_columns), order, by_columns), tuple(shape))

    def _rows(self, x: LazyArray) -> np.ndarray:
        return (np.arange(x.matrices)[:, None] * self.length + self.wanted).ravel()


class AddOne:
    """For a norm that multiplies by 1 + weight, where llama.cpp multiplies by the weight."""

    def apply(self, x: LazyArray) -> LazyArray:
        return Mapped(x, lambda values: values + 1)

    def undo(self, x: LazyArray) -> LazyArray:
        return Mapped(x, lambda values: values - 1)


@dataclass(frozen=True)
class Multiply:
    factor: float

    def apply(self, x: LazyArray) -> LazyArray:
        return Mapped(x, lambda values: values * self.factor)

    def undo(self, x: LazyArray) -> LazyArray:
        return Mapped(x, lambda values: values / self.factor)


@dataclass(frozen=True)
class Exp:
    """Worked in float64, so that the rounded result does not depend on the CPU's float32 exp."""

    sign: int = 1

    def apply(self, x: LazyArray) -> LazyArray:
        return Mapped(x, lambda values: self.sign * np.exp(values, dtype=np.float64).astype(np.float32))

    def undo(self, x: LazyArray) -> LazyArray:
        return Mapped(x, lambda values: np.log(self.sign * values, dtype=np.float64).astype(np.float32))
