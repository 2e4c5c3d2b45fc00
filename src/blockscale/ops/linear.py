"""`linear`: x @ weight.T, where the operands may be quantized."""

import math
from typing import Any

import numpy as np

from blockscale.arrays import Array, DTypeLike, as_array, as_dtype, deliver, result_buffer, same_kind
from blockscale.mx import MXFP8Tensor, unswizzle_scales
from blockscale.mx.dtypes import fp8_format
from blockscale.ops.matmul import Mxfp8Operand, matmul, mxfp8_matmul
from blockscale.ops.matrices import bias_vector, float_name, product_dtype
from blockscale.ops.quantized import QuantizedTensor, packed_matrix


def linear(x: Any, weight: Any, *, bias: Array = None, dtype: DTypeLike = None, out: Array = None) -> Array:
    """[..., K] times [N, K] transposed, plus `bias`, as [..., N].

    Against a QuantizedTensor, x is rounded to 8 bits in blocks of 32, as in llama.cpp, and the weight is
    never dequantized. Two MXFP8Tensors multiply in their row-wise form. Plain arrays go to `matmul`.
    """
    x_shape, weight_shape = tuple(np.shape(x)), tuple(np.shape(weight))
    if len(weight_shape) != 2 or not x_shape or x_shape[-1] != weight_shape[1]:
        raise ValueError(
            f"cannot apply a weight of shape {weight_shape} to x of shape {x_shape}; "
            "they must be (N, K) and (..., K)"
        )
    if isinstance(x, MXFP8Tensor) and isinstance(weight, MXFP8Tensor):
        return _between_mxfp8(x, weight, bias, dtype, out)
    if isinstance(weight, MXFP8Tensor):
        raise TypeError(
            "the weight is an MXFP8Tensor, so x must be one too; quantize x, or dequantize the weight"
        )
    if isinstance(x, QuantizedTensor | MXFP8Tensor):
        x = x.dequantize()
    if isinstance(weight, QuantizedTensor):
        return _against_packed(x, weight, bias, dtype, out)
    return matmul(x, same_kind(as_array(weight, "weight").T, weight), bias=bias, dtype=dtype, out=out)


def _between_mxfp8(x: MXFP8Tensor, weight: MXFP8Tensor, bias: Array, dtype: DTypeLike, out: Array) -> Array:
    def operand(tensor: MXFP8Tensor, name: str) -> Mxfp8Operand:
        if tensor._rowwise_data is None:
            raise ValueError(f"{name} has no row-wise data; quantize it with rowwise=True")
        codes, scales = as_array(tensor._rowwise_data, name), tensor._rowwise_scale_inv
        if tensor._with_gemm_swizzled_scales:
            scales = unswizzle_scales(scales, tensor.shape)
        rows = codes.reshape(math.prod(codes.shape[:-1]), codes.shape[-1])
        return Mxfp8Operand(rows, as_array(scales, name), fp8_format(tensor._fp8_dtype).element.name)

    result_type = product_dtype(as_dtype(x.dtype), as_dtype(x.dtype), dtype, out)
    result = mxfp8_matmul(operand(x, "x"), operand(weight, "weight"), bias=bias, dtype=result_type)
    result = result.reshape(*x.shape[:-1], weight.shape[0])
    result_buffer(result.shape, result_type, out)  # checks `out`
    return deliver(result, out, x._rowwise_data)


def _against_packed(x: Array, weight: QuantizedTensor, bias: Array, dtype: DTypeLike, out: Array) -> Array:
    values, (rows, columns) = as_array(x), weight.shape
    float_name(values.dtype, "x")
    tokens, offsets = math.prod(values.shape[:-1]), bias_vector(bias, rows)
    result_type = product_dtype(values.dtype, values.dtype, dtype, out)
    result = result_buffer(
        (*values.shape[:-1], rows), result_type, out, *([] if offsets is None else [offsets])
    )
    if result.size:
        packed_matrix(weight).multiply(
            np.ascontiguousarray(values).reshape(tokens, columns), offsets, result.reshape(tokens, rows)
        )
    return deliver(result, out, x)
