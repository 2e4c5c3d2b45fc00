"""Reductions with PyTorch's signatures and edge cases. They are wide inside, and round once."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from blockscale.arrays import (
    Array,
    DTypeLike,
    as_array,
    as_dtype,
    as_output,
    as_reals,
    deliver,
    result_buffer,
)
from blockscale.kernels.reduce.launch import SHAPES, reduce_into
from blockscale.simd.cache import load_kernel

Dims = int | Sequence[int] | None

_FLOATS = tuple(map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)))


def sum(
    x: Array, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike = None, out: Array = None
) -> Array:
    """The sum over `dim`, or over everything. Integers sum to int64."""
    return _reduce("sum", x, dim, keepdim, _result_type(x, dtype, out, integers=np.int64), out)


def mean(
    x: Array, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike = None, out: Array = None
) -> Array:
    """The wide sum, divided before it is rounded."""
    return _reduce("mean", x, dim, keepdim, _result_type(x, dtype, out), out)


def var(
    x: Array,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Array = None,
) -> Array:
    """The squared deviations from the mean, divided by the count less `correction` (default 1)."""
    if isinstance(dim, bool):  # var(x, unbiased)
        dim, unbiased = None, dim
    if unbiased is not None and correction is not None:
        raise TypeError("var takes either unbiased or correction, not both")
    correction = float(unbiased is None or unbiased) if correction is None else float(correction)
    _check_float("var", as_array(x).dtype)
    return _reduce("var", x, dim, keepdim, _result_type(x, None, out), out, correction)


def logsumexp(x: Array, dim: Dims, keepdim: bool = False, *, out: Array = None) -> Array:
    """log(sum(exp(x))), without overflow. Integers give float32."""
    return _reduce("logsumexp", x, dim, keepdim, _result_type(x, None, out, integers=np.float32), out)


def softmax(x: Array, dim: int, dtype: DTypeLike = None, *, out: Array = None) -> Array:
    """exp(x - max) / sum(exp(x - max)) along `dim`."""
    return _map("softmax", x, dim, _result_type(x, dtype, None), out)


def log_softmax(x: Array, dim: int, dtype: DTypeLike = None, *, out: Array = None) -> Array:
    """(x - max) - log(sum(exp(x - max))) along `dim`."""
    return _map("log_softmax", x, dim, _result_type(x, dtype, None), out)


def cumsum(x: Array, dim: int, *, dtype: DTypeLike = None, out: Array = None) -> Array:
    """Running sums along `dim`. Only the stored copies are rounded."""
    return _map("cumsum", x, dim, _result_type(x, dtype, out, integers=np.int64), out)


def rms_norm(
    x: Array, normalized_shape: int | Sequence[int], weight: Array = None, eps: float | None = None
) -> Array:
    """x / sqrt(mean(x²) + eps) * weight, over the last axes. `eps` defaults as in PyTorch."""
    if eps is None:
        eps = float(np.finfo(np.float64 if as_array(x).dtype == np.float64 else np.float32).eps)
    return _normalize("rms_norm", x, normalized_shape, weight, None, eps)


def layer_norm(
    x: Array,
    normalized_shape: int | Sequence[int],
    weight: Array = None,
    bias: Array = None,
    eps: float = 1e-5,
) -> Array:
    """(x - mean) / sqrt(var + eps) * weight + bias, over the last axes."""
    return _normalize("layer_norm", x, normalized_shape, weight, bias, eps)


def row_kernel(name: str, dtype: DTypeLike) -> Callable[..., Any]:
    """A C function pointer (ctypes) for one contiguous row, which Numba and C code can call.

    It takes `(x, count, out)`; `var` adds `correction`, and the norms add `weight, bias, eps`.
    """
    if name not in SHAPES:
        raise ValueError(f"there is no row kernel {name!r}; choose one of {', '.join(SHAPES)}")
    _check_float(name, as_dtype(dtype))
    return load_kernel("kernels.reduce.kernel:row_reduction", name, as_dtype(dtype).name).function


def _result_type(x: Array, dtype: DTypeLike, out: Array, integers: DTypeLike = None) -> np.dtype:
    if dtype is not None:
        return as_dtype(dtype)
    if out is not None:
        return as_output(out).dtype
    own = as_array(x).dtype
    return np.dtype(integers) if integers and own.kind in "biu" else own


def _check_float(name: str, dtype: np.dtype) -> None:
    if dtype not in _FLOATS:
        error = RuntimeError if name in ("mean", "var") else NotImplementedError
        raise error(f"{name} takes float16, bfloat16, float32 or float64, not {dtype}; convert it first")


def _converted(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The kernels widen by themselves."""
    if values.dtype == dtype or (values.dtype in _FLOATS and values.itemsize < dtype.itemsize):
        return values
    if values.dtype.kind == "c":
        raise NotImplementedError("complex numbers are not supported; pass the real and imaginary parts")
    with np.errstate(over="ignore"):
        return values.astype(dtype)


