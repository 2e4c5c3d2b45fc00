"""The kernel body: loops over shares, panels and base blocks, the same in every mode."""

from collections.abc import Callable
from typing import Any

from blockscale.kernels.matmul.block import fitted_multiplier
from blockscale.kernels.matmul.pack import Source, a_packer, b_packer
from blockscale.kernels.matmul.problem import MAX_PANELS, ROW_PADDING, Record, Types, scratch_words
from blockscale.simd.vector import (
    ELEMENTS,
    F32,
    I64,
    Ptr,
    Vec,
    building,
    compiled,
    minimum,
    pointer,
    splat,
    stack,
    traced,
    unroll_loops,
)

_CACHED_RESULTS = 2**16


@traced
def _blocks(size: Vec, block: Vec) -> Vec:
    return (size + (block - 1)) // block


def _panel_keeper(pack: Callable[..., None]) -> Callable[..., Ptr]:
    """Compiled `resident(...)`: the packed blocks for one step along K, packed now if they are not there.

    The panels along K take the resident slots in turn, and a slot's tag says which it holds.
    """

    @compiled
    def resident(source: Source, first: int, size: int, index: int, k: int, base_k: int, room: tuple) -> Ptr:
        packed, tags, slots, steps, step_words = room
        panel = index // steps
        slot = packed + panel % slots * steps * step_words
        tag = first * _blocks(k, base_k) + panel
        if tags[panel % slots] != tag:
            tags[panel % slots] = tag
            for step in range(minimum(steps, _blocks(k, base_k) - panel * steps)):
                start = (panel * steps + step) * base_k
                pack(source, first, size, start, minimum(base_k, k - start), base_k, slot + step * step_words)
        return slot + index % steps * step_words

    return resident


