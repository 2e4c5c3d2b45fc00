"""The gated delta net: a short causal convolution, then a matrix of memory for each head.

`places` has a sequence and a position for each token. Position 0 starts from an empty state.
"""

from collections.abc import Callable

from blockscale.kernels.layers import padded_size
from blockscale.kernels.layers.elementwise import sigmoid
from blockscale.simd.vector import (
    F32,
    F64,
    I64,
    Ptr,
    Vec,
    convert,
    exp_of_negative,
    load,
    load_first,
    log,
    maximum,
    minimum,
    multiply_add,
    native_lanes,
    pointer,
    splat,
    stack,
    store,
    store_first,
    sum_lanes,
    traced,
    where,
)


def convolution(taps: int) -> Callable[..., None]:
    lanes = native_lanes()

    @traced
    def advance(x: Ptr, weights: Ptr, history: Ptr, channels: Vec, count: Vec, is_first: Vec) -> None:
        earlier = [
            where(is_first, 0.0, load_first(history + tap * channels, count)) for tap in range(taps - 1)
        ]
        inputs = [*earlier, load_first(x, count)]
        total = splat(0.0)
        for tap, v in enumerate(inputs):
            total = multiply_add(v, load_first(weights + tap * channels, count), total)
            if tap:
                store_first(history + (tap - 1) * channels, v, count)
        store_first(x, total * sigmoid(total), count)

    def convolve(
        start: int, stop: int, x: Ptr, tokens: int, channels: int, weights: Ptr, places: Ptr, states: Ptr
    ) -> None:
        """Channels start..stop in place. Weights are [tap][channel]; states, [sequence][tap][channel]."""
        for token in range(tokens):
            sequence, position = pointer(places, I64)[2 * token], pointer(places, I64)[2 * token + 1]
            row, history = (
                pointer(x, F32) + token * channels,
                pointer(states, F32) + sequence * (taps - 1) * channels,
            )
            for i in range(start, stop, lanes):
                advance(row + i, pointer(weights, F32) + i, history + i, channels, stop - i, position == 0)

    return convolve


@traced
def _decay(alpha: Vec, rate: Vec) -> Vec:
    """exp(rate * softplus(alpha)), for a rate that is not positive."""
    wide = convert(alpha, F64)
    return splat(
        exp_of_negative(
            minimum(rate * convert(maximum(wide, 0) + log(1.0 + exp_of_negative(-abs(wide))), F32), 0)
        )
    )


def delta_rule(key_size: int, value_size: int) -> Callable[..., None]:
    """A head's state is [strip][key dimension][width]. Strips are independent, and fit the L1 cache."""
    lanes, padded = native_lanes(), padded_size(value_size)
    count = max(n for n in range(1, 5) if padded // lanes % n == 0)
    width, query_scale = count * lanes, key_size**-0.5

    @traced
    def clear(sums: Ptr) -> None:
        for j in range(count):
            sums[j] = 0.0

    @traced
    def recall(line: Ptr, key: Vec, query: Vec, recalled: Ptr, answer: Ptr) -> None:
        for j in range(count):
            state = load(line + j * lanes)
            recalled[j], answer[j] = (
                multiply_add(state, key, recalled[j]),
                multiply_add(state, query, answer[j]),
            )

    @traced
    def correct(
        v: Ptr, out: Ptr, left: Vec, decay: Vec, beta: Vec, overlap: Vec, recalled: Ptr, answer: Ptr
    ) -> None:
        """`recalled` becomes the correction. The new state's answer follows from the old state's."""
        for j in range(count):
            recalled[j] = (load_first(v + j * lanes, left - j * lanes) - recalled[j] * decay) * beta
            store_first(
                out + j * lanes, (answer[j] * decay + recalled[j] * overlap) * query_scale, left - j * lanes
            )

    @traced
    def remember(line: Ptr, key: Vec, decay: Vec, correction: Ptr) -> None:
        for j in range(count):
            store(line + j * lanes, multiply_add(correction[j], key, load(line + j * lanes) * decay))

    def update(
        start: int, stop: int, qk: Ptr, v: Ptr, v_stride: int, alphas: Ptr, betas: Ptr, rates: Ptr,
        tokens: int, key_heads: int, heads: int, places: Ptr, states: Ptr, out: Ptr,
    ) -> None:  # fmt: skip
        """Value heads start..stop. `qk` is [token][queries, then keys], normalized."""
        recalled, answer = stack(count), stack(count)
        for head in range(start, stop):
            for first in range(0, padded, width):
                for token in range(tokens):
                    sequence, position = pointer(places, I64)[2 * token], pointer(places, I64)[2 * token + 1]
                    state = pointer(states, F32) + ((sequence * heads + head) * padded + first) * key_size
                    query = pointer(qk, F32) + (2 * token * key_heads + head % key_heads) * key_size
                    key, at = query + key_heads * key_size, token * heads + head
                    if position == 0:
                        for i in range(0, key_size * width, lanes):
                            store(state + i, splat(0.0))
                    overlap = splat(0.0)
                    for i in range(0, key_size, lanes):
                        overlap += load_first(key + i, key_size - i) * load_first(query + i, key_size - i)
                    decay = _decay(pointer(alphas, F32)[at], pointer(rates, F32)[head])
                    beta = sigmoid(splat(pointer(betas, F32)[at]))
                    clear(recalled)
                    clear(answer)
                    for i in range(key_size):
                        recall(state + i * width, key[i], query[i], recalled, answer)
                    value = pointer(v, F32) + (token * v_stride + head * value_size + first)
                    place = pointer(out, F32) + (at * value_size + first)
                    correct(
                        value, place, value_size - first, decay, beta, sum_lanes(overlap), recalled, answer
                    )
                    for i in range(key_size):
                        remember(state + i * width, key[i], decay, recalled)

    return update
