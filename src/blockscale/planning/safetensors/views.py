"""Views between a checkpoint's arrays and tensors in their planned types."""

import numpy as np

from blockscale.errors import BlockscaleError
from blockscale.files.lazy_array import LazyArray
from blockscale.files.model import LazyTensor
from blockscale.files.safetensors.reader import DTYPES
from blockscale.formats.fp4 import Fp4Format
from blockscale.models.conversion import ConvertedTensor
from blockscale.planning.plan import PlannedTensor
from blockscale.planning.reading import finite_peak
from blockscale.planning.schemes import Scheme


class Movable(LazyArray):
    """A fitted tensor with an element for each weight, so that its rows and columns can be reordered.

    A rounded weight is its code, with its group's scale byte above that.
    """

    def __init__(self, tensor: LazyTensor, scheme: Scheme | None) -> None:
        super().__init__(tensor.shape, np.dtype(np.uint16 if scheme else np.float32))
        self._tensor, self._scheme = tensor, scheme

    def read(self, start: int, stop: int) -> np.ndarray:
        data = self._tensor.read(start, stop)
        if self._scheme is None:
            return data.astype(self.dtype)
        codes, scales = self._scheme.split(data)
        return codes | (scales.astype(self.dtype) << 8).repeat(self._scheme.group_size, axis=1)


class AsPlanned(LazyTensor):
    """An array that needs no rounding, in its planned type: floats as they are, or a Movable's codes."""

    def __init__(self, planned: PlannedTensor, array: LazyArray) -> None:
        super().__init__(planned.name, planned.shape, planned.format)
        self._array = array

    def read(self, start: int, stop: int) -> np.ndarray:
        if isinstance(fmt := self.format, Fp4Format):
            coded = self._array.read(start, stop).reshape(-1, fmt.block_size)
            blocks = fmt.from_codes(coded.astype(np.uint8), coded[:, :: fmt.group_size] >> 8)
            return blocks.view(np.uint8).reshape(stop - start, -1)
        floats, dtype = ConvertedTensor(self.name, self._array), DTYPES[fmt.label]
        values = floats.read(start, stop)
        finite_peak(floats, values, start)
        if values.dtype != dtype:
            with np.errstate(over="ignore"):
                values = self._array.read(start, stop).astype(dtype)
            if np.isinf(values).any():
                raise BlockscaleError(
                    f"{self.name} has come to overflow {dtype}; start from a BF16 checkpoint"
                )
        return values.view(np.uint8)
