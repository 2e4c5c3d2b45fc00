"""Traced arithmetic on element codes and scale bytes, in 32-bit lanes. It is exact for every input."""

from blockscale.formats.microscaling import E4M3, E8M0_NAN, FLOAT32_MAX, MicroFormat, Minifloat
from blockscale.simd.vector import F32, I32, INFINITY, Vec, bitcast, clamp, convert, minimum, splat, where

NAN = float("nan")


def magnitude_codes(magnitude: Vec, element: Minifloat) -> Vec:
    """Rounds to nearest even, and saturates."""
    m, bias = element.mantissa_bits, element.bias
    magnitude = minimum(magnitude, element.largest)
    bits, dropped = bitcast(magnitude, I32), 23 - m
    normal = (bits + ((bits >> dropped) & 1) + (2 ** (dropped - 1) - 1 - ((127 - bias) << 23))) >> dropped
    anchor = splat(2.0 ** (24 - bias - m), F32, magnitude.lanes)  # its last place is the least subnormal
    subnormal = bitcast(magnitude + anchor, I32) - bitcast(anchor, I32)
    return where(magnitude < 2.0 ** (1 - bias), subnormal, normal)


def element_codes(v: Vec, fmt: MicroFormat) -> Vec:
    bits = fmt.element.bits
    sign = (bitcast(v, I32) >> (32 - bits)) & 2 ** (bits - 1)
    return where(v != v, fmt.nan_code, magnitude_codes(abs(v), fmt.element) | sign)


def element_values(codes: Vec, element: Minifloat) -> Vec:
    m, bias, sign_bit = element.mantissa_bits, element.bias, 2 ** (element.bits - 1)
    magnitude = codes & (sign_bit - 1)
    normal = bitcast((magnitude << (23 - m)) + ((127 - bias) << 23), F32)
    value = where(magnitude < 2**m, convert(magnitude, F32) * 2.0 ** (1 - bias - m), normal)
    value = where(magnitude > element.largest_code, NAN, value)
    if element.has_infinity:
        value = where(magnitude == element.largest_code + 1, INFINITY, value)
    return where((codes & sign_bit) != 0, -value, value)


def scale_bytes(largest: Vec, fmt: MicroFormat, rule: tuple[Vec, ...]) -> Vec:
    """`rule` holds the fields of a ScaleRule."""
    factor, carry, headroom, _ = rule
    target = largest * factor
    if fmt.tensor_scale:
        return magnitude_codes(target, E4M3)
    exponent = clamp(((bitcast(target, I32) + carry) >> 23) - headroom, 0, E8M0_NAN - 1)
    scales = where(largest == INFINITY, E8M0_NAN - 1, where(target <= 2.0**-127, 0, exponent))
    return where(largest != largest, E8M0_NAN, scales) if fmt.nan_spoils_block else scales


def reciprocals(scales: Vec, fmt: MicroFormat, unit: Vec | float) -> Vec:
    """What the values of a block are multiplied by before they are rounded."""
    if fmt.tensor_scale:
        return minimum(1.0 / (element_values(scales, E4M3) * unit), FLOAT32_MAX)
    power = where(scales == E8M0_NAN - 1, 2.0**-127, bitcast((E8M0_NAN - 1 - scales) << 23, F32))
    return where(scales == E8M0_NAN, NAN, power)
