"""Causal attention over the cache, a span of positions at a time, so that no buffer grows with the context.

A row is one query head of one token. A tile of rows shares a key head and a sequence.
"""

from collections.abc import Callable

from blockscale.kernels.layers import KEY_BLOCK, padded_size
from blockscale.simd.vector import (
    F16,
    F32,
    I32,
    I64,
    INFINITY,
    U8,
    Ptr,
    Vec,
    address,
    building,
    compiled,
    convert,
    exp_of_negative,
    lane_numbers,
    load,
    load_first,
    max_lane,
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

_SPAN = 256
_NO_MAXIMUM = -1e30  # the sink of a row without one: finite, so that an unseen span gives no NaN


def attention(size: int, value_size: int, rows: int, selects: bool) -> Callable[..., None]:
    lanes, query_stride, padded = native_lanes(), padded_size(size), padded_size(value_size)
    vectors = 4 if building.isa.registers >= 32 else 2
    width, value_vectors = vectors * lanes, max(n for n in range(1, vectors + 1) if padded // lanes % n == 0)
    query_floats, tile_floats = rows * query_stride, rows * padded
    score_floats, sum_count = rows * _SPAN, rows * vectors

    @traced
    def add_products(sums: Ptr, left: Ptr, left_stride: int, right: Ptr, count: int) -> None:
        line = [load(right + j * lanes) for j in range(count)]
        for i in range(rows):
            factor = splat(left[i * left_stride])
            for j in range(count):
                sums[i * count + j] = multiply_add(factor, line[j], sums[i * count + j])

    @traced
    def start_sums(sums: Ptr, source: Ptr | None, factors: Ptr, count: int) -> None:
        for i in range(rows):
            for j in range(count):
                sums[i * count + j] = (
                    0.0 if source is None else load(source + (i * padded + j * lanes)) * factors[i]
                )

    @traced
    def save_sums(sums: Ptr, target: Ptr, stride: int, count: int) -> None:
        for i in range(rows):
            for j in range(count):
                store(target + (i * stride + j * lanes), sums[i * count + j])

    @compiled
    def soften(scores: Ptr, count: int, oldest: int, newest: int, largest: Vec) -> tuple[Vec, Vec]:
        """One row's scores, oldest..newest, become weights. Gives the new maximum and their sum."""
        if oldest > 0 or newest < count - 1:
            low, high = maximum(oldest, 0), minimum(newest, count)
            for i in range(0, count, lanes):
                at = lane_numbers() + i
                store(scores + i, where((at >= low) & (at <= high), load(scores + i), -INFINITY))
        for i in range(0, count, lanes):
            largest = maximum(largest, load(scores + i))
        largest, total = splat(max_lane(largest)), splat(0.0)
        for i in range(0, count, lanes):
            weight = exp_of_negative(load(scores + i) - largest)
            store(scores + i, weight)
            total += weight
        return largest, total

    @compiled
    def hide(scores: Ptr, count: int, is_selected: Ptr) -> None:
        for i in range(0, count, lanes):
            store(scores + i, where(convert(load(is_selected + i), I32) != 0, load(scores + i), -INFINITY))

    @compiled
    def attend(
        queries: Ptr, positions: Ptr, window: int, selections: Ptr, keys: Ptr, values: Ptr, largest: Ptr,
        results: Ptr, totals: Ptr,
    ) -> None:  # fmt: skip
        """`largest` starts as each row's sink, whose weight is 1 until a larger score comes."""
        scores, factors = stack(score_floats, F32, 0), stack(rows)
        for i in range(rows):
            totals[i] = splat(1 / lanes)
        for i in range(0, tile_floats, lanes):
            store(results + i, splat(0.0))
        stop = positions[rows - 1] + 1
        for first in range(maximum(positions[0] + 1 - window, 0) // _SPAN * _SPAN, stop, _SPAN):
            count = minimum(_SPAN, stop - first)
            for i in range(0, count, width):
                sums = stack(sum_count)
                block = keys + ((first + i) // KEY_BLOCK * KEY_BLOCK * size + i % KEY_BLOCK)
                start_sums(sums, None, factors, vectors)
                for dimension in range(size):
                    add_products(
                        sums, queries + dimension, query_stride, block + dimension * KEY_BLOCK, vectors
                    )
                save_sums(sums, scores + i, _SPAN, vectors)
            for i in range(rows):
                newest, covered = positions[i] - first, (count + lanes - 1) // lanes * lanes
                if selects:
                    hide(scores + i * _SPAN, covered, pointer(selections[i], U8) + first)
                new_largest, total = soften(
                    scores + i * _SPAN, covered, newest + 1 - window, newest, largest[i]
                )
                factors[i] = exp_of_negative(largest[i] - new_largest)
                largest[i], totals[i] = new_largest, totals[i] * factors[i] + total
            for i in range(0, padded, value_vectors * lanes):
                sums = stack(sum_count)
                start_sums(sums, results + i, factors, value_vectors)
                for at in range(count):
                    add_products(
                        sums, scores + at, _SPAN, values + ((first + at) * padded + i), value_vectors
                    )
                save_sums(sums, results + i, padded, value_vectors)

    def attend_tiles(
        start: int, stop: int, q: Ptr, places: Ptr, heads: int, kv_heads: int, run: int, scale: float,
        window: int, sinks: Ptr, selection: Ptr, capacity: int, keys: Ptr, values: Ptr, out: Ptr,
    ) -> None:  # fmt: skip
        """The tokens come in runs of `run` that share a sequence. Items are [run][key head][tile].

        `sinks` may be null. `selection` has a byte for each token and position.
        """
        largest, selections = stack(rows), stack(rows, I64, 0)
        queries, results = stack(query_floats, F32, 0), stack(tile_floats, F32, 0)
        positions, offsets, totals = stack(rows, I64, 0), stack(rows, I64, 0), stack(rows)
        group = heads // kv_heads
        tiles = (run * group + rows - 1) // rows
        for item in range(start, stop):
            first_token, head, tile = item // tiles // kv_heads * run, item // tiles % kv_heads, item % tiles
            for i in range(rows):
                step, member = divmod(
                    minimum(tile * rows + i, run * group - 1), group
                )  # spare rows repeat the last
                positions[i] = pointer(places, I64)[2 * (first_token + step) + 1]
                offsets[i] = (first_token + step) * heads + head * group + member
                selections[i] = address(selection) + (first_token + step) * capacity
                largest[i] = splat(_NO_MAXIMUM)
                if address(sinks):
                    largest[i] = splat(pointer(sinks, F32)[head * group + member])
                for j in range(0, size, lanes):
                    store(
                        queries + (i * query_stride + j),
                        load_first(pointer(q, F32) + (offsets[i] * size + j), size - j) * scale,
                    )
            slot = (pointer(places, I64)[2 * first_token] * kv_heads + head) * capacity
            own_keys, own_values = pointer(keys, F16) + slot * size, pointer(values, F16) + slot * padded
            attend(queries, positions, window, selections, own_keys, own_values, largest, results, totals)
            for i in range(rows):
                total = sum_lanes(totals[i])
                own = pointer(out, F32) + offsets[i] * value_size
                for j in range(0, value_size, lanes):
                    store_first(own + j, load(results + (i * padded + j)) / total, value_size - j)

    return attend_tiles
