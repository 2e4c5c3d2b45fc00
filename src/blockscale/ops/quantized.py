"""`QuantizedTensor`: encoded blocks together with what is needed to use them."""

import math

import numpy as np

from blockscale.arrays import Array, as_array, same_kind
from blockscale.errors import BlockscaleError
from blockscale.formats import NVFP4, format_named
from blockscale.kernels.codec import largest_magnitude
from blockscale.kernels.linear.matrix import PackedMatrix
from blockscale.ops.codec import as_floats, as_stored_bytes, decode, encode_array
from blockscale.simd.isa import active_isa

# The largest value that llama.cpp's NVFP4 encoder scales well: it never writes the scales from 256 to 416.
_NVFP4_RANGE = 6 * 240


class QuantizedTensor:
    """Rows as GGUF stores them: `data` is [..., bytes per row] uint8. Values are times `tensor_scale`.

    `linear` repacks the data on first use and keeps that copy, so do not change the data afterwards.
    """

    def __init__(self, data: Array, format: str, *, tensor_scale: float | None = None) -> None:
        self._format = format_named(format)
        stored = as_stored_bytes(data, self._format)
        self._data = same_kind(stored, data)
        self._shape = (*stored.shape[:-1], self._format.columns_in(stored.shape[-1]))
        self._tensor_scale = None if tensor_scale is None else float(np.float32(tensor_scale))
        self._packed: PackedMatrix | None = None

    @property
    def data(self) -> Array:
        return self._data

    @property
    def format(self) -> str:
        return self._format.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def tensor_scale(self) -> float | None:
        return self._tensor_scale

    def dequantize(self) -> Array:
        """The values, as float32."""
        values = decode(self._data, self.format)
        if self._tensor_scale is not None:
            values *= self._tensor_scale
        return values

    def __repr__(self) -> str:
        return (
            f"QuantizedTensor(format={self.format!r}, shape={self.shape}, tensor_scale={self.tensor_scale})"
        )

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_packed": None}  # it belongs to this CPU and this address space


def packed_matrix(weight: QuantizedTensor) -> PackedMatrix:
    """The weight in the kernel's layout, made once."""
    if weight._packed is None or weight._packed.isa != active_isa():
        packed = PackedMatrix(weight._format, weight.shape[0], weight.shape[1])
        packed.factors[:] = 1 if weight.tensor_scale is None else weight.tensor_scale
        if not packed.put_rows(0, as_array(weight.data)):
            raise BlockscaleError(
                f"the weight is not valid {weight.format} data; check its format and its source"
            )
        weight._packed = packed
    return weight._packed


def pack(
    x: Array, format: str, importance: Array | None = None, *, method: str = "reference"
) -> QuantizedTensor:
    """`encode`, keeping the format and shape. nvfp4 also gets the tensor scale that it is made for."""
    values, fmt, scale = as_floats(x), format_named(format), None
    if fmt == NVFP4:
        largest = largest_magnitude(values)
        if not math.isfinite(largest):
            raise BlockscaleError("x holds NaN or Inf, which nvfp4 cannot encode; replace them first")
        scale = float(np.float32(largest / _NVFP4_RANGE)) or 1.0
    data = encode_array(values, fmt, importance, method, scale or 1.0)
    return QuantizedTensor(same_kind(data, x), format, tensor_scale=scale)
