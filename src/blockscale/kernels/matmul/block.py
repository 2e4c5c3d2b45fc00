"""The base block: base_m × base_n sums held in registers."""

from collections.abc import Callable

from blockscale.kernels.matmul.problem import Types
from blockscale.simd.vector import (
    F32,
    U16,
    Ptr,
    Vec,
    building,
    compiled,
    dot_bf16_pairs,
    load,
    load_first,
    minimum,
    multiply_add,
    narrow_to_bf16_pair,
    native_lanes,
    pointer,
    prefetch,
    splat,
    stack,
    store,
    store_first,
    traced,
)


def fitted_multiplier(
    types: Types, base: tuple[int, int], b_in_place: bool, shape: tuple[int, int] | None
) -> Callable[..., None]:
    """Where the result's shape is fixed, the blocks at its edges are compiled no larger than they are."""
    (base_m, base_n), lanes = base, native_lanes()
    last_m, last_n = (shape[0] % base_m, -(-(shape[1] % base_n) // lanes) * lanes) if shape else base

    def of_height(rows: int) -> Callable[..., None]:
        return _either(lambda columns: _block_multiplier(types, rows, columns, b_in_place), base_n, last_n, 1)

    return _either(of_height, base_m, last_m, 0)


def _either(
    build: Callable[[int], Callable[..., None]], size: int, last: int, axis: int
) -> Callable[..., None]:
    if last in (0, size):
        return build(size)
    usual, smaller = build(size), build(last)

    @compiled
    def multiply(a: tuple, b: tuple, words: int, extent: tuple, partial: tuple, result: tuple) -> None:
        if extent[axis] <= last:
            smaller(a, b, words, extent, partial, result)
        else:
            usual(a, b, words, extent, partial, result)

    return multiply


def _block_multiplier(types: Types, base_m: int, base_n: int, b_in_place: bool) -> Callable[..., None]:
    """Compiled `multiply(a, b, words, (rows, columns), partial, result)`.

    `a` is a pointer, a row stride and a word stride; `b` a pointer and a word stride. `partial` is the
    sums of the earlier blocks along K: a pointer, and whether there are any, and whether more follow.
    `result` is a pointer, a row stride, a pointer to the bias, whether to add it, and whether
    the result is too large to be in a cache already.
    """
    lanes = native_lanes()
    vectors, count = base_n // lanes, base_m * base_n // lanes
    paired = types.k_per_word(building.isa) == 2

    @traced
    def clear(sums: Ptr) -> None:
        for i in range(count):
            sums[i] = 0.0

    @traced
    def add_products(sums: Ptr, a: tuple, b: tuple, word: Vec, rows: Vec, columns: Vec | None) -> None:
        """Rows past the last repeat it."""
        line = b[0] + word * b[1]
        right = [
            load_first(line + j, None if columns is None else columns - j) for j in range(0, base_n, lanes)
        ]
        for i in range(base_m):
            left = splat((a[0] + minimum(i, rows - 1) * a[1])[word * a[2]])
            for j in range(vectors):
                old = sums[i * vectors + j]
                sums[i * vectors + j] = (
                    dot_bf16_pairs(old, left, right[j]) if paired else multiply_add(left, right[j], old)
                )

    @traced
    def add_partial(sums: Ptr, partial: Ptr) -> None:
        for i in range(count):
            sums[i] += load(partial + i * lanes)

    @traced
    def save(sums: Ptr, to: Ptr) -> None:
        for i in range(count):
            store(to + i * lanes, sums[i])

    @traced
    def add_bias(sums: Ptr, bias: Ptr, columns: Vec) -> None:
        for j in range(vectors):
            line = load_first(bias + j * lanes, columns - j * lanes)
            for i in range(base_m):
                sums[i * vectors + j] += line

    @traced
    def store_whole(sums: Ptr, out: Ptr, stride: Vec) -> None:
        in_pairs = paired and types.out == "bfloat16" and vectors % 2 == 0
        for i in range(0, count, 1 + in_pairs):
            place = out + (i // vectors * stride + i % vectors * lanes)
            if in_pairs:
                store(pointer(place, U16), narrow_to_bf16_pair(sums[i], sums[i + 1]))
            else:
                store(place, sums[i])

    @traced
    def fetch_block(start: Ptr, stride: Vec | int) -> None:
        """So that it has arrived when the sums are done."""
        for i in range(base_m):
            for j in range(0, base_n, 512 // start.element.bits):
                prefetch(start + (i * stride + j))

    @compiled
    def multiply(a: tuple, b: tuple, words: int, extent: tuple, partial: tuple, result: tuple) -> None:
        sums, (rows, columns) = stack(count), extent
        earlier, has_earlier, has_later = partial
        out, stride, bias, has_bias, is_large = result
        if has_earlier or has_later:
            fetch_block(earlier, base_n)
        if is_large and not has_later:
            fetch_block(out, stride)
        clear(sums)
        if b_in_place and columns < base_n:
            for word in range(words):
                add_products(sums, a, b, word, rows, columns)
        elif rows < base_m:
            for word in range(words):
                add_products(sums, a, b, word, rows, None)
        else:  # the rows are now a fixed distance apart, so one index serves them all
            for word in range(words):
                add_products(sums, a, b, word, base_m, None)
        if has_earlier:
            add_partial(sums, earlier)
        if has_later:
            save(sums, earlier)
            return
        if has_bias:
            add_bias(sums, bias, columns)
        if rows == base_m and columns == base_n:
            store_whole(sums, out, stride)
        else:
            spilled = stack(count)
            save(sums, pointer(spilled, F32))
            for i in range(rows):
                for j in range(0, columns, lanes):
                    store_first(out + (i * stride + j), spilled[i * vectors + j // lanes], columns - j)

    return multiply
