"""IQ4_NL and IQ4_XS: sixteen levels that lie closer together near 0, for groups of 32."""

from dataclasses import dataclass

import numpy as np

from blockscale.array_api import Array, cast, look_up, namespace
from blockscale.formats.arithmetic import F, block_weights, peak, reciprocal, round_even, total
from blockscale.formats.fitting import NEGLIGIBLE
from blockscale.formats.packing import codes_for, pack_planes, pack_stream, unpack_planes, unpack_stream
from blockscale.formats.record import BlockFormat, Field

LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# A fit first puts a group's extreme value at +127, beyond the last level, and then at each of these.
TRIED_EXTREMES = range(LEVELS[0] - 7, LEVELS[0] + 8)


def _nearest_codes(t: np.ndarray) -> np.ndarray:
    """Ties go up, and NaN to the top."""
    return np.searchsorted(np.add(LEVELS[:-1], LEVELS[1:]) / 2, t, side="right")


def _fit(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    extreme = peak(x)

    def sums(gain: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        levels = np.array(LEVELS, F)[_nearest_codes(gain * x)]
        return total(w * levels * x), total(w * levels * levels)

    p, q = sums(F(1) / (-extreme / F(LEVELS[0])))
    scale = np.where(q > 0, p / q, F(0))
    best = scale * p
    for place in TRIED_EXTREMES:
        p, q = sums(F(place) / extreme)
        better = (q > 0) & (p * p > best * q)
        scale, best = np.where(better, p / q, scale), np.where(better, p / q * p, best)
    return np.where(np.abs(extreme) < NEGLIGIBLE, F(0), scale)


@dataclass(frozen=True)
class Iq4Format(BlockFormat):
    """`d * level`; or in a block of several groups `(d * c) * level`, with a signed c for each."""

    kernels = "iq4"
    level_range, codebook = (LEVELS[0], LEVELS[-1]), LEVELS
    zero_point = 128  # which one flipped bit takes off again

    @property
    def scale_bits(self) -> int:
        return 6 if self.groups > 1 else 0

    def split(self, blocks: Array) -> tuple[Array, Array, None]:
        scales = cast(blocks["d"], "float32")
        if self.scale_bits:
            packed = blocks["scales"]
            scales = scales * ((unpack_stream(packed[:, 2:], 4) | unpack_stream(packed[:, :2], 2) << 4) - 32)
        return look_up(np.array(LEVELS, np.int16), unpack_planes(blocks["codes"], 4, 16)), scales, None

    def from_codes(self, codes: Array, d: Array, c: Array = None) -> Array:
        packed = pack_planes(codes, 4, 16)
        if c is None:
            return self.join(d=d, codes=packed)
        c = cast(c + 32, "uint8")
        scales = namespace(c).hstack([pack_stream(c >> 4, 2), pack_stream(c, 4)])
        return self.join(d=d, scales=scales, codes=packed)

    def assemble(self, levels: Array, scales: Array, offsets: Array, units: Array) -> Array:
        codes, d = codes_for(levels, LEVELS), units[:, :1]
        return (
            self.from_codes(codes, d, (scales / d).round())
            if self.scale_bits
            else self.from_codes(codes, scales)
        )

    def encode_blocks(self, x: np.ndarray, importance: np.ndarray | None, search: bool) -> np.ndarray:
        w = x * x if importance is None else block_weights(x, importance, self.block_size)
        groups = x.reshape(-1, 32)
        d = scales = _fit(groups, w.reshape(-1, 32)).reshape(-1, self.groups)
        c = None
        if self.scale_bits:
            d = -peak(np.where(np.isnan(scales), F(0), scales)) / F(32)
            c = round_even(reciprocal(d) * scales).clip(-32, 31)
            scales = d * c  # not as they will be stored
        codes = _nearest_codes(reciprocal(scales.reshape(-1, 1)) * groups)
        return self.from_codes(codes.reshape(-1, self.block_size), d, c)


_D: Field = "d", "float16", 1

IQ4_NL = Iq4Format("iq4_nl", 20, 32, (_D, ("codes", "uint8", 16)), 32)
IQ4_XS = Iq4Format("iq4_xs", 23, 256, (_D, ("scales", "uint8", 6), ("codes", "uint8", 128)), 32)
