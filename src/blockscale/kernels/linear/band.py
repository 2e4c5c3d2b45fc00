"""One band of weights times tiles of tokens."""

from collections.abc import Callable

from blockscale.formats import BlockFormat, FloatFormat, Format
from blockscale.kernels.codecs.family import codec_for
from blockscale.kernels.codecs.tile import Tile
from blockscale.kernels.linear.layout import (
    ROW_TILES,
    SCALE,
    SUMS,
    TileShape,
    record_bytes,
)
from blockscale.simd.vector import (
    ELEMENTS,
    F32,
    I32,
    U32,
    Ptr,
    Vec,
    building,
    compiled,
    convert,
    dot_bytes,
    dot_signed_bytes,
    load,
    minimum,
    multiply_add,
    native_lanes,
    pointer,
    prefers_signed_bytes,
    prefetch,
    splat,
    stack,
    traced,
    vectors,
)

_PREFETCH_BYTES = 4096
_CHUNK = 1024  # columns unpacked at a time, so that they stay in the L1 cache

Group = tuple[list[Vec], Vec, Vec | None]  # quads of levels, scale, offset


def band_multiplier(fmt: Format, shape: TileShape) -> Callable[..., None]:
    """Compiled `multiply(band, blocks, activations, token_tiles, sums)`.

    `sums` gets [token][row tile] vectors. Every tile shape adds the same terms in the same order.
    """
    if isinstance(fmt, BlockFormat):
        return _block_multiplier(fmt, shape)
    assert isinstance(fmt, FloatFormat)
    return _float_multiplier(fmt, shape.tokens)


@traced
def _copy(source: Ptr | None, target: Ptr, count: int) -> None:
    for i in range(count):
        target[i] = 0.0 if source is None else source[i]


@traced
def _look_ahead(tiles: Ptr, size: int) -> None:
    for line in range(0, size, 64):
        prefetch(tiles + (_PREFETCH_BYTES + line))


def _direct_multiplier(
    add_block: Callable[..., None], count: int, block_bytes: int, block_records: int
) -> Callable[..., None]:
    looks_ahead = not building.isa.streams_unaided

    @compiled
    def multiply(band: Ptr, blocks: int, activations: Ptr, token_tiles: int, sums: Ptr) -> None:
        for token_tile in range(token_tiles):
            running = stack(count)
            _copy(None, running, count)
            for block in range(blocks):
                tiles = band + block * block_bytes
                if looks_ahead and token_tile == 0:
                    _look_ahead(tiles, block_bytes)
                add_block(running, tiles, activations + (token_tile * blocks + block) * block_records)
            _copy(running, sums + token_tile * count, count)

    return multiply


def _float_multiplier(fmt: FloatFormat, tokens: int) -> Callable[..., None]:
    lanes, element = native_lanes(), ELEMENTS[fmt.dtype.name]

    @traced
    def add_column(sums: Ptr, tiles: Ptr, records: Ptr, column: Vec) -> None:
        weights = [load(pointer(tiles, element) + (column * ROW_TILES + i) * lanes) for i in range(ROW_TILES)]
        for token in range(tokens):
            x = splat(pointer(records, F32)[32 * token + column])
            for i in range(ROW_TILES):
                sums[token * ROW_TILES + i] = multiply_add(weights[i], x, sums[token * ROW_TILES + i])

    @compiled
    def add_block(sums: Ptr, tiles: Ptr, records: Ptr) -> None:
        for column in range(0, 32, 2):
            add_column(sums, tiles, records, column)
            add_column(sums, tiles, records, column + 1)

    block_bytes = 32 * ROW_TILES * lanes * fmt.block_bytes
    return _direct_multiplier(add_block, tokens * ROW_TILES, block_bytes, tokens * record_bytes(fmt))


