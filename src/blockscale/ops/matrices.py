"""Arrays as the matmul kernel takes them: a type, one unit stride and one other."""

from typing import NamedTuple

import numpy as np

from blockscale.arrays import Array, DTypeLike, as_dtype, as_output, as_reals
from blockscale.formats import FLOAT_FORMATS
from blockscale.kernels.matmul.problem import Operand, Types

_NAMES = {fmt.dtype: fmt.dtype.name for fmt in FLOAT_FORMATS}


class Problem(NamedTuple):
    """All that a plan and a kernel depend on. The fields after `types` are the kernel's Record's."""

    types: Types
    m: int
    n: int
    k: int
    a_stride: int
    b_stride: int
    out_stride: int
    has_bias: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.m, self.n, self.k

    @property
    def numbers(self) -> dict[str, int]:
        return dict(zip(self._fields[1:], self[1:], strict=True))


def float_name(dtype: np.dtype, name: str) -> str:
    if dtype not in _NAMES:
        raise TypeError(f"{name} has dtype {dtype}; convert it to float32, float16 or bfloat16")
    return _NAMES[dtype]


def product_dtype(a: np.dtype, b: np.dtype, dtype: DTypeLike, out: Array) -> np.dtype:
    """As asked, or else the operands' own if they agree, or else float32."""
    if dtype is not None:
        result = as_dtype(dtype)
    else:
        result = as_output(out).dtype if out is not None else a if a == b else np.dtype(np.float32)
    float_name(result, "the result")
    return result


def bias_vector(bias: Array, size: int) -> np.ndarray | None:
    if bias is None:
        return None
    vector = as_reals(bias, "bias")
    if vector.shape != (size,):
        raise ValueError(f"bias has shape {vector.shape}; it needs one value per output column, ({size},)")
    return np.ascontiguousarray(vector, np.float32)


def _operand(matrix: np.ndarray, name: str, prefer_k: bool) -> tuple[np.ndarray, Operand, int]:
    """For [M or N, K]. A matrix with no unit stride is copied."""
    (outer, k), (outer_stride, k_stride), size = matrix.shape, matrix.strides, matrix.itemsize
    along_k, along_outer = k_stride == size or k <= 1, outer_stride == size or outer <= 1
    if not (along_k or along_outer):
        return _operand(matrix.copy("K"), name, prefer_k)
    along_k = along_k and (prefer_k or not along_outer)
    return (
        matrix,
        Operand(float_name(matrix.dtype, name), along_k),
        (outer_stride if along_k else k_stride) // size,
    )


def pose(
    a: np.ndarray, b: np.ndarray, dtype: np.dtype, has_bias: bool, like: Types | None = None
) -> tuple[np.ndarray, np.ndarray, Problem]:
    """The two matrices to read, and the problem that they pose. A vector can lie either way: as in `like`."""
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"cannot multiply shapes {a.shape} and {b.shape}; they must be (M, K) and (K, N)")
    (m, k), n = a.shape, b.shape[1]
    a, a_operand, a_stride = _operand(a, "a", prefer_k=like.a.along_k if like else True)
    b, b_operand, b_stride = _operand(
        b.T, "b", prefer_k=like.b.along_k if like else b.strides[0] < b.strides[1]
    )
    return a, b, Problem(Types(a_operand, b_operand, _NAMES[dtype]), m, n, k, a_stride, b_stride, n, has_bias)
