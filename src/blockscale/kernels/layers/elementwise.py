"""Activations, gates, sums and copies."""

import math
from collections.abc import Callable

from blockscale.kernels.layers import LEAST_UNDER_ROOT
from blockscale.simd.vector import (
    F32,
    Ptr,
    Vec,
    exp_of_negative,
    load,
    load_first,
    maximum,
    multiply_add,
    native_lanes,
    pointer,
    splat,
    sqrt,
    store,
    store_first,
    traced,
    where,
)


@traced
def sigmoid(x: Vec) -> Vec:
    small = exp_of_negative(-abs(x))
    return where(x < 0, small, 1.0) / (1.0 + small)


def _gelu(x: Vec) -> Vec:
    """The tanh form: (1 + tanh(u)) / 2 is sigmoid(2u)."""
    return x * sigmoid(x * (x * x * 0.044715 + 1.0) * (2 * math.sqrt(2 / math.pi)))


def _softplus(x: Vec) -> Vec:
    """log(1 + s) is 2 atanh(s / (2 + s)), whose series falls by a ninth or more with each term."""
    small = exp_of_negative(-abs(x))
    z, series = small / (small + 2.0), splat(2 / 15)
    for power in range(13, 0, -2):
        series = multiply_add(series, z * z, 2 / power)
    return maximum(x, 0.0) + z * series


def _signed_root(x: Vec) -> Vec:
    root = sqrt(maximum(abs(x), LEAST_UNDER_ROOT))
    return where(x > 0, root, where(x < 0, -root, x))


def _tanh(x: Vec) -> Vec:
    """Near 0 by its series, since 1 - exp would lose its digits."""
    small, square = exp_of_negative(abs(x) * -2.0), x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return where(abs(x) < 0.25, series, where(x < 0, small - 1.0, 1.0 - small) / (1.0 + small))


FUNCTIONS: dict[str, Callable[[Vec], Vec]] = {
    "identity": lambda x: x,
    "gelu": _gelu,
    "silu": lambda x: x * sigmoid(x),
    "sigmoid": sigmoid,
    "softplus": _softplus,
    "signed_root": _signed_root,
    "tanh": _tanh,
}
_FORMULAS: dict[str, Callable[[Vec, Vec], Vec]] = {
    "replace": lambda _, other: other,
    "add": lambda x, other: x + other,
    "multiply": lambda x, other: x * other,
    "at_least": lambda x, other: where(x < other, other, x),
    "at_most": lambda x, other: where(x > other, other, x),
}


def combination(formula: str, function: str) -> Callable[..., None]:
    combined, lanes = traced(lambda x, other: _FORMULAS[formula](x, other)), native_lanes()
    applied = traced(lambda x: FUNCTIONS[function](x))

    def combine(
        start: int, stop: int, x: Ptr, width: int, other: Ptr, other_stride: int, other_width: int
    ) -> None:
        """Rows of `x` become `formula(x, function(other))`. The other's are as wide, or hold one value."""
        for row in range(start, stop):
            own, theirs = pointer(x, F32) + row * width, pointer(other, F32) + row * other_stride
            if other_width == 1:
                operand = applied(splat(theirs[0]))
                for i in range(0, width, lanes):
                    store_first(own + i, combined(load_first(own + i, width - i), operand), width - i)
            else:
                for i in range(0, width, lanes):
                    result = combined(
                        load_first(own + i, width - i), applied(load_first(theirs + i, width - i))
                    )
                    store_first(own + i, result, width - i)

    return combine


def copier() -> Callable[..., None]:
    lanes = native_lanes()

    def copy(
        start: int, stop: int, source: Ptr, stride: int, head_stride: int, target: Ptr, target_stride: int,
        target_head_stride: int, heads: int, size: int,
    ) -> None:  # fmt: skip
        """Tokens start..stop, of arrays that are [token][head][size]."""
        whole = size // lanes * lanes
        for token in range(start, stop):
            for head in range(heads):
                old = pointer(source, F32) + (token * stride + head * head_stride)
                new = pointer(target, F32) + (token * target_stride + head * target_head_stride)
                for i in range(0, whole, lanes):
                    store(new + i, load(old + i))
                if whole < size:
                    store_first(new + whole, load_first(old + whole, size - whole), size - whole)

    return copy
