"""Lazy tensors as float32."""

import numpy as np

from blockscale.array_api import Array, beside
from blockscale.files.model import LazyTensor
from blockscale.formats import F32
from blockscale.kernels.codec import decode_rows


def read_floats(tensor: LazyTensor, start: int, stop: int) -> np.ndarray:
    return decode_rows(tensor.read(start, stop), tensor.format)


class Folded(LazyTensor):
    """`source * row_scales * column_scales`. The scales have a row for each expert.

    If it is not a matrix, they have one for each row, so that every entry has its own column scale.
    """

    def __init__(self, source: LazyTensor, is_matrix: bool = True) -> None:
        super().__init__(source.name, source.shape, F32)
        self.source, count = source, source.matrices if is_matrix else source.rows
        self.row_scales = np.ones((count, self.rows // count), np.float32)
        self.column_scales = np.ones((count, self.columns), np.float32)

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.scaled(read_floats(self.source, start, stop), np.arange(start, stop))

    def scaled(self, values: Array, rows: np.ndarray) -> Array:
        """These rows of the source, in place."""
        matrices, places = np.unique(rows // self.row_scales.shape[1], return_inverse=True)
        columns = beside(values, self.column_scales[matrices])
        values *= beside(values, self.row_scales.reshape(-1, 1)[rows])
        values *= columns if len(matrices) == 1 else columns[beside(values, places)]
        return values
