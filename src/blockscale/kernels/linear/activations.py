"""Activations as Q8: for each block of 32, signed bytes and what the weights' groups need of their sums."""

from collections.abc import Callable

from blockscale.kernels.linear.layout import CORRECTIONS, RECORD_BYTES, SCALE, SCALED_SUM
from blockscale.simd.vector import (
    ELEMENTS,
    F32,
    I8,
    I32,
    ROUNDER,
    Ptr,
    Vec,
    bitcast,
    clamp,
    compiled,
    convert,
    lanes_of,
    load,
    max_lane,
    pointer,
    store,
    sum_lanes,
    traced,
    where,
)


@traced
def quantize_block(x: Ptr, record: Ptr, zero_point: Vec, group_size: Vec) -> None:
    """A NaN or Inf ends up in the scale, and so in every result that it belongs to."""
    values = load(x, 32)
    scale = bitcast(max_lane(bitcast(abs(values), I32)), F32) / 127
    codes = convert(
        clamp(values * where(scale > 2.0**-126, 1.0 / scale, 0.0), -127, 127) + ROUNDER - ROUNDER, I32
    )
    first, second = sum_lanes(lanes_of(codes, 0, 16)), sum_lanes(lanes_of(codes, 16, 16))
    store(pointer(record, I8), codes)
    pointer(record + SCALE, F32)[0] = scale
    pointer(record + SCALED_SUM, F32)[0] = scale * (first + second)
    pointer(record + CORRECTIONS, I32)[0] = where(group_size == 16, first, first + second) * -zero_point
    pointer(record + CORRECTIONS, I32)[1] = second * -zero_point


@compiled
def quantize_row(
    x: Ptr, blocks: int, token: int, tile_tokens: int, zero_point: int, group_size: int, out: Ptr
) -> None:
    first = out + (token // tile_tokens * blocks * tile_tokens + token % tile_tokens) * RECORD_BYTES
    for block in range(blocks):
        quantize_block(x + 32 * block, first + block * tile_tokens * RECORD_BYTES, zero_point, group_size)


def activation_quantizer(dtype: str) -> Callable[..., None]:
    element = ELEMENTS[dtype]

    def quantize(
        start: int,
        stop: int,
        x: Ptr,
        tokens: int,
        blocks: int,
        tile_tokens: int,
        zero_point: int,
        group_size: int,
        out: Ptr,
    ) -> None:
        """Rows past `tokens` fill the last tile by repeating the last row."""
        for token in range(start, stop):
            row = pointer(x, element) + min(token, tokens - 1) * blocks * 32
            quantize_row(row, blocks, token, tile_tokens, zero_point, group_size, out)

    return quantize
