"""A tensor that is F32 in the model, and that a checkpoint holds in 16 bits, perhaps as another quantity."""

from collections.abc import Sequence

import numpy as np

from blockscale.errors import BlockscaleError
from blockscale.files.lazy_array import InMemory, LazyArray, Mapped
from blockscale.files.model import LazyTensor
from blockscale.models.convert.steps import Step


class Narrowed(LazyTensor):
    """Reads as a loader of the output will see it. Each read takes the whole, so it suits small tensors."""

    def __init__(self, source: LazyTensor, steps: Sequence[Step], dtype: np.dtype) -> None:
        """`steps` lead from the checkpoint to the model."""
        super().__init__(source.name, source.shape, source.format)
        self._source, self._steps, self._dtype = source, steps, dtype

    def over(self, source: LazyTensor) -> "Narrowed":
        """Other values for the same tensor."""
        return Narrowed(source, self._steps, self._dtype)

    def as_written(self, values: np.ndarray) -> np.ndarray:
        """[rows, columns] of the whole tensor, after the way to the checkpoint and back."""
        array: LazyArray = InMemory(values.reshape(self.shape))
        for step in reversed(self._steps):
            array = step.undo(array)
        array = Mapped(array, lambda own: own.astype(self._dtype).astype(np.float32))
        for step in self._steps:
            array = step.apply(array)
        return array.read(0, self.rows)

    def read(self, start: int, stop: int) -> np.ndarray:
        values = self._source.read(0, self.rows)
        written = self.as_written(values)
        if np.isinf(written).any() and np.isfinite(values).all():
            raise BlockscaleError(
                f"{self.name} has come to overflow {self._dtype}; start from a BF16 checkpoint"
            )
        return written[start:stop]
