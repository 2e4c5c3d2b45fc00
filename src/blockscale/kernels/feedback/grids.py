"""The values that a format can hold, as the feedback kernel searches them. All methods are traced."""

from abc import ABC, abstractmethod

from blockscale.formats import BlockFormat
from blockscale.formats.fp4 import Fp4Format
from blockscale.formats.rocm import LAST_SCALE, RocmFormat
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


class Grid(ABC):
    candidates: int

    def __init__(self, fmt: BlockFormat) -> None:
        self.fmt = fmt
        self.low, self.top = max(fmt.level_range[0], -127), fmt.level_range[1]

    def level(self, t: Vec) -> Vec:
        return _whole(clamp(t, self.low, self.top))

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
        self.is_mx = isinstance(fmt, Fp4Format) and fmt.power_of_two_scales
        self.below, self.candidates = (1, 3) if self.is_mx else (1, 4) if self.top > 12 else (5, 14)

    def level(self, t: Vec) -> Vec:
        if self.top > 12:
            return super().level(t)
        if isinstance(self.fmt, RocmFormat) and self.fmt.bits == 2:
            return _with_sign_of(t, where(abs(t) > 2.5, 4.0, 1.0))
        if self.top == 12:
            return _with_sign_of(t, where(abs(t) > 10, 12.0, round_on_widening_grid(minimum(abs(t), 8.0), 4)))
        return _with_sign_of(t, round_on_widening_grid(minimum(abs(t), self.top), 4 if self.top == 10 else 2))

    def candidate(self, number: Vec, low: Vec, high: Vec, units: Pair) -> Pair:
        largest, step = maximum(-low, high), number - self.below
        if self.is_mx:
            return bitcast(clamp((bitcast(largest, I32) >> 23) - 3 + step, 1, 250) << 23, F32), splat(0.0)
        return halved_e4m3(clamp(nearest_halved_e4m3(largest / self.top) + step, 1, LAST_SCALE)), splat(0.0)


class _SymmetricGrid(Grid):
    """The scale's sign puts the group's extreme value on the side that has one more level."""

    candidates = 12

    def units(self, low: Vec, high: Vec) -> Pair:
        return maximum(-low, high) * (_HEADROOM / -self.low / 127), splat(0.0)

    def candidate(self, number: Vec, low: Vec, high: Vec, units: Pair) -> Pair:
        scale = where(high > -low, high, low) / (self.low + 1.25 - splat(number) * 0.25)
        if self.fmt.groups == 1:
            return round_to(scale, F16), splat(0.0)
        return units[0] * _whole(clamp(scale / units[0], -127, 127)), splat(0.0)


class _AffineGrid(Grid):
    candidates = 15  # five widths, each at three places

    def units(self, low: Vec, high: Vec) -> Pair:
        low = minimum(low, 0.0)
        return (high - low) * (_HEADROOM / self.top / 63), low * (-_HEADROOM / 63)

    def candidate(self, number: Vec, low: Vec, high: Vec, units: Pair) -> Pair:
        if self.fmt.groups > 1:
            low = minimum(low, 0.0)
        scale = (high - low) / (self.top - 0.5 + splat(number // 3) * 0.5)
        scale = (
            round_to(scale, F16)
            if self.fmt.groups == 1
            else units[0] * _whole(clamp(scale / units[0], 0, 63))
        )
        offset = (high + low) * 0.5 + scale * (splat(number % 3) * 0.25 - 0.25 - self.top / 2)
        if self.fmt.groups == 1:
            return scale, round_to(offset, F16)
        return scale, -(units[1] * _whole(clamp(-offset / units[1], 0, 63)))


def grid_for(fmt: BlockFormat) -> Grid:
    if isinstance(fmt, RocmFormat | Fp4Format):
        return _MinifloatGrid(fmt)
    return _AffineGrid(fmt) if fmt.has_offsets else _SymmetricGrid(fmt)
