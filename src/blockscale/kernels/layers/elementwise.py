"""Activations, gates and sums."""

import math
from collections.abc import Callable

from blockscale.simd.vector import (
    F32,
    Ptr,
    Vec,
    exp_of_negative,
    load_first,
    native_lanes,
    pointer,
    splat,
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


_FORMULAS: dict[str, Callable[[Vec, Vec], Vec]] = {
    "copy": lambda _, other: other,
    "add": lambda x, other: x + other,
    "multiply": lambda x, other: x * other,
    "gelu": lambda x, _: _gelu(x),
    "silu": lambda x, _: x * sigmoid(x),
    "sigmoid": lambda x, _: sigmoid(x),
    "gelu_gate": lambda x, gate: x * _gelu(gate),
    "silu_gate": lambda x, gate: x * gate * sigmoid(gate),
    "sigmoid_gate": lambda x, gate: x * sigmoid(gate),
}


def combination(name: str) -> Callable[..., None]:
    formula, lanes = traced(lambda x, other: _FORMULAS[name](x, other)), native_lanes()

    def combine(
        start: int, stop: int, x: Ptr, width: int, other: Ptr, other_stride: int, other_width: int
    ) -> None:
        """Update rows of `x` in place. The other's rows are as wide, or hold a single value."""
        for row in range(start, stop):
            own, theirs = pointer(x, F32) + row * width, pointer(other, F32) + row * other_stride
            for i in range(0, width, lanes):
                operand = splat(theirs[0]) if other_width == 1 else load_first(theirs + i, width - i)
                store_first(own + i, formula(load_first(own + i, width - i), operand), width - i)

    return combine
