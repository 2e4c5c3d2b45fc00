"""Device functions on codes and scales. Not yet run on a GPU.

FP8 and bf16 are converted with integer arithmetic, which gives the same bytes on every target and in
Triton's interpreter, whose own casts round wrongly. bf16 arrays therefore arrive as int16.
Integer arguments are annotated as tensors, since Triton would cut an `int` to 32 bits.
"""

import triton
import triton.language as tl


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def as_bits(v: tl.tensor) -> tl.tensor:
    return v.to(tl.int32, bitcast=True)


@triton.jit
def is_nan(v: tl.tensor) -> tl.tensor:
    return (as_bits(v) & 0x7FFFFFFF) > 0x7F800000


@triton.jit
def load_floats(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    stored = tl.load(pointers, mask, other=0)
    return as_float(stored.to(tl.int32) << 16) if stored.dtype == tl.int16 else stored.to(tl.float32)


@triton.jit
def store_floats(pointers: tl.tensor, v: tl.tensor, mask: tl.tensor) -> None:
    if pointers.dtype.element_ty == tl.int16:
        bits = as_bits(v)
        tl.store(pointers, tl.where(is_nan(v), 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16), mask)
    else:
        tl.store(pointers, v, mask)


@triton.jit
def scale_bytes(
    x: tl.tensor, axis: tl.constexpr, factor: float, carry: tl.tensor, headroom: tl.tensor
) -> tl.tensor:
    """One for each block along `axis`, by the fields of a ScaleRule."""
    largest = tl.max(tl.where(is_nan(x), 0, as_bits(x) & 0x7FFFFFFF), axis)
    target = as_bits(as_float(largest) * factor)
    exponent = tl.minimum(tl.maximum(((target + carry) >> 23) - headroom, 0), 254)
    return tl.where(largest == 0x7F800000, 254, tl.where(target <= 0x400000, 0, exponent))


@triton.jit
def e8m0_values(scales: tl.tensor) -> tl.tensor:
    return as_float(tl.where(scales == 255, 0x7FC00000, tl.where(scales == 0, 0x400000, scales << 23)))


@triton.jit
def encode(x: tl.tensor, scales: tl.tensor, element: tl.constexpr) -> tl.tensor:
    """`element` holds a format's mantissa bits, bias and largest code, and whether it has Inf."""
    m: tl.constexpr = element[0]
    bias: tl.constexpr = element[1]
    v = x * e8m0_values(tl.where(scales == 255, 255, 254 - scales))
    bits = tl.minimum(as_bits(v) & 0x7FFFFFFF, (element[2] << (23 - m)) + ((127 - bias) << 23))
    normal = (bits + ((bits >> (23 - m)) & 1) + ((1 << (22 - m)) - 1 - ((127 - bias) << 23))) >> (23 - m)
    anchor = tl.full((1, 1), (151 - bias - m) << 23, tl.int32)  # its last place is the least subnormal
    subnormal = as_bits(as_float(bits) + as_float(anchor)) - anchor
    codes = tl.where(bits < (128 - bias) << 23, subnormal, normal) | ((as_bits(v) >> 24) & 0x80)
    return tl.where(is_nan(v), 0x7F, codes).to(tl.uint8)


@triton.jit
def decode(codes: tl.tensor, element: tl.constexpr) -> tl.tensor:
    m: tl.constexpr = element[0]
    bias: tl.constexpr = element[1]
    magnitude = codes.to(tl.int32) & 0x7F
    subnormal = as_bits(magnitude.to(tl.float32) * (1.0 / (1 << (bias + m - 1))))
    bits = tl.where(magnitude < 1 << m, subnormal, (magnitude << (23 - m)) + ((127 - bias) << 23))
    bits = tl.where(magnitude > element[2], 0x7FC00000, bits)
    if element[3]:
        bits = tl.where(magnitude == element[2] + 1, 0x7F800000, bits)
    return as_float(bits | (codes.to(tl.int32) >> 7 << 31))


@triton.jit
def scale_offset(layout: tl.tuple, line: tl.tensor, block: tl.tensor) -> tl.tensor:
    """`layout` holds the fields of a ScaleLayout."""
    lines = line // 128 * layout[0] + line % 128 // 32 * layout[1] + line % 32 * layout[2]
    return lines + block // 4 * layout[3] + block % 4 * layout[4]


@triton.jit
def tile_origin(columns: tl.tensor, height: tl.constexpr, width: tl.constexpr) -> tl.tuple:
    """This program's first row and column, in 64 bits. Grids are flat, as only their first axis is long."""
    tile, across = tl.program_id(0).to(tl.int64), tl.cdiv(columns, width)
    return tile // across * height, tile % across * width
