"""`linear`: x @ weight.T, where the operands may be quantized."""

import math
from typing import Any, NamedTuple

import numpy as np

from blockscale.arrays import (
    Array,
    DTypeLike,
    as_array,
    as_dtype,
    deliver,
    is_tensor,
    result_buffer,
    same_kind,
)
from blockscale.formats.microscaling import MICRO_FORMATS, MicroFormat
from blockscale.mx import MXFP8Tensor, MXTensor, unswizzle_scales
from blockscale.mx.dtypes import fp8_format
from blockscale.ops.matmul import Mxfp8Operand, matmul, mxfp8_matmul
from blockscale.ops.matrices import bias_vector, float_name, product_dtype
from blockscale.ops.quantized import QuantizedTensor, packed_matrix

Quantized = QuantizedTensor | MXFP8Tensor | MXTensor


class _Fp8Rows(NamedTuple):
    data: Array
    scales: Array
    fmt: MicroFormat
    swizzled: bool


def linear(x: Any, weight: Any, *, bias: Array = None, dtype: DTypeLike = None, out: Array = None) -> Array:
    """[..., K] times [N, K] transposed, plus `bias`, as [..., N].

    Against a QuantizedTensor, x is rounded to 8 bits in blocks of 32, as in llama.cpp, and the weight is
    never dequantized. Two MXFP8 operands multiply in their row-wise form. All else goes to `matmul`.
    """
    x_shape, weight_shape = tuple(np.shape(x)), tuple(np.shape(weight))
    if len(weight_shape) != 2 or not x_shape or x_shape[-1] != weight_shape[1]:
        raise ValueError(
            f"cannot apply a weight of shape {weight_shape} to x of shape {x_shape}; "
            "they must be (N, K) and (..., K)"
        )
    x_type = nominal_type(x, "x")
    weight_type = x_type if isinstance(weight, Quantized) else nominal_type(weight, "weight")
    result_type = product_dtype(x_type, weight_type, dtype, out)
    if (left := _fp8_rows(x)) and (right := _fp8_rows(weight)):
        result = mxfp8_matmul(_operand(left, "x"), _operand(right, "weight"), bias=bias, dtype=result_type)
        result = result.reshape(*x_shape[:-1], weight_shape[0])
        result_buffer(result.shape, result_type, out)  # checks `out`
        return deliver(result, out, left.data)
    if isinstance(weight, QuantizedTensor):
        return _against_packed(_values(x), weight, bias, result_type, out)
    values = _values(weight)
    transposed = same_kind(as_array(values, "weight").T, values)
    return matmul(_values(x), transposed, bias=bias, dtype=result_type, out=out)


def nominal_type(operand: Any, name: str) -> np.dtype:
    if isinstance(operand, QuantizedTensor):
        return np.dtype(np.float32)
    has_type = is_tensor(operand) or isinstance(operand, Quantized)  # viewing a tensor takes microseconds
    dtype = as_dtype(operand.dtype) if has_type else as_array(operand, name).dtype
    float_name(dtype, name)
    return dtype


def _values(operand: Any) -> Array:
    """In float32, since the nominal type would round them again, or overflow."""
    if isinstance(operand, QuantizedTensor):
        return operand.dequantize()
    return operand.dequantize(dtype=np.float32) if isinstance(operand, MXFP8Tensor | MXTensor) else operand


def _fp8_rows(operand: Any) -> _Fp8Rows | None:
    if isinstance(operand, MXFP8Tensor) and operand._rowwise_data is not None:
        fmt, swizzled = fp8_format(operand._fp8_dtype), operand._with_gemm_swizzled_scales
        return _Fp8Rows(operand._rowwise_data, operand._rowwise_scale_inv, fmt, swizzled)
    if isinstance(operand, MXTensor) and (fmt := MICRO_FORMATS[operand.format.lower()]).element.bits == 8:
        return _Fp8Rows(operand.data, operand.scales, fmt, operand.swizzled)
    return None


def _operand(rows: _Fp8Rows, name: str) -> Mxfp8Operand:
    codes = as_array(rows.data, name)
    scales = unswizzle_scales(rows.scales, codes.shape) if rows.swizzled else rows.scales
    matrix = codes.reshape(math.prod(codes.shape[:-1]), codes.shape[-1])
    return Mxfp8Operand(matrix, as_array(scales, name), rows.fmt.element.name)


def _against_packed(
    x: Array, weight: QuantizedTensor, bias: Array, result_type: np.dtype, out: Array
) -> Array:
    values, (rows, columns) = as_array(x), weight.shape
    tokens, offsets = math.prod(values.shape[:-1]), bias_vector(bias, rows)
    result = result_buffer(
        (*values.shape[:-1], rows), result_type, out, *([] if offsets is None else [offsets])
    )
    if result.size:
        packed_matrix(weight).multiply(
            np.ascontiguousarray(values).reshape(tokens, columns), offsets, result.reshape(tokens, rows)
        )
    return deliver(result, out, x)
