"""What happens to a tensor on its way from a checkpoint to GGUF. Every step can be undone."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from blockscale.files.lazy_array import LazyArray, Mapped, Reordered, Transposed, Window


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


class Transpose:
    def apply(self, x: LazyArray) -> LazyArray:
        return Transposed(x)

    undo = apply


class DropMiddleAxis:
    """[channels, 1, taps] to [channels, taps]."""

    def apply(self, x: LazyArray) -> LazyArray:
        return Window(x, (x.rows, x.columns))

    def undo(self, x: LazyArray) -> LazyArray:
        return Window(x, (x.rows, 1, x.columns))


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


class NegatedExp:
    """Worked in float64, so that the rounded result does not depend on the CPU's float32 exp."""

    def apply(self, x: LazyArray) -> LazyArray:
        return Mapped(x, lambda values: -np.exp(values, dtype=np.float64).astype(np.float32))

    def undo(self, x: LazyArray) -> LazyArray:
        return Mapped(x, lambda values: np.log(-values, dtype=np.float64).astype(np.float32))
