"""The codec of Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0."""

from collections.abc import Callable

from blockscale.formats.fitting import WEIGHTED_TRIALS
from blockscale.formats.uniform import UniformFormat
from blockscale.kernels.codecs.family import Codec, weigh
from blockscale.kernels.codecs.fitting import extent, fit_affine, fit_symmetric, peak
from blockscale.kernels.codecs.tile import Tile, quad_of
from blockscale.simd.vector import (
    I32,
    Ptr,
    Vec,
    compiled,
    convert,
    minimum,
    reciprocal,
    round_away,
    splat,
    stack,
    traced,
    where,
)


@traced
def _truncate(v: Vec) -> Vec:
    return convert(where(abs(v) < 2.0**31, v, 0.0), I32)


class FamilyCodec(Codec[UniformFormat]):
    def quad(self, tile: Tile, quad: int) -> Vec:
        if self.fmt.bits == 8:
            return tile["codes", quad] ^ 0x80808080
        low = tile.plane("codes", 4, 16, quad)
        return low if self.fmt.bits == 4 else low | (tile.stream("high", 1, quad) << 4)

    def scale(self, tile: Tile, group: int) -> tuple[Vec, Vec | None]:
        return tile["d", 0], tile["m", 0] if self.fmt.affine else None

    def encoder(self, weighted: bool, search: bool) -> Callable[..., None]:
        fmt = self.fmt
        is_byte, affine, half, top = fmt.bits == 8, fmt.affine, fmt.half, 2**fmt.bits - 1
        trials = tuple(WEIGHTED_TRIALS)

        @traced
        def pack(start: Ptr, codes: Ptr, d: Vec, m: Vec) -> None:
            tile = Tile(fmt, start)
            tile["d", 0] = d
            if affine:
                tile["m", 0] = m
            if fmt.bits == 5:
                tile.put_stream("high", 1, [(codes[i] >> 4) & 1 for i in range(32)])
            tile.put_planes("codes", 8 if is_byte else 4, 16, [quad_of(codes + i) for i in range(0, 32, 4)])

        @compiled
        def encode_weighted(x: Ptr, importance: Ptr, variance: Vec, tile: Ptr) -> None:
            w, codes = stack(32), stack(32, I32)
            weigh(x, importance, variance, 32, w)
            if affine:
                d, m = fit_affine(x, w, 32, top, trials, codes)
            else:
                d, m = fit_symmetric(x, w, 32, half, codes), splat(0.0)
            pack(tile, codes, d, m)

        @compiled
        def encode(x: Ptr, importance: Ptr, variance: Vec, tile: Ptr) -> None:
            codes = stack(32, I32)
            if affine:
                m, high = extent(x, 32)
                d = (high - m) / top
            else:
                m, d = splat(0.0), abs(peak(x, 32)) / 127 if is_byte else peak(x, 32) / -half
            inverse = reciprocal(d)
            for i in range(32):
                if is_byte:
                    codes[i] = _truncate(round_away(x[i] * inverse)) & 0xFF
                else:
                    t = (x[i] - m) * inverse + 0.5 if affine else x[i] * inverse + (half + 0.5)
                    codes[i] = minimum(_truncate(t), top) & 0xFF
            pack(tile, codes, d, m)

        return encode_weighted if weighted else encode
