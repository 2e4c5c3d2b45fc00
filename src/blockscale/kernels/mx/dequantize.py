"""The dequantizing kernel."""

from collections.abc import Callable

from blockscale.formats import FloatFormat
from blockscale.formats.microscaling import E8M0_NAN, MicroFormat
from blockscale.kernels.mx.elements import NAN, element_values
from blockscale.kernels.mx.scales import read_layout, scale_offset
from blockscale.simd.vector import (
    ELEMENTS,
    F32,
    I32,
    Ptr,
    Vec,
    bitcast,
    convert,
    load,
    native_lanes,
    pointer,
    shuffle,
    store,
    traced,
    where,
)


def dequantizer(fmt: MicroFormat, target_format: FloatFormat) -> Callable[..., None]:
    lanes, size, target_type = native_lanes(), fmt.block_size, ELEMENTS[target_format.dtype.name]

    @traced
    def values(payload: Ptr, at: Vec) -> Vec:
        codes = convert(load(payload + at // fmt.codes_per_byte, lanes // fmt.codes_per_byte), I32)
        if fmt.codes_per_byte == 2:
            order = (i + side for i in range(codes.lanes) for side in (0, codes.lanes))
            codes = shuffle(codes & 15, codes >> 4, order)
        return element_values(codes, fmt.element)

    @traced
    def column_factors(scales: Ptr) -> Vec:
        e8m0 = convert(load(scales), I32)
        return where(e8m0 == E8M0_NAN, NAN, where(e8m0 == 0, 2.0**-127, bitcast(e8m0 << 23, F32)))

    def dequantize(
        start: int,
        stop: int,
        payload: Ptr,
        columns: int,
        scales: Ptr,
        scale_layout: Ptr,
        columnwise: int,
        scale_values: Ptr,
        out: Ptr,
    ) -> None:
        """Rows start..stop. Column-wise scales must be compact E8M0."""
        y, layout = pointer(out, target_type), read_layout(scale_layout)
        for row in range(start, stop):
            at = row * columns
            if columnwise:
                row_scales = scales + scale_offset(layout, 0, row // size)
                for i in range(0, columns, lanes):
                    store(y + (at + i), values(payload, at + i) * column_factors(row_scales + i))
            else:
                for block in range(columns // size):
                    factor = pointer(scale_values, F32)[scales[scale_offset(layout, row, block)]]
                    for i in range(at + block * size, at + (block + 1) * size, lanes):
                        store(y + i, values(payload, i) * factor)

    return dequantize
