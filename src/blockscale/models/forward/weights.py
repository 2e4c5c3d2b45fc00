"""A model's tensors, loaded when the forward pass first asks for them, and checked then."""

import copy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from blockscale.errors import BlockscaleError
from blockscale.files.model import LazyTensor, Model
from blockscale.formats import F16, BlockFormat, FloatFormat
from blockscale.kernels.codec import decode_rows, encode_rows
from blockscale.kernels.linear.matrix import PackedMatrix

_SLAB_BYTES = 2**20


class Weights:
    def __init__(self, model: Model, threads: int, on_loaded: Callable[[int], None] | None = None) -> None:
        """`on_loaded` hears the size of each tensor."""
        self.tensors = {tensor.name: tensor for tensor in model.tensors}
        self.threads = threads
        self._source = model.files[0] if model.files else model.name
        self._on_loaded = on_loaded
        self._matrices: dict[str, PackedMatrix] = {}
        self._arrays: dict[str, np.ndarray] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def rows(self, name: str) -> int:
        """Of one matrix."""
        return (1, 1, *self._find(name).shape)[-2]

    def array(self, name: str, *shape: int) -> np.ndarray:
        """A small tensor, whole, as float32."""
        tensor = self._with_shape(name, shape)
        if name not in self._arrays:
            values = decode_rows(tensor.read(0, tensor.rows), tensor.format)
            if not np.isfinite(values).all():
                raise self._damaged(tensor)
            self._arrays[name] = values
        return self._arrays[name].reshape(shape)

    def optional(self, name: str, *shape: int) -> np.ndarray | None:
        return self.array(name, *shape) if name in self else None

    def matrix(self, name: str, rows: int, columns: int, experts: int = 1) -> PackedMatrix:
        tensor = self._with_shape(name, (experts, rows, columns))
        if name not in self._matrices:
            self._matrices[name] = matrix = self._pack(tensor, rows, experts)
            scales = self.optional(name.removesuffix("weight") + "scale", experts)
            matrix.factors[:] = 1 if scales is None else scales
        return self._matrices[name]

    def look_up(self, name: str, wanted: np.ndarray, columns: int) -> np.ndarray:
        """Rows as float32: from memory if the matrix is loaded, or else from the source."""
        if name in self._matrices:
            return self._matrices[name].decoded_rows(wanted)
        tensor = self._with_shape(name, (self.rows(name), columns))
        distinct, order = np.unique(wanted, return_inverse=True)
        return decode_rows(
            np.concatenate([tensor.read(row, row + 1) for row in distinct.tolist()]), tensor.format
        )[order]

    def replace(self, tensor: LazyTensor) -> None:
        """For graphs that are recorded from now on."""
        self.tensors[tensor.name] = tensor
        self._matrices.pop(tensor.name, None)
        self._arrays.pop(tensor.name, None)

    def with_tensor(self, tensor: LazyTensor) -> "Weights":
        """A second set of weights, with nothing loaded."""
        other = copy.copy(self)
        other.tensors, other._matrices, other._arrays = self.tensors | {tensor.name: tensor}, {}, {}
        return other

    def unload(self) -> None:
        self._matrices.clear()
        self._arrays.clear()

    def _find(self, name: str) -> LazyTensor:
        if name not in self.tensors:
            raise BlockscaleError(
                f"{self._source} has no tensor {name}, so it cannot run; give a complete model"
            )
        return self.tensors[name]

    def _with_shape(self, name: str, shape: tuple[int, ...]) -> LazyTensor:
        tensor = self._find(name)
        found, wanted = ([size for size in sizes if size != 1] for sizes in (tensor.shape, shape))
        if found != wanted or 0 in shape or (len(shape) > 1 and tensor.columns != shape[-1]):
            raise BlockscaleError(
                f"{self._source}: {name} has shape {list(tensor.shape)}, but the model's settings call for "
                f"{list(shape[shape[0] == 1 :])}; convert the original model again"
            )
        return tensor

    def _damaged(self, tensor: LazyTensor) -> BlockscaleError:
        return BlockscaleError(
            f"{self._source}: {tensor.name} holds NaN, Inf or invalid {tensor.format.label} blocks; "
            "download or quantize the model again"
        )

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
        if self._on_loaded:
            self._on_loaded(tensor.nbytes)
        return matrix
