"""The quantized product, and the packing of its weights. A band is ROW_TILES tiles, block by block."""

from collections.abc import Callable

from blockscale.formats import BlockFormat
from blockscale.kernels.codecs.steps import steps_for
from blockscale.kernels.codecs.tile import Tile, block_copier
from blockscale.kernels.linear.layout import (
    CORRECTIONS,
    RECORD_BYTES,
    ROW_TILES,
    SCALE,
    SCALED_SUM,
    TileShape,
)
from blockscale.simd.vector import (
    ELEMENTS,
    F32,
    I32,
    U32,
    Ptr,
    Vec,
    address,
    compiled,
    convert,
    dot_bytes,
    load_first,
    minimum,
    multiply_add,
    native_lanes,
    pointer,
    prefetch,
    splat,
    stack,
    store_first,
    traced,
    vectors,
)

_PREFETCH_BYTES = 2048
_CHUNK = 1024  # columns unpacked at a time, so that they stay in the L1 cache
_TOKENS_PER_PASS = 128

Group = tuple[list[Vec], Vec, Vec | None]  # quads of levels, scale, offset


def tile_packer(fmt: BlockFormat) -> Callable[..., None]:
    copy, lanes, block_bytes = block_copier(fmt, to_tile=True), native_lanes(), fmt.block_bytes

    def pack(start: int, stop: int, data: Ptr, rows: int, blocks: int, tiles: Ptr) -> None:
        """Bands start..stop. Rows past the last repeat it."""
        for band in range(start, stop):
            for block in range(blocks):
                for i in range(ROW_TILES * lanes):
                    row = minimum(band * ROW_TILES * lanes + i, rows - 1)
                    tile = tiles + ((band * blocks + block) * ROW_TILES + i // lanes) * lanes * block_bytes
                    copy(tile, i % lanes, data + (row * blocks + block) * block_bytes)

    return pack


def band_multiplier(fmt: BlockFormat, shape: TileShape) -> Callable[..., None]:
    """Compiled `multiply(band, blocks, activations, token_tiles, sums)`.

    `sums` gets [token][row tile] vectors. Every tile shape adds the same terms in the same order.
    """
    steps, lanes, tokens = steps_for(fmt), native_lanes(), shape.tokens
    block_size, group_size, groups, quads = fmt.block_size, fmt.group_size, fmt.groups, fmt.group_size // 4
    tile_bytes, count = lanes * fmt.block_bytes, tokens * ROW_TILES
    block_records, chunk_blocks = block_size // 32 * tokens * RECORD_BYTES, _CHUNK // block_size
    group_vectors = ROW_TILES * (quads + 1 + fmt.has_offsets)

    def decode_group(tiles: Ptr, group: int) -> list[Group]:
        band = [Tile(fmt, tiles + i * tile_bytes) for i in range(ROW_TILES)]
        return [
            ([steps.quad(tile, group * quads + q) for q in range(quads)], *steps.scale(tile, group))
            for tile in band
        ]

    def add_group(sums: Ptr, weights: list[Group], records: Ptr, group: int) -> None:
        first = group * group_size % 32
        for token in range(tokens):
            record = records + (group * group_size // 32 * tokens + token) * RECORD_BYTES
            inputs = [splat(pointer(record + first, I32)[q], I32) for q in range(quads)]
            correction = splat(pointer(record + CORRECTIONS, I32)[first // 16], I32)
            for i, (levels, scale, offset) in enumerate(weights):
                products = convert(
                    dot_bytes(correction, levels, inputs, fmt.level_range[1] + fmt.zero_point), F32
                )
                total = multiply_add(
                    products, scale * pointer(record + SCALE, F32)[0], sums[token * ROW_TILES + i]
                )
                if offset is not None:
                    total = multiply_add(offset, pointer(record + SCALED_SUM, F32)[0], total)
                sums[token * ROW_TILES + i] = total

    @traced
    def copy_sums(source: Ptr | None, target: Ptr) -> None:
        for i in range(count):
            target[i] = 0.0 if source is None else source[i]

    @traced
    def look_ahead(tiles: Ptr) -> None:
        for line in range(0, ROW_TILES * tile_bytes, 64):
            prefetch(tiles + (_PREFETCH_BYTES + line))

    @traced
    def add_block(sums: Ptr, tiles: Ptr, records: Ptr) -> None:
        for group in range(groups):
            add_group(sums, decode_group(tiles, group), records, group)

    @compiled
    def multiply_directly(band: Ptr, blocks: int, activations: Ptr, token_tiles: int, sums: Ptr) -> None:
        for token_tile in range(token_tiles):
            running = stack(count)
            copy_sums(None, running)
            for block in range(blocks):
                tiles = band + block * ROW_TILES * tile_bytes
                look_ahead(tiles)
                add_block(running, tiles, activations + (token_tile * blocks + block) * block_records)
            copy_sums(running, sums + token_tile * count)

    @traced
    def unpack_block(tiles: Ptr, room: Ptr) -> None:
        for group in range(groups):
            for i, (levels, scale, offset) in enumerate(decode_group(tiles, group)):
                at = room + (group * group_vectors + i * group_vectors // ROW_TILES)
                for q, level in enumerate(levels):
                    vectors(at, U32)[q] = level
                at[quads] = scale
                if offset is not None:
                    at[quads + 1] = offset

    @traced
    def add_unpacked(sums: Ptr, room: Ptr, records: Ptr) -> None:
        """32 columns."""
        for group in range(32 // group_size):
            places = [
                room + (group * group_vectors + i * group_vectors // ROW_TILES) for i in range(ROW_TILES)
            ]
            weights = [
                (
                    [vectors(at, U32)[q] for q in range(quads)],
                    at[quads],
                    at[quads + 1] if fmt.has_offsets else None,
                )
                for at in places
            ]
            add_group(sums, weights, records, group)

    room_vectors, record_vectors = _CHUNK // group_size * group_vectors, 32 // group_size * group_vectors

    @compiled
    def multiply_unpacked(band: Ptr, blocks: int, activations: Ptr, token_tiles: int, sums: Ptr) -> None:
        room, running = stack(room_vectors), stack(count)
        for i in range(token_tiles * count):
            sums[i] = 0.0
        for first in range(0, blocks, chunk_blocks):
            size = minimum(chunk_blocks, blocks - first)
            for block in range(size):
                tiles = band + (first + block) * ROW_TILES * tile_bytes
                look_ahead(tiles)
                unpack_block(tiles, room + block * groups * group_vectors)
            for token_tile in range(token_tiles):
                records = activations + (token_tile * blocks + first) * block_records
                copy_sums(sums + token_tile * count, running)
                for i in range(size * block_size // 32):
                    add_unpacked(running, room + i * record_vectors, records + i * tokens * RECORD_BYTES)
                copy_sums(running, sums + token_tile * count)

    return multiply_unpacked if shape.unpacks else multiply_directly


def quantized_product(fmt: BlockFormat, shape: TileShape, out_dtype: str) -> Callable[..., None]:
    multiply_band, lanes, out_type = band_multiplier(fmt, shape), native_lanes(), ELEMENTS[out_dtype]
    band_rows, block_bytes, tile_tokens = ROW_TILES * lanes, fmt.block_bytes, shape.tokens
    token_block_bytes, sum_vectors = fmt.block_size // 32 * RECORD_BYTES, _TOKENS_PER_PASS * ROW_TILES

    def multiply(
        start: int,
        stop: int,
        tiles: Ptr,
        rows: int,
        blocks: int,
        factor: float,
        bias: Ptr,
        activations: Ptr,
        tokens: int,
        out: Ptr,
    ) -> None:
        """Bands start..stop of `out = factor * (x @ Wᵀ) + bias`. The bias may be null."""
        sums = stack(sum_vectors)
        for first in range(0, tokens, _TOKENS_PER_PASS):
            count = minimum(_TOKENS_PER_PASS, tokens - first)
            records, token_tiles = (
                activations + first * blocks * token_block_bytes,
                (count + tile_tokens - 1) // tile_tokens,
            )
            for band in range(start, stop):
                multiply_band(
                    tiles + band * blocks * band_rows * block_bytes, blocks, records, token_tiles, sums
                )
                for i in range(ROW_TILES):
                    row = band * band_rows + i * lanes
                    shift = load_first(pointer(bias, F32) + row, rows - row if address(bias) else 0)
                    for token in range(count):
                        result = sums[token * ROW_TILES + i] * factor + shift
                        store_first(
                            pointer(out, out_type) + ((first + token) * rows + row), result, rows - row
                        )

    return multiply
