"""`linear`: x @ weight.T, where the operands may be quantized."""

import math
from typing import Any

import numpy as np

from blockscale.ops.arrays import Array, DTypeLike, as_array, deliver, result_buffer, same_kind
from blockscale.ops.matmul import matmul
from blockscale.ops.matrices import bias_vector, float_name, product_dtype
from blockscale.ops.quantized import QuantizedTensor, packed_matrix


def linear(x: Any, weight: Any, *, bias: Array = None, dtype: DTypeLike = None, out: Array = None) -> Array:
    """[..., K] times [N, K] transposed, plus `bias`, as [..., N].

    Against a QuantizedTensor, x is rounded to 8 bits in blocks of 32, as in llama.cpp, and the weight is
    never dequantized. Two MXFP8Tensors multiply in their row-wise form. Plain arrays go to `matmul`.
    """
    x_shape, weight_shape = _shape(x), _shape(weight)
    if len(weight_shape) != 2 or not x_shape or x_shape[-1] != weight_shape[1]:
        raise ValueError(
            f"cannot apply a weight of shape {weight_shape} to x of shape {x_shape}; "
            "they must be (N, K) and (..., K)"
        )
    if isinstance(x, QuantizedTensor):
        x = x.dequantize()
    if isinstance(weight, QuantizedTensor):
        return _against_packed(x, weight, bias, dtype, out)
    return matmul(x, same_kind(as_array(weight, "weight").T, weight), bias=bias, dtype=dtype, out=out)


def _shape(operand: Any) -> tuple[int, ...]:
    return tuple(operand.shape) if hasattr(operand, "shape") else np.shape(operand)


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
