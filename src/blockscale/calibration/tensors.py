"""Small helpers over lazy tensors."""

import numpy as np

from blockscale.files.model import LazyTensor
from blockscale.formats import Format
from blockscale.kernels.codec import decode_rows


def read_floats(tensor: LazyTensor, start: int, stop: int) -> np.ndarray:
    return decode_rows(tensor.read(start, stop), tensor.format)


class HeldTensor(LazyTensor):
    """In memory. `data` is [rows, row bytes]."""

    def __init__(self, name: str, shape: tuple[int, ...], format: Format, data: np.ndarray) -> None:
        super().__init__(name, shape, format)
        self.data = format.typed(data)

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.data[start:stop]
