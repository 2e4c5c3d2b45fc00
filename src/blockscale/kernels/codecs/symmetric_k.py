"""The codec of Q3_K and Q6_K."""

from collections.abc import Callable

from blockscale.formats.kquants import SymmetricKFormat
from blockscale.kernels.codecs.family import Codec, weigh
from blockscale.kernels.codecs.fitting import (
    NEGLIGIBLE,
    fit_by_descent,
    fit_symmetric,
    peak,
    round_even,
    sum_of_squares,
    total,
    whole_in,
)
from blockscale.kernels.codecs.tile import Tile, quad_of, union
from blockscale.simd.vector import (
    F16,
    F32,
    I32,
    U32,
    Ptr,
    Vec,
    any_lane,
    clamp,
    compiled,
    convert,
    minimum,
    round_to,
    splat,
    stack,
    traced,
    where,
)


@traced
def _as_byte(whole: Vec) -> Vec:
    return convert(whole, I32) << 24 >> 24


@compiled
def _fit_three_bits(x: Ptr, _: Ptr, codes: Ptr, c: Ptr) -> Vec:
    scales = stack(16)
    fit_by_descent(x, 16, 16, 4, scales, codes)
    extreme = peak(scales, 16)
    gain = -32.0 / extreme
    for j in range(16):
        c[j] = where(extreme == 0, -32, clamp(_as_byte(round_even(gain * scales[j])), -32, 31))
    return where(extreme == 0, 0.0, 1.0 / gain)


@compiled
def _fit_three_bits_weighted(x: Ptr, importance: Ptr, codes: Ptr, c: Ptr) -> Vec:
    w, scales, sums = stack(16), stack(16), stack(16)
    variance = 2 * sum_of_squares(x, 256) / 256
    for j in range(16):
        weigh(x + 16 * j, importance + 16 * j, variance, 16, w)
        scales[j], sums[j] = fit_symmetric(x + 16 * j, w, 16, 4, codes + 16 * j), total(w, 16)
    d = fit_symmetric(scales, sums, 16, 32, c)
    for j in range(16):
        c[j] -= 32
    return d


def _six_bit_fitter(weighted: bool) -> Callable[..., Vec]:
    @compiled
    def fit(x: Ptr, importance: Ptr, codes: Ptr, c: Ptr) -> Vec:
        w, scales = stack(16), stack(16)
        for j in range(16):
            group = x + 16 * j
            for i in range(16):
                w[i] = splat(importance[16 * j + i]) if weighted else group[i] * group[i]
            scales[j] = fit_symmetric(group, w, 16, 32, codes + 16 * j)
        extreme = peak(scales, 16)
        empty, gain = abs(extreme) < NEGLIGIBLE, -128.0 / extreme
        for j in range(16):
            c[j] = where(empty, 0, _as_byte(minimum(round_even(gain * scales[j]), 127)))
        if any_lane(empty):
            for i in range(256):
                codes[i] = where(empty, 0, codes[i])
        return where(empty, 0.0, 1.0 / gain)

    return fit


class FamilyCodec(Codec[SymmetricKFormat]):
    needs_row_variance = False

    def quad(self, tile: Tile, quad: int) -> Vec:
        low, high = self.fmt.low_bits, self.fmt.bits - self.fmt.low_bits
        return tile.plane("codes", low, 16 * low, quad) | (tile.plane("high", high, 32, quad) << low)

    def scale(self, tile: Tile, group: int) -> tuple[Vec, None]:
        if self.fmt.scale_bits == 8:
            c = tile["scales", group]
        else:
            low, high = (
                tile["scales", group % 8] >> group // 8 * 4,
                tile["scales", 8 + group % 4] >> group // 4 * 2,
            )
            c = ((low & 15) | (high & 3) << 4) - 32
        return tile["d", 0] * convert(c, F32), None

    def encoder(self, weighted: bool, search: bool) -> Callable[..., None]:
        fmt, half, low = self.fmt, self.fmt.zero_point, self.fmt.low_bits
        fit = (
            _six_bit_fitter(weighted)
            if fmt.bits == 6
            else _fit_three_bits_weighted
            if weighted
            else _fit_three_bits
        )

        @traced
        def pack(start: Ptr, quads: Ptr, d: Vec, c: Ptr) -> None:
            tile, scales = Tile(fmt, start), [c[j] for j in range(16)]
            if fmt.scale_bits == 6:
                six = [own + 32 for own in scales]
                scales = [(six[j] & 15) | six[j + 8] << 4 for j in range(8)]
                scales += [union([six[j + 4 * k] >> 4 << 2 * k for k in range(4)]) for j in range(4)]
            tile["d", 0] = d
            for j, byte in enumerate(scales):
                tile["scales", j] = byte
            tile.put_planes("codes", low, 16 * low, [quads[i] for i in range(64)])
            tile.put_planes("high", fmt.bits - low, 32, [quads[i] >> low for i in range(64)])

        @compiled
        def encode(x: Ptr, importance: Ptr, _: Vec, tile: Ptr) -> None:
            codes, final, quads, c = stack(256, I32), stack(256, I32), stack(64, U32), stack(16, I32)
            d = fit(x, importance, codes, c)
            for j in range(16):
                step = round_to(d, F16) * convert(c[j], F32)
                for i in range(16 * j, 16 * j + 16):
                    refitted = convert(whole_in(x[i] / step, -half, half - 1), I32) + half
                    final[i] = where(step == 0, codes[i], refitted)
            for i in range(64):
                quads[i] = quad_of(final + 4 * i)
            pack(tile, quads, d, c)

        return encode
