"""A short causal convolution of each channel."""

from collections.abc import Callable

from blockscale.kernels.layers.elementwise import FUNCTIONS
from blockscale.simd.vector import (
    F32,
    I64,
    Ptr,
    Vec,
    load_first,
    multiply_add,
    native_lanes,
    pointer,
    store_first,
    traced,
    where,
)


def convolution(taps: int, dilation: int, function: str) -> Callable[..., None]:
    lanes, length = native_lanes(), (taps - 1) * dilation

    @traced
    def advance(x: Ptr, weights: Ptr, history: Ptr, channels: Vec, count: Vec, is_first: Vec) -> None:
        earlier = [where(is_first, 0.0, load_first(history + i * channels, count)) for i in range(length)]
        inputs = [*earlier, load_first(x, count)]
        total = load_first(weights + taps * channels, count)
        for tap, v in enumerate(inputs[::dilation]):
            total = multiply_add(v, load_first(weights + tap * channels, count), total)
        for i, v in enumerate(inputs[1:]):
            store_first(history + i * channels, v, count)
        store_first(x, FUNCTIONS[function](total), count)

    def convolve(
        start: int, stop: int, x: Ptr, tokens: int, channels: int, weights: Ptr, places: Ptr, states: Ptr
    ) -> None:
        """Channels start..stop in place. `places` has a sequence and a position for each token.

        Weights are [each tap, then the bias][channel]; states, [sequence][earlier input][channel].
        """
        for token in range(tokens):
            sequence, position = pointer(places, I64)[2 * token], pointer(places, I64)[2 * token + 1]
            row = pointer(x, F32) + token * channels
            history = pointer(states, F32) + sequence * length * channels
            for i in range(start, stop, lanes):
                advance(row + i, pointer(weights, F32) + i, history + i, channels, stop - i, position == 0)

    return convolve
