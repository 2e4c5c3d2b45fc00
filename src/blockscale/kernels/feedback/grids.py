"""The values that a format can hold, as the feedback kernel searches them. All methods are traced."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise

from blockscale.formats import BlockFormat
from blockscale.formats.rocm import LAST_SCALE
from blockscale.kernels.codecs.minifloat import halved_e4m3, nearest_halved_e4m3, round_on_widening_grid
from blockscale.simd.vector import (
    F16,
    F32,
    I32,
    ROUNDER,
    Vec,
    bitcast,
    clamp,
    maximum,
    minimum,
    round_to,
    splat,
    where,
)

Pair = tuple[Vec, Vec]
_HEADROOM = 1.15  # of a K block's units: feedback and the search move its groups' scales


def _whole(v: Vec) -> Vec:
    return v + ROUNDER - ROUNDER


def _with_sign_of(t: Vec, magnitude: Vec) -> Vec:
    return bitcast(bitcast(magnitude, I32) | (bitcast(t, I32) & -(2**31)), F32)


def _nearest(t: Vec, levels: Sequence[int], start: Vec | None = None) -> Vec:
    """Ties go down. `start` stands for all up to the first level."""
    result = splat(float(levels[0])) if start is None else start
    for below, above in pairwise(levels):
        result = where(t > (below + above) / 2, float(above), result)
    return result


def _nearest_magnitude(t: Vec, levels: Sequence[int]) -> Vec:
    """Levels that step by 1 up to a knee, and then by 2, take no comparisons."""
    for knee in (4, 2):
        widening = (*range(knee), *range(knee, 4 * knee + 1, 2))
        count = max(n for n in range(len(levels) + 1) if tuple(levels[:n]) == widening[:n])
        if count > knee:
            stepped = round_on_widening_grid(minimum(t, levels[count - 1]), knee)
            return _nearest(t, levels[count - 1 :], stepped)
    return _nearest(t, levels)


class Grid(ABC):
    candidates: int

    def __init__(self, fmt: BlockFormat) -> None:
        self.fmt = fmt
        self.low, self.top = max(fmt.level_range[0], -127), fmt.level_range[1]
        # The most units in a group's scale, which is signed unless the group has an offset.
        self.most = (2**fmt.scale_bits >> (not fmt.has_offsets)) - 1
        self.is_even = len(fmt.codebook) == self.top - fmt.level_range[0] + 1

    def level(self, t: Vec) -> Vec:
        levels = self.fmt.codebook
        if self.is_even:
            return _whole(clamp(t, self.low, self.top))
        if all(-level in levels for level in levels):
            return _with_sign_of(t, _nearest_magnitude(abs(t), [level for level in levels if level >= 0]))
        return _nearest(t, levels)

    def storable(self, v: Vec, unit: Vec, least: int) -> Vec:
        """The nearest fp16, or in a K block the nearest multiple of `unit` from `least` up."""
        return unit * _whole(clamp(v / unit, least, self.most)) if self.fmt.scale_bits else round_to(v, F16)

    def units(self, low: Vec, high: Vec) -> Pair:
        """Of which a block's scales and offsets are multiples: the largest of these over its groups."""
        return splat(0.0), splat(0.0)

    @abstractmethod
    def candidate(self, number: Vec, low: Vec, high: Vec, units: Pair) -> Pair:
        """A scale and an offset that the format can store, for a group of this extent."""


class _MinifloatGrid(Grid):
    """The ROCm types and NVFP4, whose scale is a byte; MXFP4, whose scale is a power of two."""

    def __init__(self, fmt: BlockFormat) -> None:
        super().__init__(fmt)
        self.low = -self.top  # not FP6's -32, which the CPU product of some forks reads as 0
        self.is_mx = fmt.scale_type == "e8m0"
        self.below, self.candidates = (1, 3) if self.is_mx else (1, 6) if self.is_even else (5, 14)

    def candidate(self, number: Vec, low: Vec, high: Vec, units: Pair) -> Pair:
        largest, step = maximum(-low, high), number - self.below
        if self.is_mx:
            return bitcast(clamp((bitcast(largest, I32) >> 23) - 3 + step, 1, 250) << 23, F32), splat(0.0)
        return halved_e4m3(clamp(nearest_halved_e4m3(largest / self.top) + step, 1, LAST_SCALE)), splat(0.0)


class _SymmetricGrid(Grid):
    """The scale's sign puts the group's extreme value on the side that has one more level."""

    candidates = 12

    def units(self, low: Vec, high: Vec) -> Pair:
        return maximum(-low, high) * (_HEADROOM / -self.low / self.most), splat(0.0)

    def candidate(self, number: Vec, low: Vec, high: Vec, units: Pair) -> Pair:
        scale = where(high > -low, high, low) / (self.low + 1.25 - splat(number) * 0.25)
        return self.storable(scale, units[0], -self.most), splat(0.0)


class _AffineGrid(Grid):
    candidates = 15  # five widths, each at three places

    def units(self, low: Vec, high: Vec) -> Pair:
        low = minimum(low, 0.0)
        return (high - low) * (_HEADROOM / self.top / self.most), low * (-_HEADROOM / self.most)

    def candidate(self, number: Vec, low: Vec, high: Vec, units: Pair) -> Pair:
        if self.fmt.scale_bits:
            low = minimum(low, 0.0)
        scale = self.storable((high - low) / (self.top - 0.5 + splat(number // 3) * 0.5), units[0], 0)
        offset = (high + low) * 0.5 + scale * (splat(number % 3) * 0.25 - 0.25 - self.top / 2)
        if not self.fmt.scale_bits:
            return scale, round_to(offset, F16)
        return scale, -self.storable(-offset, units[1], 0)


def grid_for(fmt: BlockFormat) -> Grid:
    if fmt.scale_type != "float16":
        return _MinifloatGrid(fmt)
    return _AffineGrid(fmt) if fmt.has_offsets else _SymmetricGrid(fmt)
