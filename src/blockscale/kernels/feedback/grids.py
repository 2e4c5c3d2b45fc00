"""The values that a format can hold, as the feedback kernel searches them. All methods are traced."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise

from blockscale.formats.rocm import LAST_SCALE
from blockscale.formats.search import Search
from blockscale.kernels.codecs.minifloat import halved_e4m3, nearest_halved_e4m3, round_on_widening_grid
from blockscale.kernels.codecs.nearest import Brackets
from blockscale.simd.vector import (
    F16,
    F32,
    I32,
    ROUNDER,
    Ptr,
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
        brackets = Brackets(levels)
        below, above = brackets.levels(brackets.number(t))
        return where(t + t > below + above, above, below)

    def storable(self, v: Vec, unit: Vec, least: int, move: Vec | float = 0.0) -> Vec:
        """The nearest fp16; or in a block of groups, the nearest multiple of `unit` from `least` up."""
        return unit * clamp(_whole(v / unit) + move, least, self.most) if self.most else round_to(v, F16)

    @abstractmethod
    def candidate(self, number: Vec, table: Ptr, low: Vec, high: Vec, units: Pair) -> Pair:
        """A scale and an offset that the format can store, for a group of this extent."""

    def fill(self, table: Ptr) -> None:
        """With four scalars for each candidate."""
        for i, entry in enumerate(self.search.table.T.ravel().tolist()):
            table[i] = entry


class _MinifloatGrid(Grid):
    """The ROCm types and NVFP4, whose scale is a byte; MXFP4, whose scale is a power of two."""

    def candidate(self, number: Vec, table: Ptr, low: Vec, high: Vec, units: Pair) -> Pair:
        largest, step = maximum(-low, high), number - self.search.below
        if self.search.kind == "e8m0":
            return bitcast(clamp((bitcast(largest, I32) >> 23) - 3 + step, 1, 250) << 23, F32), splat(0.0)
        return halved_e4m3(clamp(nearest_halved_e4m3(largest / self.top) + step, 1, LAST_SCALE)), splat(0.0)


class _SymmetricGrid(Grid):
    def candidate(self, number: Vec, table: Ptr, low: Vec, high: Vec, units: Pair) -> Pair:
        scale = where(high > -low, high, low) / table[4 * number]
        return self.storable(scale, units[0], -self.most), splat(0.0)


class _AffineGrid(Grid):
    def candidate(self, number: Vec, table: Ptr, low: Vec, high: Vec, units: Pair) -> Pair:
        place, shift, scale_move, offset_move = (table[4 * number + i] for i in range(4))
        if self.most:
            low = minimum(low, 0.0)
        scale = self.storable((high - low) / place, units[0], 0, scale_move)
        offset = (high + low) * 0.5 + scale * (shift - self.top / 2)
        if not self.most:
            return scale, round_to(offset, F16)
        return scale, -self.storable(-offset, units[1], 0, offset_move)


class _OddGrid(Grid):
    def candidate(self, number: Vec, table: Ptr, low: Vec, high: Vec, units: Pair) -> Pair:
        half = _whole(maximum(-low, high) / table[4 * number] / units[0] * 0.5 - 0.5) + table[4 * number + 2]
        return units[0] * (clamp(half, 0, self.most // 2) * 2 + 1), splat(0.0)


def grid_for(search: Search) -> Grid:
    kinds: dict[str, type[Grid]] = {"symmetric": _SymmetricGrid, "affine": _AffineGrid, "odd": _OddGrid}
    return kinds.get(search.kind, _MinifloatGrid)(search)
