"""Move ROCm blocks into stock types without changing a value.

Every ROCm value is a whole number of 2^-10, so this is integer arithmetic. A scale holds a group
exactly only if it divides all its values; their greatest common divisor leaves the smallest levels,
so if those do not fit a type, nothing does.
"""

import numpy as np

from blockscale.formats import F16, MXFP4, NVFP4, Q4_0, Q4_1, Q5_0, Q5_1, Q6_K, Q8_0, Format
from blockscale.formats.fp4 import LEVELS as FP4_LEVELS
from blockscale.formats.fp4 import Fp4Format
from blockscale.formats.rocm import RocmFormat
from blockscale.formats.uniform import UniformFormat

UNIT = np.float32(2.0**-10)
# Smallest first. Q4_0 precedes NVFP4, its equal in size, because more runtimes have it.
TARGETS: tuple[Format, ...] = (MXFP4, Q4_0, NVFP4, Q4_1, Q5_0, Q5_1, Q6_K, Q8_0, F16)

_FP4_MAGNITUDES = FP4_LEVELS[:8]
_FP4_CODES = np.zeros(256, np.uint8)  # by level, negative ones from the end
_FP4_CODES[list(FP4_LEVELS)] = [FP4_LEVELS.index(level) for level in FP4_LEVELS]


def always_fits(source: RocmFormat, target: Format) -> bool:
    """Whether `target` holds any data of this type, so that none need be read to find out."""
    if isinstance(target, UniformFormat):
        in_range = -target.half <= min(source.levels) and source.top < target.half
        return in_range and source.group_size == target.group_size
    if target == NVFP4:  # it has the same scales
        return set(source.levels) <= set(FP4_LEVELS)
    # The longest product of a level and a scale is 127 * 15, which is within F16's 11 bits.
    return target == F16


def repack(data: np.ndarray, source: RocmFormat, target: Format) -> np.ndarray | None:
    """[rows, row bytes] of `source` as rows of `target`; None unless every value stays as it is."""
    levels, scales, _ = source.split(source.blocks(data))
    steps = (scales / UNIT).astype(np.int32)
    values = levels.reshape(-1, source.group_size) * steps.reshape(-1, 1)
    blocks: np.ndarray | None
    if isinstance(target, Fp4Format):
        blocks = _as_fp4(values, target)
    elif isinstance(target, UniformFormat):
        blocks = (_as_affine if target.affine else _as_symmetric)(values, target)
    elif target == Q6_K:
        blocks = _as_q6_k(values)
    else:
        blocks = _as_halves(values)
    return None if blocks is None else blocks.view(np.uint8).reshape(len(data), -1)


def _as_halves(units: np.ndarray) -> np.ndarray:
    return (units.astype(np.float32) * UNIT).astype(np.float16)


def _factor(values: np.ndarray, group_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Each group's smallest levels [groups, group_size] and their step [groups, 1], 0 if all are zero.

    A step divides a ROCm value, so F16 holds it.
    """
    groups = values.reshape(-1, group_size)
    steps = np.gcd.reduce(groups, axis=1, keepdims=True)
    return groups // np.maximum(steps, 1), steps


def _extremes(levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return levels.min(axis=1, keepdims=True), levels.max(axis=1, keepdims=True)


def _within(half: int, *numbers: np.ndarray) -> np.ndarray:
    """Where two's complement, from -half to half - 1, holds them all."""
    return np.logical_and.reduce([(-half <= number) & (number < half) for number in numbers])


def _as_symmetric(values: np.ndarray, target: UniformFormat) -> np.ndarray | None:
    levels, steps = _factor(values, target.block_size)
    low, high = _extremes(levels)
    # The range is lopsided, so a block that reaches +half takes a negative scale.
    signs = np.where(high < target.half, np.int32(1), np.int32(-1))
    if not _within(target.half, low * signs, high * signs).all():
        return None
    bias = 0 if target == Q8_0 else target.half
    return target.from_codes(levels * signs + bias, d=_as_halves(steps * signs))


def _as_affine(values: np.ndarray, target: UniformFormat) -> np.ndarray | None:
    blocks = values.reshape(-1, target.block_size)
    low = blocks.min(axis=1, keepdims=True)
    codes, steps = _factor(blocks - low, target.block_size)
    d = _as_halves(steps)  # it divides differences here, which F16 need not hold
    if codes.max() >= 2**target.bits or (d.astype(np.float64) / UNIT != steps).any():
        return None
    return target.from_codes(codes, d=d, m=_as_halves(low))


def _as_fp4(values: np.ndarray, target: Fp4Format) -> np.ndarray | None:
    """The levels are uneven and the scales few, so try each multiple of a group's smallest levels."""
    levels, steps = _factor(values, target.group_size)
    magnitudes = np.abs(levels)
    if magnitudes.max() > max(FP4_LEVELS):
        return None
    used = np.bitwise_or.reduce(1 << magnitudes, axis=1, keepdims=True)  # a bit per magnitude
    table = target.scale_values[: target.last_scale + 1].astype(np.float64) / UNIT
    multiples, scales = (steps == 0).astype(np.int32), np.zeros_like(steps)
    for multiple in _FP4_MAGNITUDES[1:]:
        allowed = sum(1 << (level // multiple) for level in _FP4_MAGNITUDES if level % multiple == 0)
        scale = np.searchsorted(table, steps / multiple).clip(max=target.last_scale)
        fits = (multiples == 0) & (used & ~allowed == 0) & (table[scale] * multiple == steps)
        multiples[fits], scales[fits] = multiple, scale[fits]
        if multiples.all():
            return target.from_codes(_FP4_CODES[levels * multiples].reshape(-1, target.block_size), scales)
    return None


def _as_q6_k(values: np.ndarray) -> np.ndarray | None:
    """A block's d is the common divisor of its groups' steps, and each group's scale is its step over d."""
    levels, steps = _factor(values, Q6_K.group_size)
    low, high = (extreme.reshape(-1, Q6_K.groups) for extreme in _extremes(levels))
    ratios, d = _factor(steps, Q6_K.groups)
    multiples = _level_multiples(ratios, low, high)
    # A scale can be -128 but not +128, so some blocks fit only under a negative d.
    flip = ~multiples.all(axis=1)
    ratios[flip], d[flip] = -ratios[flip], -d[flip]
    multiples[flip] = _level_multiples(ratios[flip], low[flip], high[flip])
    if not multiples.all():
        return None
    codes = (levels * multiples.reshape(-1, 1) + 32).reshape(-1, Q6_K.block_size)
    return Q6_K.from_codes(codes, ratios // multiples, _as_halves(d))


def _level_multiples(ratios: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """A factor to move from each group's scale into its levels so that both fit Q6_K, or 0 if none does."""
    multiples = np.zeros_like(ratios)
    for size in range(1, 33):
        for multiple in (size, -size):
            fits = (ratios % size == 0) & _within(128, ratios // multiple)
            multiples[(multiples == 0) & fits & _within(32, low * multiple, high * multiple)] = multiple
            if multiples.all():
                return multiples
    return multiples
