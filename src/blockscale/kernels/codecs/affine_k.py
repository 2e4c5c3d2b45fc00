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
    whole_in,
)
from blockscale.kernels.codecs.tile import Tile, quad_of
from blockscale.simd.vector import (
    F16,
    F32,
    I32,
    U32,
    Element,
    Ptr,
    Vec,
    compiled,
    convert,
    joined,
    minimum,
    native_lanes,
    parted,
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


@traced
def _wide_room(element: Element) -> Ptr:
    return stack(32, element, 2 * native_lanes())


_joined, _halves = traced(lambda *two: joined(two)), traced(lambda wide: parted(wide, 2))


@compiled
def _fit_two(
    x: Ptr, w: Ptr, size: int, top: int, trials: tuple, codes: Ptr, scales: Ptr, shifts: Ptr
) -> None:
    """Two groups side by side, in vectors of two registers."""
    wide_x, wide_w, wide_codes = _wide_room(F32), _wide_room(F32), _wide_room(I32)
    for i in range(size):
        wide_x[i], wide_w[i] = _joined(x[i], x[size + i]), _joined(w[i], w[size + i])
    scale, offset = fit_affine(wide_x, wide_w, size, top, trials, wide_codes)
    scales[0], scales[1] = _halves(scale)
    shifts[0], shifts[1] = _halves(-offset)
    for i in range(size):
        codes[i], codes[size + i] = _halves(wide_codes[i])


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
            w, codes, quads = stack(256), stack(256, I32), stack(64, U32)
            scales, offsets, sums = stack(groups), stack(groups), stack(groups)
            a, b, final = stack(groups, I32), stack(groups, I32), stack(256, I32)
            variance = factor * sum_of_squares(x, 256) / 256
            for j in range(groups):
                group = x + size * j
                if weighted:
                    weigh(group, importance + size * j, variance, size, w + size * j)
                    sums[j] = total(w + size * j, size)
                else:
                    rms = sqrt(sum_of_squares(group, size) / size)
                    for i in range(size):
                        w[size * j + i] = abs(group[i]) if is_absolute else rms + abs(group[i])
            for j in range(0, groups, 2):
                first = size * j
                _fit_two(x + first, w + first, size, top, trials, codes + first, scales + j, offsets + j)
            d, dmin = fit_scales(scales, sums, groups, most, a), fit_scales(offsets, sums, groups, most, b)
            for j in range(groups):
                a[j], b[j] = as_stored(a[j], b[j])
                step, shift = round_to(d, F16) * convert(a[j], F32), round_to(dmin, F16) * convert(b[j], F32)
                for i in range(size * j, size * j + size):
                    final[i] = where(
                        step == 0, codes[i], convert(whole_in((x[i] + shift) / step, 0, top), I32)
                    )
            for i in range(64):
                quads[i] = quad_of(final + 4 * i)
            pack(tile, quads, d, dmin, a, b)

        return encode
