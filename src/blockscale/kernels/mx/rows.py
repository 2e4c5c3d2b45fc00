"""Quantizing along a row, a vector's worth of blocks at a time."""

from collections.abc import Callable

from blockscale.formats.microscaling import TILE_BLOCKS
from blockscale.kernels.mx.elements import reciprocals, scale_bytes
from blockscale.kernels.mx.pieces import Pieces
from blockscale.kernels.mx.scales import ScaleStrides, scale_offset
from blockscale.simd.vector import (
    F32,
    I16,
    I32,
    Ptr,
    Vec,
    any_lane,
    compiled,
    lane_numbers,
    load,
    minimum,
    native_lanes,
    prefetch,
    splat,
    stack,
    store,
    traced,
    where,
)

_PREFETCH_VALUES = 1024


def row_quantizer(pieces: Pieces) -> Callable[..., None]:
    fmt, lanes, width, is_quick = pieces.fmt, native_lanes(), pieces.width, pieces.is_quick
    size, word, term_words = fmt.block_size, pieces.word, 2 * lanes
    starts = range(0, size, width)

    @traced
    def block_peaks(block: Ptr) -> Vec:
        return pieces.peaks([block + start for start in starts])

    @traced
    def choose_scales(peaks: Ptr, count: Vec, rule: tuple[Vec, ...], scales: Ptr) -> None:
        """Lanes past `count` may be padding, and get 0."""
        chosen = scale_bytes(pieces.magnitudes(pieces.merge([peaks[i] for i in range(lanes)])), fmt, rule)
        store(scales, where(lane_numbers() < count, chosen, 0))

    @traced
    def prepare_quick(scales: Ptr, terms: Ptr) -> None:
        for i, term in enumerate(pieces.quick_terms(load(scales))):
            store(terms + i * lanes, term)

    @traced
    def encode_quickly(x: Ptr, at: Vec, terms: Ptr, payload: Ptr) -> Vec | bool:
        """True if the block is still to be encoded exactly."""
        if not is_quick:
            return True
        offset, limit = (splat(terms[i * lanes], I16, width) for i in range(2))
        codes, doubt = pieces.quick_codes([x + (at + start) for start in starts], offset, limit)
        for start, piece in zip(starts, codes, strict=True):
            pieces.store_codes(payload, at + start, piece)
        return any_lane(doubt)

    @traced
    def prepare_exact(scales: Ptr, unit: Vec, factors: Ptr) -> None:
        store(factors, reciprocals(load(scales), fmt, unit))

    @traced
    def encode_exactly(x: Ptr, at: Vec, factor: Vec, payload: Ptr) -> None:
        for start in starts:
            pieces.store_codes(payload, at + start, pieces.exact_codes(x + (at + start), factor))

    @traced
    def store_quad(scales: Ptr, target: Ptr) -> None:
        store(target, load(scales, TILE_BLOCKS))

    @compiled
    def quantize_row(
        x: Ptr,
        row: int,
        columns: int,
        left: int,
        right: int,
        rule: tuple[Vec, ...],
        payload: Ptr,
        scales_out: Ptr,
        layout: ScaleStrides,
    ) -> None:
        """Columns left..right, where `left` starts a quad of blocks."""
        peaks, scales = stack(lanes, word, width), stack(lanes, I32, 0)
        terms, factors = stack(term_words, I16, 0), stack(lanes, F32, 0)
        for column in range(left, right, lanes * size):
            at, count = row * columns + column, minimum(lanes, (right - column) // size)
            for block in range(lanes):
                peaks[block] = block_peaks(x + (at + minimum(block, count - 1) * size))
            choose_scales(peaks, count, rule, scales)
            for block in range(0, count, TILE_BLOCKS):
                store_quad(scales + block, scales_out + scale_offset(layout, row, column // size + block))
            prepare_exact(scales, rule[3], factors)
            if is_quick:
                prepare_quick(scales, terms)
            for block in range(count):
                prefetch(x + (at + block * size + _PREFETCH_VALUES))
                if encode_quickly(x, at + block * size, terms + block, payload):
                    encode_exactly(x, at + block * size, factors[block], payload)

    return quantize_row
