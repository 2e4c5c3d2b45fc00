"""Rows as GGUF stores them into bands, and back."""

from collections.abc import Callable

from blockscale.formats import BlockFormat, FloatFormat
from blockscale.kernels.codecs.family import codec_for
from blockscale.kernels.codecs.tile import Tile, block_copier
from blockscale.kernels.linear.layout import ROW_TILES
from blockscale.simd.vector import (
    ELEMENTS,
    I64,
    Ptr,
    Vec,
    any_lane,
    is_finite,
    load_first,
    minimum,
    native_lanes,
    pointer,
    store,
    traced,
    transpose,
)


def block_packer(fmt: BlockFormat) -> Callable[..., int]:
    copy, lanes, block_bytes = block_copier(fmt, to_tile=True), native_lanes(), fmt.block_bytes
    is_invalid = traced(lambda tile: any_lane(codec_for(fmt).invalid(Tile(fmt, tile))))

    def pack(data: Ptr, rows: int, columns: int, blocks: int, tiles: Ptr) -> int:
        """Rows past the last repeat it. Returns whether any block is invalid."""
        invalid = False
        for band in range((rows + ROW_TILES * lanes - 1) // (ROW_TILES * lanes)):
            for i in range(ROW_TILES):
                first = (band * ROW_TILES + i) * lanes
                for block in range(blocks):
                    tile = tiles + ((band * blocks + block) * ROW_TILES + i) * lanes * block_bytes
                    for lane in range(lanes):
                        copy(
                            tile,
                            lane,
                            data + (minimum(first + lane, rows - 1) * blocks + block) * block_bytes,
                        )
                    invalid |= is_invalid(tile)
        return int(invalid)

    return pack


def float_packer(fmt: FloatFormat) -> Callable[..., int]:
    lanes, element = native_lanes(), ELEMENTS[fmt.dtype.name]

    @traced
    def move_square(data: Ptr, first: Vec, rows: Vec, columns: Vec, count: Vec, target: Ptr) -> Vec:
        square = [load_first(data + minimum(first + i, rows - 1) * columns, count) for i in range(lanes)]
        for i, column in enumerate(transpose(square)):
            store(target + i * ROW_TILES * lanes, column)
        return any_lane(~is_finite(sum(row * 0.0 for row in square)))

    def pack(data: Ptr, rows: int, columns: int, blocks: int, tiles: Ptr) -> int:
        """Columns past the last are 0. Returns whether there is a NaN or an Inf."""
        invalid = False
        for band in range((rows + ROW_TILES * lanes - 1) // (ROW_TILES * lanes)):
            for i in range(ROW_TILES):
                first = (band * ROW_TILES + i) * lanes
                for column in range(0, 32 * blocks, lanes):
                    target = pointer(tiles, element) + ((band * 32 * blocks + column) * ROW_TILES + i) * lanes
                    invalid |= move_square(
                        pointer(data, element) + column, first, rows, columns, columns - column, target
                    )
        return int(invalid)

    return pack


def row_fetcher(fmt: BlockFormat) -> Callable[..., None]:
    copy, lanes, block_bytes = block_copier(fmt, to_tile=False), native_lanes(), fmt.block_bytes

    def fetch(tiles: Ptr, blocks: int, wanted: Ptr, count: int, data: Ptr) -> None:
        for number in range(count):
            band, row = divmod(pointer(wanted, I64)[number], ROW_TILES * lanes)
            for block in range(blocks):
                tile = tiles + ((band * blocks + block) * ROW_TILES + row // lanes) * lanes * block_bytes
                copy(tile, row % lanes, data + (number * blocks + block) * block_bytes)

    return fetch
