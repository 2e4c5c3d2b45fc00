"""The values that a format can hold, as the feedback kernel searches them. All methods are traced."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise

from blockscale.formats.rocm import LAST_SCALE
from blockscale.formats.search import HEADROOM, Search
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
    def __init__(self, search: Search) -> None:
        self.search, self.low, self.top, self.most = search, search.low, search.top, search.most

    def level(self, t: Vec) -> Vec:
        levels = self.search.levels
        if not levels:
            return _whole(clamp(t, self.low, self.top))
        if self.search.is_mirrored:
            return _with_sign_of(t, _nearest_magnitude(abs(t), levels))
        return _nearest(t, levels)

    def storable(self, v: Vec, unit: Vec, least: int) -> Vec:
        """The nearest fp16, or in a K block the nearest multiple of `unit` from `least` up."""
        return unit * _whole(clamp(v / unit, least, self.most)) if self.most else round_to(v, F16)

    def units(self, low: Vec, high: Vec) -> Pair:
        """Of which a block's scales and offsets are multiples: the largest of these over its groups."""
        return splat(0.0), splat(0.0)

    @abstractmethod
    def candidate(self, number: Vec, low: Vec, high: Vec, units: Pair) -> Pair:
        """A scale and an offset that the format can store, for a group of this extent."""


class _MinifloatGrid(Grid):
    """The ROCm types and NVFP4, whose scale is a byte; MXFP4, whose scale is a power of two."""

    def candidate(self, number: Vec, low: Vec, high: Vec, units: Pair) -> Pair:
        largest, step = maximum(-low, high), number - self.search.below
        if self.search.kind == "e8m0":
            return bitcast(clamp((bitcast(largest, I32) >> 23) - 3 + step, 1, 250) << 23, F32), splat(0.0)
        return halved_e4m3(clamp(nearest_halved_e4m3(largest / self.top) + step, 1, LAST_SCALE)), splat(0.0)


class _SymmetricGrid(Grid):
    def units(self, low: Vec, high: Vec) -> Pair:
        return maximum(-low, high) * (HEADROOM / -self.low / self.most), splat(0.0)

    def candidate(self, number: Vec, low: Vec, high: Vec, units: Pair) -> Pair:
        scale = where(high > -low, high, low) / (self.low + 1.25 - splat(number) * 0.25)
        return self.storable(scale, units[0], -self.most), splat(0.0)


class _AffineGrid(Grid):
    def units(self, low: Vec, high: Vec) -> Pair:
        low = minimum(low, 0.0)
        return (high - low) * (HEADROOM / self.top / self.most), low * (-HEADROOM / self.most)

    def candidate(self, number: Vec, low: Vec, high: Vec, units: Pair) -> Pair:
        if self.most:
            low = minimum(low, 0.0)
        scale = self.storable((high - low) / (self.top - 0.5 + splat(number // 3) * 0.5), units[0], 0)
        offset = (high + low) * 0.5 + scale * (splat(number % 3) * 0.25 - 0.25 - self.top / 2)
        if not self.most:
            return scale, round_to(offset, F16)
        return scale, -self.storable(-offset, units[1], 0)


def grid_for(search: Search) -> Grid:
    return {"symmetric": _SymmetricGrid, "affine": _AffineGrid}.get(search.kind, _MinifloatGrid)(search)
