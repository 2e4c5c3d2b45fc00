"""A model's tensors, in the layout of the product kernels."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from blockscale.backends.device import Weights
from blockscale.files.model import LazyTensor, Model
from blockscale.formats import F16, BlockFormat, FloatFormat
from blockscale.kernels.codec import decode_rows, encode_rows
from blockscale.kernels.linear.matrix import PackedMatrix
from blockscale.models.ops import Parameter

_SLAB_BYTES = 2**20


class PackedWeights(Weights):
    def __init__(self, model: Model, threads: int) -> None:
        super().__init__(model)
        self.threads = threads
        self._matrices: dict[str, PackedMatrix] = {}
        self._arrays: dict[str, np.ndarray] = {}

    def array(self, parameter: Parameter) -> np.ndarray:
        if parameter.name not in self._arrays:
            self._arrays[parameter.name] = self.read(parameter)
        return self._arrays[parameter.name]

    def matrix(self, parameter: Parameter) -> PackedMatrix:
        name, (experts, rows) = parameter.name, (1, *parameter.shape)[-3:-1]
        if name not in self._matrices:
            self._matrices[name] = matrix = self._pack(self.tensors[name], rows, experts)
            if scales := self.tensor_scales(parameter):
                matrix.factors[:] = self.read(scales)
        return self._matrices[name]

    def look_up(self, name: str, wanted: np.ndarray) -> np.ndarray:
        """Rows as float32: from memory if the matrix is loaded, or else from the source."""
        if name in self._matrices:
            return self._matrices[name].decoded_rows(wanted)
        return self.read_rows(name, wanted)

    def replace(self, tensor: LazyTensor) -> None:
        self.tensors[tensor.name] = tensor
        self._matrices.pop(tensor.name, None)
        self._arrays.pop(tensor.name, None)

    def unload(self) -> None:
        self._matrices.clear()
        self._arrays.clear()

    def _pack(self, tensor: LazyTensor, rows: int, experts: int) -> PackedMatrix:
        # A type that has no kernel is held as F16.
        has_kernel = isinstance(tensor.format, BlockFormat | FloatFormat)
        matrix = PackedMatrix(tensor.format if has_kernel else F16, rows, tensor.columns, experts)
        height = max(1, _SLAB_BYTES // matrix.tiles.shape[-1]) * matrix.band_rows

        def put(slab: tuple[int, int]) -> bool:
            expert, first = slab
            data = tensor.read(expert * rows + first, expert * rows + min(first + height, rows))
            if not has_kernel:
                data = encode_rows(decode_rows(data, tensor.format), F16).data
            return matrix.put_rows(first, data, expert)

        slabs = [(expert, first) for expert in range(experts) for first in range(0, rows, height)]
        with ThreadPoolExecutor(self.threads) as pool:
            if not all(pool.map(put, slabs) if len(slabs) > 2 else map(put, slabs)):
                raise self._damaged(tensor)
        return matrix
