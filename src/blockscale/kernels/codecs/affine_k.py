"""The codec of Q2_K, Q4_K and Q5_K."""

from collections.abc import Callable

from blockscale.formats.fitting import WEIGHTED_TRIALS
from blockscale.formats.kquants import AffineKFormat
from blockscale.kernels.codecs.family import Codec, weigh
from blockscale.kernels.codecs.fitting import (
    fit_affine,
    fit_positive,
    highest,
    round_even,
    sum_of_squares,
    total,
)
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
    sqrt,
    stack,
    traced,
    where,
)


@compiled
def _multiples(values: Ptr, _: Ptr, size: int, most: int, codes: Ptr) -> Vec:
    high = highest(values, size)
    gain = where(high > 0, most / high, 0.0)
    for i in range(size):
        codes[i] = round_even(gain * values[i])
    return high / most


class FamilyCodec(Codec[AffineKFormat]):
    needs_row_variance = False

    def quad(self, tile: Tile, quad: int) -> Vec:
        low = tile.plane("codes", min(self.fmt.bits, 4), 32, quad)
        return low if self.fmt.bits <= 4 else low | (tile.plane("high", 1, 32, quad) << 4)

    def scale(self, tile: Tile, group: int) -> tuple[Vec, Vec]:
        if self.fmt.scale_bits == 4:
            a, b = tile["scales", group] & 15, tile["scales", group] >> 4
        elif group < 4:
            a, b = tile["scales", group] & 63, tile["scales", group + 4] & 63
        else:
            nibbles = tile["scales", group + 4]
            a = (nibbles & 15) | (tile["scales", group - 4] >> 6 << 4)
            b = (nibbles >> 4) | (tile["scales", group] >> 6 << 4)
        return tile["d", 0] * convert(a, F32), -(tile["dmin", 0] * convert(b, F32))

    def encoder(self, weighted: bool, search: bool) -> Callable[..., None]:
        fmt = self.fmt
        top, trials = 2**fmt.bits - 1, tuple(WEIGHTED_TRIALS if weighted else fmt.plain_trials)
        size, groups, most, factor = fmt.group_size, fmt.groups, 2**fmt.scale_bits - 1, fmt.variance_factor
        fit_scales, is_absolute = fit_positive if weighted else _multiples, fmt.plain_trials.is_absolute

        @traced
        def as_stored(a: Vec, b: Vec) -> tuple[Vec, Vec]:
            if fmt.scale_bits == 4:
                return a & 15, (b | a >> 4) & 15
            return minimum(a & 0xFF, 63), minimum(b & 0xFF, 63)

        @traced
        def pack(start: Ptr, quads: Ptr, d: Vec, dmin: Vec, a: Ptr, b: Ptr) -> None:
            tile = Tile(fmt, start)
            tile["d", 0], tile["dmin", 0] = d, dmin
            if fmt.scale_bits == 4:
                for j in range(groups):
                    tile["scales", j] = a[j] | (b[j] << 4)
            else:
                for j in range(4):
                    tile["scales", j] = a[j] | (a[j + 4] >> 4 << 6)
                    tile["scales", j + 4] = b[j] | (b[j + 4] >> 4 << 6)
                    tile["scales", j + 8] = (a[j + 4] & 15) | (b[j + 4] << 4)
            tile.put_planes("codes", min(fmt.bits, 4), 32, [quads[i] for i in range(64)])
            if fmt.bits == 5:
                tile.put_planes("high", 1, 32, [quads[i] >> 4 for i in range(64)])

        @compiled
        def encode(x: Ptr, importance: Ptr, _: Vec, tile: Ptr) -> None:
            w, codes, quads = stack(size), stack(256, I32), stack(64, U32)
            scales, offsets, sums = stack(groups), stack(groups), stack(groups)
            a, b = stack(groups, I32), stack(groups, I32)
            variance = factor * sum_of_squares(x, 256) / 256
            for j in range(groups):
                group = x + size * j
                if weighted:
                    weigh(group, importance + size * j, variance, size, w)
                    sums[j] = total(w, size)
                else:
                    rms = sqrt(sum_of_squares(group, size) / size)
                    for i in range(size):
                        w[i] = abs(group[i]) if is_absolute else rms + abs(group[i])
                scales[j], offset = fit_affine(group, w, size, top, trials, codes + size * j)
                offsets[j] = -offset
            d, dmin = fit_scales(scales, sums, groups, most, a), fit_scales(offsets, sums, groups, most, b)
            for j in range(groups):
                a[j], b[j] = as_stored(a[j], b[j])
                step, shift = round_to(d, F16) * convert(a[j], F32), round_to(dmin, F16) * convert(b[j], F32)
                for i in range(size * j, size * j + size):
                    refitted = convert(clamp(round_even((x[i] + shift) / step), 0, top), I32)
                    codes[i] = where(step == 0, codes[i], refitted)
            for i in range(64):
                quads[i] = quad_of(codes + 4 * i)
            pack(tile, quads, d, dmin, a, b)

        return encode
