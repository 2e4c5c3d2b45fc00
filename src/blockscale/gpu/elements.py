"""Device functions on codes and scales.

`element` holds a format's mantissa bits, bias and largest code, whether it has Inf, and `native`.
Unless `native`, FP8 and bf16 are converted with integer arithmetic, which gives the same bytes on every
target and in Triton's interpreter, whose own casts round wrongly.
Integer arguments are annotated as tensors, since Triton would cut an `int` to 32 bits.
"""

import triton
import triton.language as tl

# Triton's interpreter would multiply bf16's bits as integers, so products widen their operands there.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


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
def widened(v: tl.tensor) -> tl.tensor:
    is_bf16: tl.constexpr = v.dtype == tl.bfloat16
    return as_float(v.to(tl.int16, bitcast=True).to(tl.int32) << 16) if is_bf16 else v.to(tl.float32)


@triton.jit
def load_floats(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return widened(tl.load(pointers, mask, other=0.0))


@triton.jit
def narrowed(v: tl.tensor, dtype: tl.constexpr, native: tl.constexpr) -> tl.tensor:
    if dtype == tl.bfloat16 and not native:
        bits = tl.where(is_nan(v), 0x7FC0, (as_bits(v) + 0x7FFF + ((as_bits(v) >> 16) & 1)) >> 16)
        v = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    return v.to(dtype)


@triton.jit
def store_floats(pointers: tl.tensor, v: tl.tensor, mask: tl.tensor, native: tl.constexpr) -> None:
    tl.store(pointers, narrowed(v, pointers.dtype.element_ty, native), mask)


@triton.jit
def scale_bytes(x: tl.tensor, axis: tl.constexpr, rule: tl.constexpr) -> tl.tensor:
    """One for each block along `axis`. `rule` holds a ScaleRule's factor, carry and headroom."""
    # One shift-and-add drops the sign and takes Inf to the top of int32. NaNs wrap around, to below `zero`.
    zero: tl.constexpr = -0x7F000002
    largest = (tl.maximum(tl.max((as_bits(x) << 1) + zero, axis), zero) - zero) >> 1 & 0x7FFFFFFF
    target = as_bits(as_float(largest) * rule[0])
    exponent = tl.minimum(tl.maximum(((target + rule[1]) >> 23) - rule[2], 0), 254)
    return tl.where(largest == 0x7F800000, 254, tl.where(target <= 0x400000, 0, exponent))


@triton.jit
def e8m0_values(scales: tl.tensor) -> tl.tensor:
    bits = scales.to(tl.int32) << 23
    return as_float(tl.where(scales == 255, 0x7FC00000, tl.where(scales == 0, 0x400000, bits)))


@triton.jit
def encode(v: tl.tensor, element: tl.constexpr) -> tl.tensor:
    m: tl.constexpr = element[0]
    bias: tl.constexpr = element[1]
    if element[4]:
        return v.to(tl.float8e5 if element[3] else tl.float8e4nv).to(tl.uint8, bitcast=True)
    bits = tl.minimum(as_bits(v) & 0x7FFFFFFF, (element[2] << (23 - m)) + ((127 - bias) << 23))
    normal = (bits + ((bits >> (23 - m)) & 1) + ((1 << (22 - m)) - 1 - ((127 - bias) << 23))) >> (23 - m)
    anchor = tl.full((1,), (151 - bias - m) << 23, tl.int32)  # its last place is the least subnormal
    subnormal = as_bits(as_float(bits) + as_float(anchor)) - anchor
    codes = tl.where(bits < (128 - bias) << 23, subnormal, normal) | ((as_bits(v) >> 24) & 0x80)
    return tl.where(is_nan(v), 0x7F, codes).to(tl.uint8)


@triton.jit
def decode(codes: tl.tensor, element: tl.constexpr) -> tl.tensor:
    m: tl.constexpr = element[0]
    bias: tl.constexpr = element[1]
    if element[4]:
        return codes.to(tl.float8e5 if element[3] else tl.float8e4nv, bitcast=True).to(tl.float32)
    magnitude = codes.to(tl.int32) & 0x7F
    subnormal = as_bits(magnitude.to(tl.float32) * (1.0 / (1 << (bias + m - 1))))
    bits = tl.where(magnitude < 1 << m, subnormal, (magnitude << (23 - m)) + ((127 - bias) << 23))
    bits = tl.where(magnitude > element[2], 0x7FC00000, bits)
    if element[3]:
        bits = tl.where(magnitude == element[2] + 1, 0x7F800000, bits)
    return as_float(bits | (codes.to(tl.int32) >> 7 << 31))


@triton.jit
def rounded(v: tl.tensor, element: tl.constexpr) -> tl.tensor:
    """The value of `v`'s code. Integer arithmetic gets there sooner without the code."""
    m: tl.constexpr = element[0]
    bias: tl.constexpr = element[1]
    if element[4]:
        return decode(encode(v, element), element)
    bits = tl.minimum(as_bits(v) & 0x7FFFFFFF, (element[2] << (23 - m)) + ((127 - bias) << 23))
    # Its last place is the step between codes of this size.
    anchor = as_float(tl.maximum(bits & 0x7F800000, (128 - bias) << 23) + ((23 - m) << 23))
    magnitude = as_bits(as_float(bits) + anchor - anchor)
    return tl.where(is_nan(v), v, as_float(magnitude | (as_bits(v) >> 31 << 31)))


@triton.jit
def payload(x: tl.tensor, scales: tl.tensor, element: tl.constexpr, target: tl.tensor) -> tl.tensor:
    """The codes of `x`, or, if `target` points to bf16, the values that dequantizing them would give."""
    v = x * e8m0_values(tl.where(scales == 255, 255, 254 - scales))
    if target.dtype.element_ty == tl.bfloat16:
        result = narrowed(rounded(v, element) * e8m0_values(scales), tl.bfloat16, element[4])
    else:
        result = encode(v, element)
    return result


@triton.jit
def scale_offset(layout: tl.tuple, line: tl.tensor, block: tl.tensor) -> tl.tensor:
    """`layout` holds the fields of a ScaleLayout."""
    lines = (line >> 7) * layout[0] + (line >> 5 & 3) * layout[1] + (line & 31) * layout[2]
    return lines + (block >> 2) * layout[3] + (block & 3) * layout[4]


@triton.jit
def tile_origin(
    rows: tl.tensor, columns: tl.tensor, height: tl.constexpr, width: tl.constexpr, group: tl.constexpr
) -> tl.tuple:
    """This program's first row and column, in 64 bits. Grids are flat, as only their first axis is long."""
    band = group * tl.cdiv(columns, width)
    first, place = tl.program_id(0) // band * group, tl.program_id(0) % band
    down = 1 if group == 1 else tl.minimum(tl.cdiv(rows, height) - first, group)
    return (first + place % down).to(tl.int64) * height, (place // down).to(tl.int64) * width
