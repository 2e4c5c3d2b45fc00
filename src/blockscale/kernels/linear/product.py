"""The kernels of a product: for one matrix, and for experts that each have their own tokens."""

from collections.abc import Callable

from blockscale.formats import Format
from blockscale.kernels.linear.band import band_multiplier
from blockscale.kernels.linear.layout import ROW_TILES, block_columns, record_bytes
from blockscale.simd.vector import (
    ELEMENTS,
    F32,
    I64,
    Ptr,
    address,
    compiled,
    load_first,
    minimum,
    native_lanes,
    pointer,
    splat,
    stack,
    store_first,
)

_TOKENS_PER_PASS = 128  # whose activations stay in the L2 cache while the bands go by


def product(fmt: Format, tile: int, out_dtype: str, routed: bool) -> Callable[..., None]:
    multiply_band, lanes, out_type = band_multiplier(fmt, tile), native_lanes(), ELEMENTS[out_dtype]
    band_rows, sum_vectors = ROW_TILES * lanes, _TOKENS_PER_PASS * ROW_TILES
    band_block_bytes = band_rows * fmt.row_bytes(block_columns(fmt))
    size = record_bytes(fmt)

    @compiled
    def multiply(
        start: int, stop: int, weights: tuple, activations: tuple, begin: int, end: int, out: Ptr, adds: bool
    ) -> None:
        """Bands start..stop for tokens begin..end."""
        (tiles, rows, blocks, factor, bias), (memory, height) = weights, activations
        sums = stack(sum_vectors)
        for first in range(begin, end, _TOKENS_PER_PASS):
            count = minimum(_TOKENS_PER_PASS, end - first)
            records = memory + (first // height * height * blocks + first % height) * size
            for band in range(start, stop):
                own = tiles + band * blocks * band_block_bytes
                multiply_band(own, blocks, records, height, count, sums)
                for i in range(ROW_TILES):
                    row = band * band_rows + i * lanes
                    # Not one masked load: at a null address, that walks the page tables every time.
                    shift = load_first(pointer(bias, F32) + row, rows - row) if address(bias) else splat(0.0)
                    for token in range(count):
                        place = out + ((first + token) * rows + row)
                        result = sums[token * ROW_TILES + i] * factor + shift
                        store_first(
                            place, result + load_first(place, rows - row) if adds else result, rows - row
                        )

    def multiply_matrix(
        start: int,
        stop: int,
        tiles: Ptr,
        rows: int,
        blocks: int,
        factors: Ptr,
        bias: Ptr,
        activations: Ptr,
        height: int,
        out: Ptr,
        tokens: int,
        adds: int,
    ) -> None:
        """Bands of `factor * (x @ Wᵀ) + bias`, stored in `out` or added to it. `bias` may be null."""
        weights = tiles, rows, blocks, pointer(factors, F32)[0], bias
        multiply(start, stop, weights, (activations, height), 0, tokens, pointer(out, out_type), adds != 0)

    def multiply_experts(
        start: int,
        stop: int,
        tiles: Ptr,
        rows: int,
        blocks: int,
        factors: Ptr,
        bias: Ptr,
        activations: Ptr,
        height: int,
        out: Ptr,
        groups: Ptr,
    ) -> None:
        """An item is a band of a group, which is three words: an expert, its first token and their number."""
        bands = (rows + band_rows - 1) // band_rows
        for item in range(start, stop):
            group, band = pointer(groups, I64) + item // bands * 3, item % bands
            expert, first, end = group[0], group[1], group[1] + group[2]
            own = tiles + expert * bands * blocks * band_block_bytes
            own_bias = bias + (4 * expert * rows if address(bias) else 0)
            weights = own, rows, blocks, pointer(factors, F32)[expert], own_bias
            multiply(
                band, band + 1, weights, (activations, height), first, end, pointer(out, out_type), False
            )

    return multiply_experts if routed else multiply_matrix