def _axis(dim: int, ndim: int) -> int:
    dim, count = operator.index(dim), max(ndim, 1)
    if not -count <= dim < count:
        raise IndexError(
            f"dimension out of range (expected to be in range of [{-count}, {count - 1}], but got {dim})"
        )
    return dim % count


def _reduce(
    name: str, x: Array, dim: Dims, keepdim: bool, dtype: np.dtype, out: Array, parameter: float = 0.0
) -> Array:
    values = as_array(x)
    listed = () if dim is None else dim if isinstance(dim, Sequence) else (dim,)
    dims = tuple(_axis(one, values.ndim) for one in listed) or tuple(range(values.ndim))
    if len(set(dims)) < len(dims):
        raise RuntimeError(f"a dim appears multiple times in the list of dims, {list(listed)}")
    shape = tuple(1 if i in dims else size for i, size in enumerate(values.shape) if keepdim or i not in dims)
    result = result_buffer(shape, dtype, out, values)
    if name == "sum" and dtype.kind in "biu":  # exact in any order
        result[...] = values.astype(dtype, copy=False).sum(
            dims if values.ndim else None, dtype, keepdims=keepdim
        )
    else:
        _check_float(name, dtype)
        reduce_into(result, name, _converted(values, dtype), dims, parameter)
    return deliver(result, out, x)


def _map(name: str, x: Array, dim: int, dtype: np.dtype, out: Array) -> Array:
    values = as_array(x)
    axis, result = _axis(dim, values.ndim), result_buffer(values.shape, dtype, out, values)
    if name == "cumsum" and dtype.kind in "biu":
        result[...] = np.cumsum(values.astype(dtype, copy=False), axis, dtype).reshape(values.shape)
    else:
        _check_float(name, dtype)
        reduce_into(result, name, _converted(values, dtype), (axis,))
    return deliver(result, out, x)


def _normalize(
    name: str, x: Array, normalized_shape: int | Sequence[int], weight: Array, bias: Array, eps: float
) -> Array:
    values = as_array(x)
    _check_float(name, values.dtype)
    shape = tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
    if not shape or values.shape[-len(shape) :] != shape:
        raise RuntimeError(
            f"normalized_shape {list(shape)} must be the last sizes of x, {list(values.shape)}"
        )

    def coefficients(given: Array, label: str) -> np.ndarray | None:
        if given is None:
            return None
        array = as_reals(given, label)
        if array.shape != shape:
            raise RuntimeError(f"{label} has shape {list(array.shape)}, not normalized_shape {list(shape)}")
        return np.ascontiguousarray(array, np.float64 if values.dtype == np.float64 else np.float32)

    rows = values.reshape(*values.shape[: -len(shape)], math.prod(shape))
    result = np.empty(values.shape, values.dtype)
    affine = coefficients(weight, "weight"), coefficients(bias, "bias")
    reduce_into(result, name, rows, (rows.ndim - 1,), float(eps), *affine)
    return deliver(result, None, x)
