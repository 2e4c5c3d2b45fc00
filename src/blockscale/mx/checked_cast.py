"""Cast-and-transpose, once the caller's buffers are known to be fit for it."""

import math

import numpy as np

from blockscale.arrays import FLOAT_NAMES, Array, as_bytes, device_of, dtype_name, is_contiguous, is_tensor
from blockscale.formats.microscaling import TILE_BLOCKS, TILE_LINES, scale_shape
from blockscale.mx.dtypes import FP8_FORMATS, DType
from blockscale.mx.operations import cast_transpose_into

_NAMES = "input", "scale_inv_colwise", "output_rowwise", "output_rowwise_scale_inv"
_FP8_NAMES: dict[int, str] = {DType.kFloat8E4M3: "float8_e4m3fn", DType.kFloat8E5M2: "float8_e5m2"}


def checked_cast(
    x: Array,
    scales: Array,
    out: Array,
    out_scales: Array,
    rows: int,
    cols: int,
    fp8_dtype: int,
    swizzled: bool,
) -> None:
    arrays = x, scales, out, out_scales
    device = device_of(x)
    for name, array in zip(_NAMES, arrays, strict=True):
        if not (is_tensor(array) or isinstance(array, np.ndarray)):
            raise RuntimeError(f"{name} must be an array or a tensor")
        if not is_contiguous(array):
            raise RuntimeError(f"{name} must be contiguous")
        if device_of(array) != device:
            raise RuntimeError(f"{name} must be on the input's device, {device}")
    _check_payloads(x, out, rows, cols, fp8_dtype)
    _check_scales(scales, out_scales, rows, cols, swizzled)
    _check_memory(arrays)
    cast_transpose_into(x, scales, FP8_FORMATS[fp8_dtype], swizzled, as_bytes(out), out_scales)


def _check_payloads(x: Array, out: Array, rows: int, cols: int, fp8_dtype: int) -> None:
    if rows < 0 or cols < 0 or rows % 32 or cols % 32:
        raise RuntimeError(f"rows and cols must be multiples of 32, not {rows} and {cols}")
    if x.ndim == 0 or math.prod(x.shape) != rows * cols:
        raise RuntimeError(f"input must have {rows} * {cols} elements, not shape {tuple(x.shape)}")
    if dtype_name(x.dtype) not in FLOAT_NAMES:
        raise RuntimeError(f"input must be float32, float16 or bfloat16, not {x.dtype}")
    if out.shape != (cols, rows):
        raise RuntimeError(f"output_rowwise must have shape {(cols, rows)}, not {tuple(out.shape)}")
    if fp8_dtype not in FP8_FORMATS:
        raise RuntimeError(f"fp8_dtype must be 7 (E4M3) or 8 (E5M2), not {fp8_dtype!r}")
    if dtype_name(out.dtype) not in ("uint8", _FP8_NAMES[fp8_dtype]):
        raise RuntimeError(f"output_rowwise must be uint8 or {_FP8_NAMES[fp8_dtype]}, not {out.dtype}")


def _check_scales(scales: Array, out_scales: Array, rows: int, cols: int, swizzled: bool) -> None:
    for name, array in ((_NAMES[1], scales), (_NAMES[3], out_scales)):
        if array.ndim != 2 or dtype_name(array.dtype) != "uint8":
            raise RuntimeError(f"{name} must be a 2-D uint8 array")
    (blocks, lines), least = scales.shape, scale_shape(rows, cols, columnwise=True)
    if blocks % TILE_BLOCKS or lines % TILE_LINES or blocks < least[0] or lines < least[1]:
        raise RuntimeError(
            f"scale_inv_colwise must be at least {least}, in multiples of (4, 128), not {(blocks, lines)}"
        )
    if swizzled and blocks != least[0]:
        raise RuntimeError(
            f"to be swizzled, scale_inv_colwise must have exactly {least[0]} rows, not {blocks}"
        )
    if out_scales.shape != (lines, blocks):
        raise RuntimeError(
            f"output_rowwise_scale_inv must have shape {(lines, blocks)}, not {tuple(out_scales.shape)}"
        )


def _check_memory(arrays: tuple[Array, ...]) -> None:
    """The last two are written."""
    starts = [x.data_ptr() if is_tensor(x) else x.ctypes.data for x in arrays]
    sizes = [x.nbytes for x in arrays]
    for i in (2, 3):
        if isinstance(arrays[i], np.ndarray) and not arrays[i].flags.writeable:
            raise RuntimeError(f"{_NAMES[i]} must be writable")
        for j in range(i):
            if sizes[i] and sizes[j] and -sizes[i] < starts[i] - starts[j] < sizes[j]:
                raise RuntimeError(f"{_NAMES[i]} must not share memory with {_NAMES[j]}")
