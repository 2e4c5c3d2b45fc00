"""The encoding kernel: rows of floats in, blocks and the error made out."""

from collections.abc import Callable

from blockscale.formats import BlockFormat
from blockscale.kernels.codecs.decode import tile_decoder
from blockscale.kernels.codecs.family import codec_for
from blockscale.kernels.codecs.tile import block_copier
from blockscale.simd.vector import (
    BF16,
    F16,
    F32,
    F64,
    U8,
    Ptr,
    Vec,
    compiled,
    convert,
    is_finite,
    lane_numbers,
    load,
    minimum,
    native_lanes,
    pointer,
    splat,
    stack,
    sum_lanes,
    traced,
    transpose,
    where,
)


@traced
def _load_rows(source: Ptr, stride: Vec, last_row: Vec, x: Ptr) -> None:
    """Lanes past the last row repeat it."""
    for row in range(native_lanes()):
        x[row] = load(source + minimum(row, last_row) * stride)


@traced
def _transpose(x: Ptr) -> None:
    for i, column in enumerate(transpose([x[row] for row in range(native_lanes())])):
        x[i] = column


def encoder(fmt: BlockFormat, weighted: bool, search: bool) -> Callable[..., None]:
    codec = codec_for(fmt)
    encode_tile, decode_tile = codec.encoder(weighted, search), tile_decoder(codec)
    copy_out = block_copier(fmt, to_tile=False)
    lanes, block_size, block_bytes = native_lanes(), fmt.block_size, fmt.block_bytes
    needs_variance, skips_non_finite = weighted and codec.needs_row_variance, codec.variance_skips_non_finite

    @compiled
    def load_block(
        source: Ptr, kind: int, at: int, stride: int, last_row: int, divisor: float, x: Ptr
    ) -> None:
        for i in range(0, block_size, lanes):
            if kind == 0:
                _load_rows(pointer(source, F32) + (at + i), stride, last_row, x + i)
            elif kind == 1:
                _load_rows(pointer(source, F16) + (at + i), stride, last_row, x + i)
            else:
                _load_rows(pointer(source, BF16) + (at + i), stride, last_row, x + i)
            _transpose(x + i)
        if divisor != 1.0:
            for i in range(block_size):
                x[i] = x[i] / divisor

    def encode(
        source: Ptr, kind: int, rows: int, columns: int, divisor: float, importance: Ptr, out: Ptr, sums: Ptr
    ) -> None:
        """`kind` indexes FLOAT_FORMATS. `sums` gets two float64s: squared error and squared input."""
        x, decoded, tile = stack(block_size), stack(block_size), pointer(stack(block_bytes, U8), U8)
        blocks = columns // block_size
        total_error, total_energy = splat(0.0, F64), splat(0.0, F64)
        for row in range(0, rows, lanes):
            count = minimum(lanes, rows - row)
            variance = splat(0.0)
            if needs_variance:
                for column in range(0, columns, block_size):
                    load_block(source, kind, row * columns + column, columns, count - 1, divisor, x)
                    for i in range(block_size):
                        v = where(is_finite(x[i]), x[i], 0.0) if skips_non_finite else x[i]
                        variance += v * v
                variance /= columns
            for block in range(blocks):
                column = block * block_size
                load_block(source, kind, row * columns + column, columns, count - 1, divisor, x)
                encode_tile(x, pointer(importance, F32) + column, variance, tile)
                for lane in range(count):
                    copy_out(tile, lane, out + ((row + lane) * blocks + block) * block_bytes)
                decode_tile(tile, decoded)
                error, energy = splat(0.0), splat(0.0)
                for i in range(block_size):
                    miss = x[i] - decoded[i]
                    error, energy = error + miss * miss, energy + x[i] * x[i]
                total_error += convert(where(lane_numbers() < count, error, 0.0), F64)
                total_energy += convert(where(lane_numbers() < count, energy, 0.0), F64)
        pointer(sums, F64)[0] = sum_lanes(total_error)
        pointer(sums, F64)[1] = sum_lanes(total_energy)

    return encode
