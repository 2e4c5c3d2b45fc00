"""The decoding kernel: blocks in, float32 out."""

from collections.abc import Callable

from blockscale.formats import BlockFormat
from blockscale.kernels.codecs.family import Codec, codec_for
from blockscale.kernels.codecs.tile import Tile, block_copier
from blockscale.simd.vector import (
    F32,
    I32,
    U8,
    U32,
    Ptr,
    bitcast,
    compiled,
    convert,
    minimum,
    native_lanes,
    pointer,
    stack,
    store,
    traced,
    transpose,
)


def tile_decoder(codec: Codec) -> Callable[..., None]:
    """Compiled `decode(tile, values)`, with a vector of `values` for each position in the block."""
    fmt = codec.fmt
    quad_count, groups, group_quads = fmt.block_size // 4, fmt.groups, fmt.group_size // 4

    @traced
    def unpack(start: Ptr, quads: Ptr, scales: Ptr, offsets: Ptr) -> None:
        tile = Tile(fmt, start)
        for quad in range(quad_count):
            quads[quad] = codec.quad(tile, quad)
        for group in range(groups):
            scales[group], offset = codec.scale(tile, group)
            offsets[group] = -0.0 if offset is None else offset  # adding -0 changes nothing

    @traced
    def expand(quad: Ptr, scale: Ptr, offset: Ptr, values: Ptr) -> None:
        for i in range(4):
            level = bitcast((quad[0] >> 8 * i) & 0xFF, I32) - fmt.zero_point
            values[i] = convert(level, F32) * scale[0] + offset[0]

    @compiled
    def decode(tile: Ptr, values: Ptr) -> None:
        quads, scales, offsets = stack(quad_count, U32), stack(groups), stack(groups)
        unpack(tile, quads, scales, offsets)
        for quad in range(quad_count):
            group = quad // group_quads
            expand(quads + quad, scales + group, offsets + group, values + 4 * quad)

    return decode


def decoder(fmt: BlockFormat) -> Callable[..., None]:
    decode_tile, copy_in = tile_decoder(codec_for(fmt)), block_copier(fmt, to_tile=True)
    lanes, block_size, block_bytes = native_lanes(), fmt.block_size, fmt.block_bytes

    @traced
    def store_rows(values: Ptr, out: Ptr, last_lane: int) -> None:
        for lane, row in enumerate(transpose([values[i] for i in range(lanes)])):
            store(out + minimum(lane, last_lane) * block_size, row)

    def decode(start: int, stop: int, data: Ptr, out: Ptr) -> None:
        """Blocks start..stop. Lanes past the last block repeat it."""
        values, tile = stack(block_size), pointer(stack(block_bytes, U8), U8)
        for block in range(start, stop, lanes):
            last_lane = stop - block - 1
            for lane in range(lanes):
                copy_in(tile, lane, data + (block + minimum(lane, last_lane)) * block_bytes)
            decode_tile(tile, values)
            for i in range(0, block_size, lanes):
                store_rows(values + i, pointer(out, F32) + (block * block_size + i), last_lane)

    return decode
