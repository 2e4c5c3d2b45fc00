"""The fused cast-and-transpose kernel.

A tile's codes wait with four rows to a 32-bit word, so a square of words transposes into
whole vectors of output. Large outputs go past the cache: their lines are far apart, and an ordinary store
would first fetch each from memory.
"""

from collections.abc import Callable

from blockscale.formats import FloatFormat
from blockscale.formats.microscaling import MicroFormat
from blockscale.kernels.mx import BLOCK, LARGE_TILE, SMALL_TILE, Tile
from blockscale.kernels.mx.columns import four_row_encoder, prefetch_rows
from blockscale.kernels.mx.pieces import Pieces
from blockscale.simd.vector import (
    I16,
    I32,
    I64,
    Ptr,
    Vec,
    address,
    bitcast,
    compiled,
    fence,
    fetch_and_add,
    load,
    minimum,
    native_lanes,
    pointer,
    shuffle,
    stack,
    store,
    store_past_cache,
    traced,
    transpose,
)

_PREFETCH_ROWS = 8
_STREAM_BYTES = 2**22


def transposer(source_format: FloatFormat, fmt: MicroFormat) -> Callable[..., None]:
    cast_tiles, tile_words = _tile_caster(source_format, fmt, SMALL_TILE), SMALL_TILE.words

    def cast_transpose(
        start: int, stop: int, source: Ptr, rows: int, columns: int, scales: Ptr, scale_stride: int, out: Ptr
    ) -> None:
        """Tiles start..stop."""
        cast_tiles(start, stop, (source, rows, columns, scales, scale_stride, out), stack(tile_words, I32, 0))

    return cast_transpose


def large_transposer(source_format: FloatFormat, fmt: MicroFormat) -> Callable[..., None]:
    cast_tiles, tile_words = _tile_caster(source_format, fmt, LARGE_TILE), LARGE_TILE.words

    def cast_transpose(
        start: int, stop: int, source: Ptr, rows: int, columns: int, scales: Ptr, scale_stride: int, out: Ptr,
        tiles: int, taken: Ptr, scratch: Ptr,
    ) -> None:  # fmt: skip
        """An item is a worker, with room for a tile in `scratch`. `taken` counts the tiles, from 0."""
        words, tile = pointer(scratch, I32) + start * tile_words, fetch_and_add(pointer(taken, I64), 1)
        while tile < tiles:
            cast_tiles(tile, tile + 1, (source, rows, columns, scales, scale_stride, out), words)
            tile = fetch_and_add(pointer(taken, I64), 1)

    return cast_transpose


def _tile_caster(source_format: FloatFormat, fmt: MicroFormat, shape: Tile) -> Callable[..., None]:
    pieces = Pieces(source_format, fmt)
    prepare, encode = four_row_encoder(pieces)
    source_type, width, lanes, block_words = pieces.source, pieces.width, native_lanes(), BLOCK // 4
    (tile_rows, strip), pitch = shape, shape.pitch
    line_words, term_words = lanes * tile_rows // 4, 2 * strip

    @traced
    def pack(codes: tuple[Vec, ...], words: Ptr) -> None:
        upper, lower = codes[0] | (codes[1] << 8), codes[2] | (codes[3] << 8)
        if pieces.is_quick:
            order = (i + side for i in range(width) for side in (0, width))
            store(words, bitcast(shuffle(upper, lower, order), I32))
        else:
            store(words, upper | (lower << 16))

    @traced
    def transpose_square(words: Ptr, lines: Ptr) -> None:
        for i, line in enumerate(transpose([load(words + i * pitch) for i in range(lanes)])):
            store(lines + i * (tile_rows // 4), line)

    @compiled
    def write_tile(words: Ptr, height: int, count: int, out: Ptr, stride: int, streams: bool) -> None:
        lines = stack(line_words, I32, 0)
        for column in range(0, count, lanes):
            for word in range(0, height // 4, lanes):
                transpose_square(words + (word * pitch + column), lines + word)
            for i in range(lanes):
                line, target = lines + i * (tile_rows // 4), pointer(out + (column + i) * stride, I32)
                if streams:
                    for word in range(0, height // 4, lanes):
                        store_past_cache(target + word, load(line + word))
                else:
                    for word in range(0, height // 4, block_words):
                        store(target + word, load(line + word, block_words))

    @compiled
    def cast_tiles(start: int, stop: int, operands: tuple, words: Ptr) -> None:
        """Tiles are numbered down each strip, so that neighbours write to the same pages."""
        source, rows, columns, scales, scale_stride, out = operands
        x, terms = pointer(source, source_type), stack(term_words, I16, 0)
        streams = rows * columns >= _STREAM_BYTES and (address(out) | rows) % 64 == 0
        tiles_down = (rows + tile_rows - 1) // tile_rows
        for tile in range(start, stop):
            top, left = tile % tiles_down * tile_rows, tile // tiles_down * strip
            height, count = minimum(tile_rows, rows - top), minimum(strip, columns - left)
            for row in range(0, height, 4):
                block_scales = scales + ((top + row) // BLOCK * scale_stride + left)
                if row % BLOCK == 0:
                    prepare(block_scales, count, terms)
                here, packed = x + ((top + row) * columns + left), words + row // 4 * pitch
                for i in range(0, count, width):
                    prefetch_rows(here + (_PREFETCH_ROWS * columns + i), columns)
                    pack(encode(here + i, columns, block_scales + i, terms + 2 * i), packed + i)
            write_tile(words, height, count, out + (left * rows + top), rows, streams)
        fence()

    return cast_tiles
