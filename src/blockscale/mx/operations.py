"""The kernels on any device, for arguments that are already checked. Padding and empty arrays end here."""

import math
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from blockscale.arrays import (
    Array,
    DTypeLike,
    check_bytes,
    check_float,
    device_of,
    matrix_shape,
    new_array,
    on_gpu,
    readable,
    writable,
)
from blockscale.formats.microscaling import MicroFormat, ScaleRule, scale_layout, scale_shape


def kernels_for(x: Array) -> ModuleType:
    if not on_gpu(x):
        return import_module("blockscale.kernels.mx.launch")
    try:
        import_module("triton")
    except ModuleNotFoundError:
        raise RuntimeError("tensors on a GPU need Triton; run `pip install triton`") from None
    return import_module("blockscale.gpu.launch")


def quantize_into(
    x: Array,
    fmt: MicroFormat,
    rule: ScaleRule,
    swizzled: bool,
    rowwise: tuple[Array, Array] = (None, None),
    columnwise: tuple[Array, Array] = (None, None),
) -> None:
    """Each direction is a payload and its scales. The column-wise scales may come alone."""
    source = readable(x)
    outputs = [None if output is None else writable(output) for output in (*rowwise, *columnwise)]
    for scales in outputs[1::2]:
        if scales is not None:
            scales[...] = 0
    if math.prod(source.shape):
        kernels_for(x).quantize(source, fmt, rule, swizzled, *outputs)


def cast_transpose_into(
    x: Array, scales: Array, fmt: MicroFormat, swizzled: bool, out: Array, out_scales: Array
) -> None:
    """`x` has as many elements as `out`, in any shape."""
    kernels, (columns, rows) = kernels_for(x), out.shape
    source, scales = readable(x, "input").reshape(rows, columns), readable(scales, "scale_inv_colwise")
    out, out_scales = writable(out, "output_rowwise"), writable(out_scales, "output_rowwise_scale_inv")
    if swizzled:
        out_scales[...] = 0
    lines, blocks = (columns, rows // 32) if swizzled else out_scales.shape  # compact padding is copied
    if lines and blocks:
        old, new = scale_layout(scales.shape, True, False), scale_layout(out_scales.shape, False, swizzled)
        kernels.move_scales(scales, old, out_scales, new, lines, blocks)
    if rows and columns:
        kernels.cast_transpose(source, fmt, scales, out)


def scale_counts(shape: Sequence[int], columnwise: bool, block_size: int) -> tuple[int, int]:
    """The lines of a tensor, and the blocks in each."""
    lines, length = matrix_shape(shape)[:: -1 if columnwise else 1]
    return lines, length // block_size


def rearranged(
    scales: Array, shape: Sequence[int], columnwise: bool, block_size: int, swizzle: bool
) -> Array:
    """Compact scales swizzled, or the reverse, with zeros for padding."""
    padded = scale_shape(*matrix_shape(shape), columnwise, block_size)
    result = new_array(padded, scales)
    result[...] = 0
    lines, blocks = scale_counts(shape, columnwise, block_size)
    if lines and blocks:
        old, new = (
            scale_layout(scales.shape, columnwise, not swizzle),
            scale_layout(padded, columnwise, swizzle),
        )
        kernels_for(scales).move_scales(readable(scales, "scales"), old, writable(result), new, lines, blocks)
    return result


def dequantized(
    data: Array,
    scales: Array,
    fmt: MicroFormat,
    dtype: DTypeLike,
    swizzled: bool,
    columnwise: bool = False,
    amax: float | None = None,
) -> Array:
    check_float(dtype, "dtype")
    shape = (*data.shape[:-1], data.shape[-1] * fmt.codes_per_byte)
    check_storage(data, scales, shape, columnwise, fmt.block_size)
    if swizzled:
        scales = rearranged(scales, shape, columnwise, fmt.block_size, swizzle=False)
    out = new_array(shape, data, dtype)
    if math.prod(shape):
        kernels_for(data).dequantize(readable(data), readable(scales), fmt, columnwise, amax, writable(out))
    return out


def check_storage(
    data: Array, scales: Array, shape: Sequence[int], columnwise: bool, block_size: int
) -> None:
    """A tensor's fields are open to assignment, and the kernels trust what they are given."""
    check_bytes(data.dtype, "the payload")
    check_bytes(scales.dtype, "the scale array")
    if device_of(data) != device_of(scales):
        raise ValueError(
            f"the payload is on {device_of(data)} and its scales on {device_of(scales)}; move one"
        )
    rows, columns = matrix_shape(shape)
    if columns % block_size or (columnwise and rows % block_size):
        raise ValueError(
            f"shape {tuple(shape)} does not split into blocks of {block_size}; pad it with zeros"
        )
    expected = scale_shape(rows, columns, columnwise, block_size)
    if tuple(scales.shape) != expected:
        raise ValueError(f"the scales have shape {tuple(scales.shape)}; pad them to {expected}")
