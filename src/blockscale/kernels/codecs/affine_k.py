"""The codec of Q4_K and Q5_K."""

from collections.abc import Callable

from blockscale.formats.fitting import WEIGHTED_TRIALS
from blockscale.formats.kquants import AffineKFormat
from blockscale.kernels.codecs.family import Codec, weigh
from blockscale.kernels.codecs.fitting import fit_affine, fit_positive, highest, round_even
from blockscale.kernels.codecs.tile import Tile, quad_of
from blockscale.simd.vector import (
    F16,
    F32,
    I32,
    U32,
    Ptr,
    Vec,
    clamp,
    compiled,
    convert,
    minimum,
    round_to,
    splat,
    sqrt,
    stack,
    traced,
    where,
)


@compiled
def _sum_of_squares(x: Ptr, size: int) -> Vec:
    total = splat(0.0)
    for i in range(size):
        total += x[i] * x[i]
    return total


@compiled
def _round_to_6_bits(values: Ptr, _: Ptr, codes: Ptr) -> Vec:
    high = highest(values, 8)
    gain = where(high > 0, 63.0 / high, 0.0)
    for i in range(8):
        codes[i] = round_even(gain * values[i])
    return high / 63


class FamilyCodec(Codec[AffineKFormat]):
    needs_row_variance = False

    def quad(self, tile: Tile, quad: int) -> Vec:
        low = tile.plane("codes", 4, 32, quad)
        return low if self.fmt.bits == 4 else low | (tile.plane("high", 1, 32, quad) << 4)

    def scale(self, tile: Tile, group: int) -> tuple[Vec, Vec]:
        if group < 4:
            a, b = tile["scales", group] & 63, tile["scales", group + 4] & 63
        else:
            nibbles = tile["scales", group + 4]
            a = (nibbles & 15) | (tile["scales", group - 4] >> 6 << 4)
            b = (nibbles >> 4) | (tile["scales", group] >> 6 << 4)
        return tile["d", 0] * convert(a, F32), -(tile["dmin", 0] * convert(b, F32))

    def encoder(self, weighted: bool, search: bool) -> Callable[..., None]:
        fmt = self.fmt
        top, trials = 2**fmt.bits - 1, tuple(WEIGHTED_TRIALS if weighted else fmt.plain_trials)
        fit_scales = fit_positive if weighted else _round_to_6_bits

        @traced
        def pack(start: Ptr, quads: Ptr, d: Vec, dmin: Vec, a: Ptr, b: Ptr) -> None:
            tile = Tile(fmt, start)
            tile["d", 0], tile["dmin", 0] = d, dmin
            for j in range(4):
                tile["scales", j] = a[j] | (a[j + 4] >> 4 << 6)
                tile["scales", j + 4] = b[j] | (b[j + 4] >> 4 << 6)
                tile["scales", j + 8] = (a[j + 4] & 15) | (b[j + 4] << 4)
            tile.put_planes("codes", 4, 32, [quads[i] for i in range(64)])
            if fmt.bits == 5:
                tile.put_planes("high", 1, 32, [quads[i] >> 4 for i in range(64)])

        @compiled
        def encode(x: Ptr, importance: Ptr, _: Vec, tile: Ptr) -> None:
            w, codes, quads = stack(32), stack(256, I32), stack(64, U32)
            scales, offsets, group_weights, a, b = stack(8), stack(8), stack(8), stack(8, I32), stack(8, I32)
            variance = 2 * _sum_of_squares(x, 256) / 256
            for j in range(8):
                group = x + 32 * j
                if weighted:
                    weigh(group, importance + 32 * j, variance, 32, w)
                    total = splat(0.0)
                    for i in range(32):
                        total += w[i]
                    group_weights[j] = total
                else:
                    rms = sqrt(_sum_of_squares(group, 32) / 32)
                    for i in range(32):
                        w[i] = rms + abs(group[i])
                scales[j], offset = fit_affine(group, w, top, trials, codes + 32 * j)
                offsets[j] = -offset
            d, dmin = fit_scales(scales, group_weights, a), fit_scales(offsets, group_weights, b)
            for j in range(8):
                a[j], b[j] = minimum(a[j] & 0xFF, 63), minimum(b[j] & 0xFF, 63)
                step, shift = round_to(d, F16) * convert(a[j], F32), round_to(dmin, F16) * convert(b[j], F32)
                for i in range(32 * j, 32 * j + 32):
                    refitted = convert(clamp(round_even((x[i] + shift) / step), 0, top), I32)
                    codes[i] = where(step == 0, codes[i], refitted)
            for i in range(64):
                quads[i] = quad_of(codes + 4 * i)
            pack(tile, quads, d, dmin, a, b)

        return encode