def multiplication(
    types: Types,
    base: tuple[int, int],
    in_place: tuple[bool, bool],
    constants: tuple[int, ...],
    bounds: tuple[int, int, int] | None = None,
    set_up_only: bool = False,
) -> Callable[..., Any]:
    """`constants` are the first fields of the Record. With all of them, the kernel takes only buffers.

    `set_up_only` is for measuring: it returns before the first operand is loaded.
    """
    (base_m, base_n), (a_in_place, b_in_place) = base, in_place
    k_per_word, a_along_k = types.k_per_word(building.isa), types.a.along_k
    b_type, out_type = ELEMENTS[types.b.dtype] if b_in_place else F32, ELEMENTS[types.out]
    resident_a = _panel_keeper(a_packer(types.a, k_per_word))
    resident_b = _panel_keeper(b_packer(types.b, k_per_word, base_n))
    fixed = Record(*constants) if len(constants) == len(Record._fields) else None
    multiply_block = fitted_multiplier(types, base, b_in_place, fixed and (fixed.m, fixed.n))

    @traced
    def numbers(memory: Ptr) -> list[Any]:
        given = [splat(value, I64, 0) for value in constants]
        t = Record(*given, *(pointer(memory, I64)[i] for i in range(len(given), len(Record._fields))))
        if bounds:  # the caller has checked them; saying so here removes loops
            t = t._replace(m=minimum(t.m, bounds[0]), n=minimum(t.n, bounds[1]), k=minimum(t.k, bounds[2]))
        return list(t)

    room_needed = traced(lambda t: scratch_words(base_m, base_n, k_per_word, Record(*t)))

    @compiled
    def multiply_panels(
        t: Record, buffers: tuple, rooms: tuple, row: int, rows: int, column: int, columns: int
    ) -> None:
        a, b, bias, out = buffers
        room_a, room_b, partials = rooms
        steps = max(_blocks(t.k, t.base_k), 1)
        for index in range(steps):
            start, words = index * t.base_k, t.base_k // k_per_word
            if a_in_place:
                a_row, a_word = (t.a_stride, 1) if a_along_k else (1, t.a_stride)
                left = pointer(a, F32) + (row * a_row + start * a_word)
            else:
                a_row, a_word = words + ROW_PADDING, 1
                left = resident_a(
                    (a, t.a_stride, t.a_scales, t.a_scale_stride), row, rows, index, t.k, t.base_k, room_a
                )
            if b_in_place:
                b_column, b_word = 1, t.b_stride
                right = pointer(b, b_type) + (start * b_word + column)
            else:
                b_column, b_word = words, base_n
                source = b, t.b_stride, t.b_scales, t.b_scale_stride
                right = resident_b(source, column, columns, index, t.k, t.base_k, room_b)
            used_words = _blocks(minimum(t.base_k, t.k - start), k_per_word)
            for i in range(0, rows, base_m):
                for j in range(0, columns, base_n):
                    corner = pointer(out, out_type) + ((row + i) * t.out_stride + column + j)
                    multiply_block(
                        (left + i * a_row, a_row, a_word),
                        (right + j * b_column, b_word),
                        used_words,
                        (minimum(base_m, rows - i), minimum(base_n, columns - j)),
                        (partials + (i * t.step_n * base_n + j * base_m), index > 0, index + 1 < steps),
                        (
                            corner,
                            t.out_stride,
                            pointer(bias, F32) + (column + j),
                            t.has_bias != 0,
                            t.m * t.n > _CACHED_RESULTS,
                        ),
                    )

    @compiled
    def work(worker: int, buffers: tuple, scratch: Ptr, memory: Ptr) -> None:
        t = Record(*numbers(memory))
        words_a, words_b, words_c = room_needed(t)
        mine = pointer(scratch, F32) + worker * (words_a + words_b + words_c)
        panel_m, panel_n, words = t.step_m * base_m, t.step_n * base_n, t.base_k // k_per_word
        tags_a, tags_b = stack(MAX_PANELS, I64, 0), stack(MAX_PANELS, I64, 0)
        slots_a = 0 if a_in_place else t.depth_a // (t.step_m * t.step_ka)
        slots_b = 0 if b_in_place else t.depth_b // (t.step_n * t.step_kb)
        rooms = (
            (mine, tags_a, slots_a, t.step_ka, panel_m * (words + ROW_PADDING)),
            (mine + words_a, tags_b, slots_b, t.step_kb, panel_n * words),
            mine + (words_a + words_b),
        )
        across = _blocks(t.n, t.core_n)
        shares = _blocks(t.m, t.core_m) * across
        for turn in range(_blocks(shares - worker, t.workers)):
            share = worker + turn * t.workers
            top, left = share // across * t.core_m, share % across * t.core_n
            height, width = minimum(t.core_m, t.m - top), minimum(t.core_n, t.n - left)
            for slot in range(slots_a):
                tags_a[slot] = -1
            for slot in range(slots_b):
                tags_b[slot] = -1
            for down in range(_blocks(height, panel_m)):
                for along in range(_blocks(width, panel_n)):
                    row, column = down * panel_m, along * panel_n
                    rows, columns = minimum(panel_m, height - row), minimum(panel_n, width - column)
                    if set_up_only:
                        checksum = (
                            top + row + rows + left + column + columns + slots_a + slots_b + words_a + words_b
                        )
                        pointer(mine, I64)[0] = checksum + _blocks(t.k, t.base_k)
                        return
                    multiply_panels(t, buffers, rooms, top + row, rows, left + column, columns)

    workers = fixed.workers if fixed else 0

    @unroll_loops
    def multiply(
        start: int, stop: int, a: Ptr, b: Ptr, bias: Ptr, out: Ptr, scratch: Ptr, record: Ptr
    ) -> None:
        for worker in range(start, stop):
            work(worker, (a, b, bias, out), scratch, record)

    @unroll_loops
    def multiply_buffers(start: int, stop: int, a: Ptr, b: Ptr, bias: Ptr, out: Ptr, scratch: Ptr) -> None:
        for worker in range(workers):
            if start <= worker < stop:
                work(worker, (a, b, bias, out), scratch, scratch)

    return multiply_buffers if workers else multiply
