"""Rotate queries and keys to their positions, and put keys and values into the cache."""

from collections.abc import Callable

from blockscale.kernels.layers import KEY_BLOCK, padded_size
from blockscale.simd.vector import (
    F16,
    F32,
    I64,
    U16,
    Ptr,
    clamp,
    compiled,
    load,
    load_first,
    narrow,
    native_lanes,
    pointer,
    shuffle,
    stack,
    store,
    store_first,
    traced,
)

_LARGEST_HALF = 65504.0


def rotator(size: int, rotated: int, neighbours: bool) -> Callable[..., None]:
    """For heads of `size`, whose first `rotated` entries turn in pairs: neighbours, or halves."""
    lanes, half = native_lanes(), rotated // 2
    swap_neighbours = traced(lambda v: shuffle(v, v, (i ^ 1 for i in range(lanes))))

    @compiled
    def rotate(x: Ptr, turns: Ptr, out: Ptr) -> None:
        """`turns` holds a cosine for each rotated entry, then a sine with its sign."""
        for i in range(rotated, size, lanes):
            store_first(out + i, load_first(x + i, size - i), size - i)
        span = rotated if neighbours else half
        for side in range(1 if neighbours else 2):
            for i in range(0, span, lanes):
                at, count = side * half + i, span - i
                own = load_first(x + at, count)
                partner = (
                    swap_neighbours(own) if neighbours else load_first(x + (half - side * half + i), count)
                )
                turned = own * load_first(turns + at, count) + partner * load_first(
                    turns + (rotated + at), count
                )
                store_first(out + at, turned, count)

    return rotate


def placement(size: int, value_size: int, rotated: int, neighbours: bool) -> Callable[..., None]:
    lanes, key_room, padded = native_lanes(), padded_size(size), padded_size(value_size)
    rotate = rotator(size, rotated, neighbours)

    def place(
        start: int, stop: int, q: Ptr, q_stride: int, q_head_stride: int, k: Ptr, k_stride: int, v: Ptr,
        v_stride: int, turns: Ptr, places: Ptr, heads: int, kv_heads: int, capacity: int, queries: Ptr,
        keys: Ptr, values: Ptr,
    ) -> None:  # fmt: skip
        """Tokens start..stop. `places` has a sequence and a position for each."""
        key, patterns = stack(key_room, F32, 0), stack(key_room, U16, 0)
        for token in range(start, stop):
            sequence, position = pointer(places, I64)[2 * token], pointer(places, I64)[2 * token + 1]
            own_turns = pointer(turns, F32) + token * 2 * rotated
            for head in range(heads):
                query = pointer(q, F32) + (token * q_stride + head * q_head_stride)
                rotate(query, own_turns, pointer(queries, F32) + (token * heads + head) * size)
            for head in range(kv_heads):
                rotate(pointer(k, F32) + (token * k_stride + head * size), own_turns, key)
                value = pointer(v, F32) + (token * v_stride + head * value_size)
                slot = (sequence * kv_heads + head) * capacity + position
                for i in range(0, size, lanes):
                    store(patterns + i, narrow(clamp(load(key + i), -_LARGEST_HALF, _LARGEST_HALF), F16))
                for i in range(0, value_size, lanes):
                    bounded = clamp(load_first(value + i, value_size - i), -_LARGEST_HALF, _LARGEST_HALF)
                    store(pointer(values, F16) + (slot * padded + i), bounded)
                column = pointer(keys, U16) + (slot // KEY_BLOCK * KEY_BLOCK * size + slot % KEY_BLOCK)
                for i in range(size):
                    column[i * KEY_BLOCK] = patterns[i]

    return place
