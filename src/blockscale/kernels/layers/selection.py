"""Choose the blocks of positions that each token attends to.

Their keys are cached as [sequence][block][dimension]. `places` has a sequence and a position for each token.
"""

from collections.abc import Callable

from blockscale.kernels.layers import padded_size
from blockscale.kernels.layers.placement import rotator
from blockscale.simd.vector import (
    F32,
    I32,
    I64,
    U8,
    Ptr,
    compiled,
    load_first,
    maximum,
    multiply_add,
    native_lanes,
    pointer,
    splat,
    stack,
    sum_lanes,
    where,
)


def key_placement(size: int, rotated: int, neighbours: bool) -> Callable[..., None]:
    rotate = rotator(size, rotated, neighbours)

    def place(
        start: int, stop: int, k: Ptr, turns: Ptr, places: Ptr, block: int, blocks: int, keys: Ptr
    ) -> None:
        for token in range(start, stop):
            sequence, position = pointer(places, I64)[2 * token], pointer(places, I64)[2 * token + 1]
            if (position + 1) % block == 0:
                key = pointer(keys, F32) + (sequence * blocks + position // block) * size
                rotate(pointer(k, F32) + token * size, pointer(turns, F32) + token * 2 * rotated, key)

    return place


def selector(size: int, heads: int, rotated: int, neighbours: bool) -> Callable[..., None]:
    lanes, rotate, query_floats = (
        native_lanes(),
        rotator(size, rotated, neighbours),
        heads * padded_size(size),
    )

    @compiled
    def score(queries: Ptr, keys: Ptr, blocks: int, scores: Ptr) -> None:
        for block in range(blocks):
            scores[block] = 0.0
            for head in range(heads):
                products = splat(0.0)
                for i in range(0, size, lanes):
                    query = load_first(queries + (head * size + i), size - i)
                    products = multiply_add(query, load_first(keys + (block * size + i), size - i), products)
                scores[block] += maximum(sum_lanes(products), 0.0)

    @compiled
    def count_from(least: int, scores: Ptr, blocks: int) -> int:
        found = splat(0.0)
        for i in range(0, blocks, lanes):
            found += where(load_first(scores + i, blocks - i) >= least, 1.0, 0.0)
        return int(sum_lanes(found))

    def select(
        start: int, stop: int, q: Ptr, turns: Ptr, places: Ptr, block: int, blocks: int, keys: Ptr,
        count: int, scratch: Ptr, capacity: int, selection: Ptr,
    ) -> None:  # fmt: skip
        """Tokens start..stop. Each has a byte for each position, and in `scratch` a number for each block."""
        queries = stack(query_floats, F32, 0)
        for token in range(start, stop):
            sequence, position = pointer(places, I64)[2 * token], pointer(places, I64)[2 * token + 1]
            is_selected, whole = pointer(selection, U8) + token * capacity, (position + 1) // block
            for i in range(position + 1):
                is_selected[i] = 1
            if whole <= count:
                continue
            for head in range(heads):
                query = pointer(q, F32) + (token * heads + head) * size
                rotate(query, pointer(turns, F32) + token * 2 * rotated, queries + head * size)
            own_keys = pointer(keys, F32) + sequence * blocks * size
            score(queries, own_keys, whole, pointer(scratch, F32) + token * blocks)

            # No score is negative, so their bits have their order, and give the last one taken bit by bit.
            scores, least = pointer(scratch, I32) + token * blocks, 0
            for bit in range(30, -1, -1):
                if count_from(least | 1 << bit, scores, whole) >= count:
                    least |= 1 << bit
            ties = count - count_from(least + 1, scores, whole)
            for number in range(whole):
                if scores[number] == least and ties > 0:
                    ties -= 1
                elif scores[number] <= least:
                    for i in range(number * block, (number + 1) * block):
                        is_selected[i] = 0

    return select
