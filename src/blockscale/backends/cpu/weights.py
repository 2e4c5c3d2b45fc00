"""A model's tensors, in the layout of the product kernels."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import product
from typing import NamedTuple

import numpy as np

from blockscale.backends.device import Weights
from blockscale.executor import InTurn, Threads
from blockscale.files.model import LazyTensor, Model
from blockscale.formats import F16, BlockFormat, FloatFormat, Format
from blockscale.kernels.codec import decode_rows, encode_rows
from blockscale.kernels.linear.matrix import PackedMatrix
from blockscale.models.ops import Parameter
from blockscale.progress import Observer
from blockscale.simd.buffers import aligned_bytes

_SLAB_BYTES = 2**20
_SLABS_PER_TASK = (
    16  # where there are enough: two threads that touch one huge page at once would both clear it
)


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
        if parameter.name not in self._matrices:
            self.load([parameter], Observer())
        return self._matrices[parameter.name]

    def load(self, matrices: Sequence[Parameter], observer: Observer) -> None:
        """Into one piece of memory, all of which can then be in huge pages."""
        tensors = [self.tensors[own.name] for own in matrices]
        forms = [_form(tensor, own) for tensor, own in zip(tensors, matrices, strict=True)]
        ends = np.cumsum([PackedMatrix.size(*form) for form in forms], dtype=np.int64)
        rooms = np.split(aligned_bytes(int(ends.max(initial=0))), ends[:-1])
        packed = [PackedMatrix(*form, room) for form, room in zip(forms, rooms, strict=False)]
        run = int(np.clip(ends.max(initial=0) // (2 * self.threads * _SLAB_BYTES), 2, _SLABS_PER_TASK))
        tasks = [task for pair in zip(tensors, packed, strict=True) for task in _tasks(*pair, run)]
        with closing((Threads(self.threads) if len(tasks) > 1 else InTurn()).map(self._pack, tasks)) as sizes:
            for size in sizes:
                observer.advanced(size)
        for parameter, matrix in zip(matrices, packed, strict=True):
            if scales := self.tensor_scales(parameter):
                matrix.factors[:] = self.read(scales)
            self._matrices[parameter.name] = matrix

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

    def _pack(self, task: "_Task") -> int:
        """Gives the bytes that it has read."""
        tensor, matrix, slabs = task
        for expert, first, end in slabs:
            data = tensor.read(expert * matrix.rows + first, expert * matrix.rows + end)
            if matrix.format != tensor.format:
                data = encode_rows(decode_rows(data, tensor.format), matrix.format).data
            if not matrix.put_rows(first, data, expert):
                raise self._damaged(tensor)
        return tensor.format.row_bytes(tensor.columns) * sum(end - first for _, first, end in slabs)


class _Task(NamedTuple):
    tensor: LazyTensor
    matrix: PackedMatrix
    slabs: list[tuple[int, int, int]]  # an expert, and a range of its rows


def _form(tensor: LazyTensor, parameter: Parameter) -> tuple[Format, int, int, int]:
    """A type that has no kernel is held as F16."""
    experts, rows = (1, *parameter.shape)[-3:-1]
    has_kernel = isinstance(tensor.format, BlockFormat | FloatFormat)
    return tensor.format if has_kernel else F16, rows, tensor.columns, experts


def _tasks(tensor: LazyTensor, matrix: PackedMatrix, run: int) -> Iterator[_Task]:
    height, rows = max(1, _SLAB_BYTES // max(matrix.tiles.shape[-1], 1)) * matrix.band_rows, matrix.rows
    firsts = product(range(len(matrix.tiles)), range(0, rows, height))
    slabs = [(expert, first, min(first + height, rows)) for expert, first in firsts]
    return (_Task(tensor, matrix, slabs[i : i + run]) for i in range(0, len(slabs), run))