def _block_multiplier(fmt: BlockFormat, shape: TileShape) -> Callable[..., None]:
    codec, lanes, tokens = codec_for(fmt), native_lanes(), shape.tokens
    size_of_record = record_bytes(fmt)
    block_size, group_size, groups, quads = fmt.block_size, fmt.group_size, fmt.groups, fmt.group_size // 4
    tile_bytes, count = lanes * fmt.block_bytes, tokens * ROW_TILES
    block_records, chunk_blocks = block_size // 32 * tokens * size_of_record, _CHUNK // block_size
    band_block_bytes = ROW_TILES * tile_bytes
    group_vectors = ROW_TILES * (quads + 1 + fmt.has_offsets)

    is_signed = fmt.zero_point == 128 and prefers_signed_bytes()
    flip = 0x80808080 * is_signed

    def decode_group(tiles: Ptr, group: int) -> list[Group]:
        band = [Tile(fmt, tiles + i * tile_bytes) for i in range(ROW_TILES)]
        return [
            ([codec.quad(tile, group * quads + q) ^ flip for q in range(quads)], *codec.scale(tile, group))
            for tile in band
        ]

    def add_group(sums: Ptr, weights: list[Group], records: Ptr, group: int) -> None:
        first, largest = group * group_size % 32, fmt.level_range[1] + fmt.zero_point
        for token in range(tokens):
            record = records + (group * group_size // 32 * tokens + token) * size_of_record
            inputs = [splat(pointer(record + first, I32)[q], I32) for q in range(quads)]
            correction = splat(0 if fmt.has_offsets else pointer(record + SUMS, I32)[first // 16], I32)
            for i, (levels, scale, offset) in enumerate(weights):
                if is_signed:
                    whole = dot_signed_bytes(splat(0, I32), levels, inputs)
                else:
                    whole = dot_bytes(correction, levels[:4], inputs[:4], largest)
                if quads > 4 and not is_signed:  # a chain of eight would wait on itself
                    whole += dot_bytes(splat(0, I32), levels[4:], inputs[4:], largest)
                products = convert(whole, F32)
                total = multiply_add(
                    products, scale * pointer(record + SCALE, F32)[0], sums[token * ROW_TILES + i]
                )
                if offset is not None:
                    total = multiply_add(offset, pointer(record + SUMS, F32)[first // 16], total)
                sums[token * ROW_TILES + i] = total

    @traced
    def add_block(sums: Ptr, tiles: Ptr, records: Ptr) -> None:
        for group in range(groups):
            add_group(sums, decode_group(tiles, group), records, group)

    if not shape.unpacks:
        return _direct_multiplier(add_block, count, band_block_bytes, block_records)

    def place(room: Ptr, group: int, row_tile: int) -> Ptr:
        return room + (group * group_vectors + row_tile * group_vectors // ROW_TILES)

    def unpacked(at: Ptr) -> Group:
        levels = [vectors(at, U32)[q] for q in range(quads)]
        return levels, at[quads], at[quads + 1] if fmt.has_offsets else None

    @traced
    def unpack_block(tiles: Ptr, room: Ptr) -> None:
        for group in range(groups):
            for i, (levels, scale, offset) in enumerate(decode_group(tiles, group)):
                at = place(room, group, i)
                for q, level in enumerate(levels):
                    vectors(at, U32)[q] = level
                at[quads] = scale
                if offset is not None:
                    at[quads + 1] = offset

    @traced
    def add_unpacked(sums: Ptr, room: Ptr, records: Ptr) -> None:
        """32 columns."""
        for group in range(32 // group_size):
            add_group(sums, [unpacked(place(room, group, i)) for i in range(ROW_TILES)], records, group)

    room_vectors, record_vectors = _CHUNK // group_size * group_vectors, 32 // group_size * group_vectors

    @compiled
    def multiply_unpacked(band: Ptr, blocks: int, activations: Ptr, token_tiles: int, sums: Ptr) -> None:
        room, running = stack(room_vectors), stack(count)
        for i in range(token_tiles * count):
            sums[i] = 0.0
        for first in range(0, blocks, chunk_blocks):
            size = minimum(chunk_blocks, blocks - first)
            for block in range(size):
                tiles = band + (first + block) * band_block_bytes
                _look_ahead(tiles, band_block_bytes)
                unpack_block(tiles, room + block * groups * group_vectors)
            for token_tile in range(token_tiles):
                records = activations + (token_tile * blocks + first) * block_records
                _copy(sums + token_tile * count, running, count)
                for i in range(size * block_size // 32):
                    add_unpacked(running, room + i * record_vectors, records + i * tokens * size_of_record)
                _copy(running, sums + token_tile * count, count)

    return multiply_unpacked
