"""Cast-and-transpose into the caller's buffers."""

import math
import sys

import numpy as np

from blockscale.arrays import FLOAT_NAMES, Array, as_bytes, device_of, dtype_name, is_contiguous, is_tensor
from blockscale.formats.microscaling import TILE_BLOCKS, TILE_LINES, scale_shape
from blockscale.mx.dtypes import FP8_FORMATS, DType
from blockscale.mx.operations import cast_transpose_into

_FP8_NAMES = {DType.kFloat8E4M3: "float8_e4m3fn", DType.kFloat8E5M2: "float8_e5m2"}


def mxfp8_scaling_transpose_cast(
    input: Array,
    scale_inv_colwise: Array,
    output_rowwise: Array,
    output_rowwise_scale_inv: Array,
    rows: int,
    cols: int,
    fp8_dtype: int = 7,
    with_gemm_swizzled_scales: bool = False,
) -> None:
    """Write the row-wise MXFP8 form of the transpose of `input`, given its compact column-wise scales.

    `rows` and `cols` are the input's. The scales are trusted: ones that are too small saturate.
    A bad argument raises RuntimeError before anything is written.
    """
    arrays = input, scale_inv_colwise, output_rowwise, output_rowwise_scale_inv
    if is_tensor(input) and sys.modules["torch"].compiler.is_compiling():
        from blockscale.mx.torch_operator import scaling_transpose_cast

        scaling_transpose_cast(*arrays, rows, cols, int(fp8_dtype), with_gemm_swizzled_scales)
    else:
        checked_cast(*arrays, rows, cols, fp8_dtype, with_gemm_swizzled_scales)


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
    arrays = {
        "input": x,
        "scale_inv_colwise": scales,
        "output_rowwise": out,
        "output_rowwise_scale_inv": out_scales,
    }
    for name, array in arrays.items():
        _require(is_tensor(array) or isinstance(array, np.ndarray), f"{name} must be an array or a tensor")
        _require(is_contiguous(array), f"{name} must be contiguous")
        _require(device_of(array) == device_of(x), f"{name} must be on the input's device, {device_of(x)}")
    _check_payloads(x, out, rows, cols, fp8_dtype)
    _check_scales(scales, out_scales, rows, cols, swizzled)
    for name in ("output_rowwise", "output_rowwise_scale_inv"):
        _require(is_tensor(arrays[name]) or arrays[name].flags.writeable, f"{name} must be writable")
        for other in arrays.keys() - {name}:
            _require(not _overlap(arrays[name], arrays[other]), f"{name} must not share memory with {other}")
    cast_transpose_into(x, scales, FP8_FORMATS[fp8_dtype], swizzled, as_bytes(out), out_scales)


def _check_payloads(x: Array, out: Array, rows: int, cols: int, fp8_dtype: int) -> None:
    _require(
        min(rows, cols) >= 0 and rows % 32 == cols % 32 == 0,
        f"rows and cols must be multiples of 32, not {rows} and {cols}",
    )
    _require(
        x.ndim > 0 and math.prod(x.shape) == rows * cols,
        f"input must have {rows} * {cols} elements, not shape {tuple(x.shape)}",
    )
    _require(dtype_name(x.dtype) in FLOAT_NAMES, f"input must be float32, float16 or bfloat16, not {x.dtype}")
    _require(
        tuple(out.shape) == (cols, rows),
        f"output_rowwise must have shape {(cols, rows)}, not {tuple(out.shape)}",
    )
    _require(fp8_dtype in FP8_FORMATS, f"fp8_dtype must be 7 (E4M3) or 8 (E5M2), not {fp8_dtype!r}")
    fp8_name = _FP8_NAMES[DType(fp8_dtype)]
    _require(
        dtype_name(out.dtype) in ("uint8", fp8_name),
        f"output_rowwise must be uint8 or {fp8_name}, not {out.dtype}",
    )


def _check_scales(scales: Array, out_scales: Array, rows: int, cols: int, swizzled: bool) -> None:
    for name, array in (("scale_inv_colwise", scales), ("output_rowwise_scale_inv", out_scales)):
        _require(array.ndim == 2 and dtype_name(array.dtype) == "uint8", f"{name} must be a 2-D uint8 array")
    (blocks, lines), least = scales.shape, scale_shape(rows, cols, columnwise=True)
    _require(
        blocks % TILE_BLOCKS == lines % TILE_LINES == 0 and blocks >= least[0] and lines >= least[1],
        f"scale_inv_colwise must be at least {least}, in multiples of (4, 128), not {(blocks, lines)}",
    )
    _require(
        not swizzled or blocks == least[0],
        f"to be swizzled, scale_inv_colwise must have exactly {least[0]} rows, not {blocks}",
    )
    _require(
        tuple(out_scales.shape) == (lines, blocks),
        f"output_rowwise_scale_inv must have shape {(lines, blocks)}, not {tuple(out_scales.shape)}",
    )


def _overlap(a: Array, b: Array) -> bool:
    first, second = (x.data_ptr() if is_tensor(x) else x.ctypes.data for x in (a, b))
    return max(first, second) < min(first + a.nbytes, second + b.nbytes)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise RuntimeError(message)
