"""Packing: an operand's block, widened or decoded to words, laid out as the base block reads it.

Packed A is [row][word], and packed B is [base block][word][base_n columns]. Past K the words are 0.
Past M or N they hold whatever is cheapest, since those sums are never stored.
"""

from collections.abc import Callable

from blockscale.kernels.matmul.problem import ROW_PADDING, Operand
from blockscale.simd.vector import (
    ELEMENTS,
    F16,
    F32,
    I32,
    U8,
    U16,
    U32,
    Ptr,
    Vec,
    bitcast,
    compiled,
    convert,
    load_first,
    maximum,
    minimum,
    native_lanes,
    pointer,
    prefetch,
    splat,
    store,
    traced,
    transpose,
    where,
    widen,
)

Source = tuple[Ptr, int, int, int]  # the operand, its stride, and the address and stride of MXFP8 scales


def _decode_mxfp8(codes: Vec, scale: Vec, dtype: str) -> Vec:
    """FP8 is fp16 with fewer bits: E5M2 its upper byte, and E4M3 the same but for a factor 2^8 and NaN."""
    wide = convert(codes, U16)
    if dtype == "e5m2":
        values = widen(wide << 8, F16)
    else:
        values = widen(where((wide & 127) == 127, 0x7E00, wide >> 7 << 15 | (wide & 127) << 7), F16) * 256.0
    exponent = convert(scale, I32)
    return values * bitcast(where(exponent == 255, -1, maximum(exponent << 23, 1 << 22)), F32)


def _readers(operand: Operand, k_per_word: int) -> tuple[Callable[..., Vec], Callable[..., list[Vec]]]:
    """Only `count` elements along the unit stride exist, or all if it is None. `k_left` counts from k."""
    lanes = native_lanes()

    @traced
    def read(source: Source, outer: Vec, k: Vec, count: Vec | None, k_left: Vec) -> Vec:
        """A vector of words along the unit stride."""
        start, stride, scales, scale_stride = source
        at = outer * stride + k if operand.along_k else k * stride + outer
        if operand.dtype not in ELEMENTS:
            scale = pointer(scales, U8)[outer * scale_stride + k // 32]
            return _decode_mxfp8(load_first(start + at, count), scale, operand.dtype)
        if k_per_word == 1:
            return load_first(pointer(start, ELEMENTS[operand.dtype]) + at, count)
        halves = pointer(start, U16) + at
        if operand.along_k:
            return bitcast(load_first(halves, count, 2 * lanes), F32)
        has_next = k_left > 1
        following = where(has_next, convert(load_first(halves + where(has_next, stride, 0), count), U32), 0)
        return bitcast(convert(load_first(halves, count), U32) | following << 16, F32)

    def read_square(
        source: Source, outer: Vec, k: Vec, count: Vec | None, outer_left: Vec, k_left: Vec
    ) -> list[Vec]:
        """A square of words, transposed."""
        if operand.along_k:
            return transpose(
                [read(source, outer + minimum(i, outer_left - 1), k, count, k_left) for i in range(lanes)]
            )
        steps = [minimum(i * k_per_word, k_left - 1) for i in range(lanes)]
        return transpose([read(source, outer, k + step, count, k_left - step) for step in steps])

    return read, read_square


def a_packer(operand: Operand, k_per_word: int) -> Callable[..., None]:
    """Compiled `pack(source, row, rows, k, terms, base_k, packed)`."""
    lanes = native_lanes()
    run = lanes * k_per_word
    read, read_square = _readers(operand, k_per_word)

    @compiled
    def pack_rows(source: Source, row: int, rows: int, k: int, terms: int, base_k: int, packed: Ptr) -> None:
        whole = terms - terms % run
        for i in range(rows):
            line = packed + i * (base_k // k_per_word + ROW_PADDING)
            for j in range(0, whole, run):
                store(line + j // k_per_word, read(source, row + i, k + j, None, 0))
            if whole < terms:
                store(line + whole // k_per_word, read(source, row + i, k + whole, terms - whole, 0))

    @traced
    def move_square(
        source: Source, row: Vec, k: Vec, count: Vec | None, rows: Vec, k_left: Vec, line: Ptr, stride: Vec
    ) -> None:
        # The spare rows go first, to the place of the last real one, which then overwrites them.
        for i, words in reversed(list(enumerate(read_square(source, row, k, count, rows, k_left)))):
            store(line + (i if count is None else minimum(i, count - 1)) * stride, words)

    @compiled
    def pack_columns(
        source: Source, row: int, rows: int, k: int, terms: int, base_k: int, packed: Ptr
    ) -> None:
        stride = base_k // k_per_word + ROW_PADDING
        for j in range(0, terms, run):
            for i in range(0, rows, lanes):
                line = packed + (i * stride + j // k_per_word)
                if rows - i >= lanes:
                    move_square(source, row + i, k + j, None, lanes, terms - j, line, stride)
                else:
                    move_square(source, row + i, k + j, rows - i, rows - i, terms - j, line, stride)

    return pack_rows if operand.along_k else pack_columns


def b_packer(operand: Operand, k_per_word: int, base_n: int) -> Callable[..., None]:
    """Compiled `pack(source, column, columns, k, terms, base_k, packed)`."""
    lanes = native_lanes()
    run = lanes * k_per_word
    read, read_square = _readers(operand, k_per_word)
    # Rows along K that are copied side by side. One alone would put all its stores in one cache set.
    together, item_bytes = 4 * k_per_word, 4 if operand.dtype == "float32" else 2

    @traced
    def move_line(source: Source, column: Vec, k: Vec, count: Vec | None, k_left: Vec, line: Ptr) -> None:
        for i in range(0, base_n, lanes):
            store(line + i, read(source, column + i, k, None if count is None else count - i, k_left))

    @compiled
    def pack_rows(
        source: Source, column: int, columns: int, k: int, terms: int, base_k: int, packed: Ptr
    ) -> None:
        whole, words = columns - columns % base_n, base_k // k_per_word
        for first in range(0, terms, together):
            end = minimum(first + together, terms)
            for i in range(0, whole, base_n):
                for j in range(first, end, k_per_word):
                    prefetch(source[0] + ((k + j + together) * source[1] + column + i) * item_bytes)
                    move_line(
                        source,
                        column + i,
                        k + j,
                        None,
                        terms - j,
                        packed + (j // k_per_word * base_n + i * words),
                    )
            for j in range(first, end if whole < columns else 0, k_per_word):
                line = packed + (j // k_per_word * base_n + whole * words)
                move_line(source, column + whole, k + j, columns - whole, terms - j, line)

    @traced
    def move_square(source: Source, column: Vec, k: Vec, count: Vec | None, columns: Vec, line: Ptr) -> None:
        for j, words in enumerate(read_square(source, column, k, count, columns, splat(0, I32, 0))):
            store(line + j * base_n, words)

    @compiled
    def pack_columns(
        source: Source, column: int, columns: int, k: int, terms: int, base_k: int, packed: Ptr
    ) -> None:
        for i in range(0, (columns + base_n - 1) // base_n * base_n, lanes):
            first = minimum(i, columns - 1)
            block = packed + (i // base_n * base_n * (base_k // k_per_word) + i % base_n)
            for j in range(0, terms, run):
                line = block + j // k_per_word * base_n
                if terms - j >= run:
                    move_square(source, column + first, k + j, None, columns - first, line)
                else:
                    move_square(source, column + first, k + j, terms - j, columns - first, line)

    return pack_columns if operand.along_k else pack_rows
