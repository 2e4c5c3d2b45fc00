"""Traced arithmetic that the ROCm types share with MXFP4 and NVFP4."""

from blockscale.formats.rocm import LAST_SCALE
from blockscale.simd.vector import (
    F32,
    I32,
    ROUNDER,
    Vec,
    bitcast,
    building,
    clamp,
    convert,
    minimum,
    multiply_add,
    traced,
    where,
)

_JUST_UNDER_ONE = 1 - 2.0**-24


@traced
def halved_e4m3(e: Vec) -> Vec:
    """The value of scale bytes 0..126."""
    return where(e < 8, convert(e, F32) * 2.0**-10, bitcast((e << 20) + (119 << 23), F32))


def round_on_widening_grid(t: Vec, knee: int) -> Vec:
    """Round 0 ≤ t ≤ 4 * knee to an integer up to `knee`, and to an even one above. Ties go down.

    Float32 steps by 1 below 2^24 and by 2 above, and `anchor` crosses 2^24 at the knee. Shrinking t by
    less than one last place settles a tie and moves nothing else.
    """
    anchor = multiply_add(t, 2.0**22 / knee, ROUNDER)
    if building.isa.has_fma:
        return anchor - multiply_add(t, -_JUST_UNDER_ONE, anchor)
    return anchor - (anchor - bitcast(bitcast(t * _JUST_UNDER_ONE, I32) | 1, F32))


@traced
def nearest_halved_e4m3(ideal: Vec) -> Vec:
    """The scale byte, from 1 up. Ties go to the lower."""
    bounded = minimum(ideal, 256.0)
    normal = ((bitcast(bounded, I32) + (2**19 - 1)) >> 20) - 119 * 8
    subnormal = convert(round_on_widening_grid(minimum(bounded * 2.0**10, 8.0), 16), I32)
    return clamp(where(bounded < 2.0**-7, subnormal, normal), 1, LAST_SCALE)
