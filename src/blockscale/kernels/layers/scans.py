"""Scans that keep a matrix of memory for each head.

A head's state is [strip][key dimension][width]. Strips are independent, and fit the L1 cache.
`places` has a sequence and a position for each token. Position 0 starts from an empty state.
"""

from collections.abc import Callable

from blockscale.kernels.layers import padded_size
from blockscale.kernels.layers.elementwise import sigmoid
from blockscale.simd.vector import (
    F32,
    I64,
    Ptr,
    Vec,
    exp_of_negative,
    load,
    load_first,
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
)


def _strip_vectors(value_size: int) -> int:
    return max(n for n in range(1, 5) if padded_size(value_size) // native_lanes() % n == 0)


@traced
def _clear(sums: Ptr, count: int) -> None:
    for j in range(count):
        sums[j] = 0.0


@traced
def _decay(logarithm: Vec) -> Vec:
    return exp_of_negative(minimum(logarithm, 0.0))


def delta_rule(key_size: int, value_size: int, decay_count: int) -> Callable[..., None]:
    """A head has one decay, or one for each entry of its key."""
    lanes, padded, count = native_lanes(), padded_size(value_size), _strip_vectors(value_size)
    width, query_scale, key_room = count * lanes, key_size**-0.5, padded_size(key_size)

    @traced
    def recall(line: Ptr, key: Vec, query: Vec, recalled: Ptr, answer: Ptr) -> None:
        for j in range(count):
            state = load(line + j * lanes)
            recalled[j] = multiply_add(state, key, recalled[j])
            answer[j] = multiply_add(state, query, answer[j])

    @traced
    def correct(v: Ptr, out: Ptr, left: Vec, beta: Vec, overlap: Vec, recalled: Ptr, answer: Ptr) -> None:
        """`recalled` becomes the correction. The new state's answer follows from the old state's."""
        for j in range(count):
            recalled[j] = (load_first(v + j * lanes, left - j * lanes) - recalled[j]) * beta
            store_first(out + j * lanes, (answer[j] + recalled[j] * overlap) * query_scale, left - j * lanes)

    @traced
    def remember(line: Ptr, key: Vec, decay: Vec, correction: Ptr) -> None:
        for j in range(count):
            store(line + j * lanes, multiply_add(correction[j], key, load(line + j * lanes) * decay))

    def update(
        start: int, stop: int, qk: Ptr, v: Ptr, v_stride: int, decays: Ptr, betas: Ptr, tokens: int,
        key_heads: int, heads: int, places: Ptr, states: Ptr, out: Ptr,
    ) -> None:  # fmt: skip
        """Value heads start..stop. `qk` is [token][queries, then keys], normalized."""
        recalled, answer = stack(count), stack(count)
        kept, kept_key, kept_query = stack(key_room, F32, 0), stack(key_room, F32, 0), stack(key_room, F32, 0)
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
                    logarithms = pointer(decays, F32) + at * decay_count
                    overlap, decay = splat(0.0), _decay(splat(logarithms[0]))
                    for i in range(0, key_size, lanes):
                        k, q = load_first(key + i, key_size - i), load_first(query + i, key_size - i)
                        if decay_count > 1:
                            decay = _decay(load_first(logarithms + i, key_size - i))
                        overlap += k * q
                        store(kept + i, decay)
                        store(kept_key + i, k * decay)
                        store(kept_query + i, q * decay)
                    beta = sigmoid(splat(pointer(betas, F32)[at]))
                    _clear(recalled, count)
                    _clear(answer, count)
                    for i in range(key_size):
                        recall(state + i * width, kept_key[i], kept_query[i], recalled, answer)
                    value = pointer(v, F32) + (token * v_stride + head * value_size + first)
                    place = pointer(out, F32) + (at * value_size + first)
                    correct(value, place, value_size - first, beta, sum_lanes(overlap), recalled, answer)
                    for i in range(key_size):
                        remember(state + i * width, key[i], kept[i], recalled)

    return update


def accumulation(key_size: int, value_size: int) -> Callable[..., None]:
    lanes, padded, count = native_lanes(), padded_size(value_size), _strip_vectors(value_size)
    width = count * lanes

    @traced
    def begin(v: Ptr, left: Vec, values: Ptr, answer: Ptr) -> None:
        for j in range(count):
            values[j], answer[j] = load_first(v + j * lanes, left - j * lanes), 0.0

    @traced
    def remember(line: Ptr, key: Vec, query: Vec, decay: Vec, values: Ptr, answer: Ptr) -> None:
        for j in range(count):
            state = multiply_add(values[j], key, load(line + j * lanes) * decay)
            store(line + j * lanes, state)
            answer[j] = multiply_add(state, query, answer[j])

    @traced
    def finish(out: Ptr, left: Vec, answer: Ptr) -> None:
        for j in range(count):
            store_first(out + j * lanes, answer[j], left - j * lanes)

    def update(
        start: int, stop: int, q: Ptr, q_stride: int, k: Ptr, k_stride: int, v: Ptr, v_stride: int,
        decays: Ptr, tokens: int, key_heads: int, heads: int, places: Ptr, states: Ptr, out: Ptr,
    ) -> None:  # fmt: skip
        """Value heads start..stop."""
        values, answer = stack(count), stack(count)
        for head in range(start, stop):
            shared = head // (heads // key_heads) * key_size
            for first in range(0, padded, width):
                for token in range(tokens):
                    sequence, position = pointer(places, I64)[2 * token], pointer(places, I64)[2 * token + 1]
                    state = pointer(states, F32) + ((sequence * heads + head) * padded + first) * key_size
                    query = pointer(q, F32) + (token * q_stride + shared)
                    key, at = pointer(k, F32) + (token * k_stride + shared), token * heads + head
                    if position == 0:
                        for i in range(0, key_size * width, lanes):
                            store(state + i, splat(0.0))
                    decay = _decay(splat(pointer(decays, F32)[at]))
                    value = pointer(v, F32) + (token * v_stride + head * value_size + first)
                    begin(value, value_size - first, values, answer)
                    for i in range(key_size):
                        remember(state + i * width, key[i], query[i], decay, values, answer)
                    finish(pointer(out, F32) + (at * value_size + first), value_size - first, answer)

    return update
