"""Activations as the product reads them: Q8 blocks against block formats, float32 against floats."""

from collections.abc import Callable

from blockscale import formats
from blockscale.kernels.linear.layout import SCALE, SUMS, record_bytes
from blockscale.simd.vector import (
    ELEMENTS,
    F32,
    I8,
    I32,
    I64,
    ROUNDER,
    Ptr,
    Vec,
    address,
    bitcast,
    clamp,
    convert,
    lanes_of,
    load,
    load_first,
    max_lane,
    minimum,
    pointer,
    store,
    sum_lanes,
    traced,
    where,
)


@traced
def _quantize_block(x: Ptr, record: Ptr, zero_point: Vec, group_size: Vec) -> None:
    """A NaN or Inf ends up in the scale, and so in every result that it belongs to."""
    values = load(x, 32)
    scale = bitcast(max_lane(bitcast(abs(values), I32)), F32) / 127
    codes = convert(
        clamp(values * where(scale > 2.0**-126, 1.0 / scale, 0.0), -127, 127) + ROUNDER - ROUNDER, I32
    )
    first, second = sum_lanes(lanes_of(codes, 0, 16)), sum_lanes(lanes_of(codes, 16, 16))
    store(pointer(record, I8), codes)
    pointer(record + SCALE, F32)[0] = scale
    for i, whole in enumerate((where(group_size == 16, first, first + second), second)):
        pointer(record + SUMS, F32)[i] = scale * (whole * where(zero_point == 0, 1, -zero_point))


def activation_packer(dtype: str, quantizes: bool) -> Callable[..., None]:
    element, size = ELEMENTS[dtype], record_bytes(formats.Q8_0 if quantizes else formats.F32)

    def pack(
        start: int,
        stop: int,
        x: Ptr,
        rows: int,
        columns: int,
        order: Ptr,
        height: int,
        zero_point: int,
        group_size: int,
        out: Ptr,
    ) -> None:
        """Token t is row `order[t]`, or row t if `order` is null. The last row fills up the last tile."""
        blocks = (columns + 31) // 32
        for token in range(start, stop):
            row = pointer(order, I64)[token] if address(order) else minimum(token, rows - 1)
            values = pointer(x, element) + row * columns
            first = out + (token // height * blocks * height + token % height) * size
            for block in range(blocks):
                record = first + block * height * size
                if quantizes:
                    _quantize_block(values + 32 * block, record, zero_point, group_size)
                else:
                    store(pointer(record, F32), load_first(values + 32 * block, columns - 32 * block, 32))

    return pack
