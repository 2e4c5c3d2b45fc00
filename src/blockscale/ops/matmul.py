"""`matmul`: the tiled product, with float32 sums and one final rounding."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from blockscale.arrays import Array, DTypeLike, as_array, deliver, is_tensor, result_buffer
from blockscale.kernels.matmul.launch import Multiplier
from blockscale.kernels.matmul.plan import MODES, Plan
from blockscale.kernels.matmul.problem import Operand, Types
from blockscale.kernels.matmul.tuning import best_known_plan
from blockscale.ops.matrices import Problem, bias_vector, float_name, pose, product_dtype
from blockscale.simd.buffers import address_of
from blockscale.simd.isa import Isa, active_isa
from blockscale.simd.threads import default_threads


def matmul(
    a: Array,
    b: Array,
    *,
    bias: Array = None,
    dtype: DTypeLike = None,
    tiling: str | Plan = "partial",
    out: Array = None,
) -> Array:
    """`a @ b + bias` for float32, float16 and bfloat16, with NumPy's rules for vectors and batches.

    `tiling` says what is compiled in: nothing ("dynamic"), the block sizes ("partial"), the shape too
    ("static"), or what a `blockscale.tiling.Plan` says. The mode never changes the result's bytes.
    """
    check_tiling(tiling)
    given_a, given_b = as_array(a, "a"), as_array(b, "b")
    for name, array in (("a", given_a), ("b", given_b)):
        float_name(array.dtype, name)
    left = given_a[None] if given_a.ndim == 1 else given_a
    right = given_b[:, None] if given_b.ndim == 1 else given_b
    if min(left.ndim, right.ndim) == 0 or left.shape[-1] != right.shape[-2]:
        raise ValueError(
            f"cannot multiply shapes {given_a.shape} and {given_b.shape}; the inner sizes must be equal"
        )
    (m, k), n = left.shape[-2:], right.shape[-1]
    batch = left.shape[:-2] if right.ndim == 2 else np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    shape = (*batch, *(m,) * (given_a.ndim > 1), *(n,) * (given_b.ndim > 1))
    offsets = bias_vector(bias, n)
    inputs = (left, right) if offsets is None else (left, right, offsets)
    result = result_buffer(shape, product_dtype(left.dtype, right.dtype, dtype, out), out, *inputs)

    if right.ndim == 2:
        _multiply(left.reshape(math.prod(batch) * m, k), right, offsets, tiling, result)
    else:
        left, right = np.broadcast_to(left, (*batch, m, k)), np.broadcast_to(right, (*batch, k, n))
        for index in np.ndindex(batch):
            _multiply(left[index], right[index], offsets, tiling, result.reshape(*batch, m, n)[index])
    return deliver(result, out, a if is_tensor(a) else b)


def check_tiling(tiling: object) -> None:
    if not isinstance(tiling, Plan) and tiling not in MODES:
        raise ValueError(f"tiling is {tiling!r}; choose one of {', '.join(MODES)}, or give a Plan")


@functools.lru_cache(maxsize=256)
def multiplier_for(
    problem: Problem, tiling: str | Plan, isa: Isa, threads: int, bounded: bool = False
) -> Multiplier:
    if not isinstance(tiling, Plan):
        tiling = dataclasses.replace(best_known_plan(problem.shape, problem.types, isa, threads), mode=tiling)
    return Multiplier(tiling, problem.types, isa, threads, bounded, **problem.numbers)


def product(a: np.ndarray, b: np.ndarray, threads: int) -> np.ndarray:
    """`a @ b` as float32, for our own callers."""
    out = np.empty((len(a), b.shape[1]), np.float32)
    _multiply(a, b, None, "dynamic", out, threads)
    return out


def _multiply(
    a: np.ndarray,
    b: np.ndarray,
    bias: np.ndarray | None,
    tiling: str | Plan,
    out: np.ndarray,
    threads: int | None = None,
) -> None:
    if out.size:
        a, b, problem = pose(a, b, out.dtype, bias is not None)
        multiplier = multiplier_for(problem, tiling, active_isa(), threads or default_threads())
        multiplier(address_of(a), address_of(b), address_of(bias), address_of(out))


class Mxfp8Operand(NamedTuple):
    codes: np.ndarray  # uint8 [rows, L]
    scales: np.ndarray  # uint8, compact; at least [rows, L / 32]
    element: str  # "e4m3" or "e5m2"


def mxfp8_matmul(
    a: Mxfp8Operand, b: Mxfp8Operand, *, bias: Array = None, dtype: DTypeLike = np.float32
) -> np.ndarray:
    """`a @ b.T + bias`, the TN form. Blocks are decoded as they are packed."""
    (m, k), n = a.codes.shape, len(b.codes)
    if (
        k != b.codes.shape[1]
        or k % 32
        or any(len(x.scales) < len(x.codes) or x.scales.shape[1] < k // 32 for x in (a, b))
    ):
        raise ValueError(
            f"cannot multiply MXFP8 shapes {a.codes.shape} and {b.codes.shape}, or their scales are short"
        )
    offsets = bias_vector(bias, n)
    arrays = [np.ascontiguousarray(x) for x in (a.codes, b.codes, a.scales, b.scales)]
    result = np.empty((m, n), dtype)
    if result.size:
        types = Types(
            Operand(a.element, True), Operand(b.element, True), float_name(result.dtype, "the result")
        )
        problem = Problem(types, m, n, k, k, k, n, offsets is not None)
        a_at, b_at, a_scales, b_scales = map(address_of, arrays)
        strides = {"a_scale_stride": a.scales.shape[1], "b_scale_stride": b.scales.shape[1]}
        multiplier = multiplier_for(problem, "partial", active_isa(), default_threads())
        scales = {"a_scales": a_scales, "b_scales": b_scales}
        multiplier(a_at, b_at, address_of(offsets), address_of(result), **scales, **strides)
    return result
