"""The codec of MXFP4 and NVFP4."""

from collections.abc import Callable

from blockscale.formats.fp4 import LEVELS, Fp4Format
from blockscale.kernels.codecs.family import Codec, weigh
from blockscale.kernels.codecs.fitting import peak
from blockscale.kernels.codecs.minifloat import halved_e4m3, round_on_widening_grid
from blockscale.kernels.codecs.tile import Tile, quad_of
from blockscale.simd.vector import (
    F32,
    I32,
    U8,
    U32,
    Ptr,
    Vec,
    bitcast,
    clamp,
    compiled,
    convert,
    lookup,
    maximum,
    minimum,
    splat,
    stack,
    traced,
    where,
)


@traced
def _code(x: Vec, scale: Vec) -> Vec:
    """The first of the nearest levels, by llama.cpp's own rounded distances."""
    index, least = splat(0, I32), abs(x)
    for candidate, level in enumerate(LEVELS[1:8], start=1):
        distance = abs(scale * level - abs(x))
        index, least = where(distance < least, candidate, index), minimum(distance, least)
    return where((x < 0) & (index > 0), index + 8, index)


@traced
def _level(t: Vec) -> Vec:
    return where(t > 10, 12.0, round_on_widening_grid(minimum(t, 8.0), 4))


class FamilyCodec(Codec[Fp4Format]):
    def quad(self, tile: Tile, quad: int) -> Vec:
        codes = bitcast(tile.plane("codes", 4, self.fmt.group_size // 2, quad), U8)
        return bitcast(lookup([level + self.fmt.zero_point for level in LEVELS], codes), U32)

    def scale(self, tile: Tile, group: int) -> tuple[Vec, None]:
        return self._scale_value(tile["scales", group]), None

    def invalid(self, tile: Tile) -> Vec:
        return (tile["scales", 0] == 255) & self.fmt.power_of_two_scales

    def _scale_value(self, e: Vec) -> Vec:
        if self.fmt.power_of_two_scales:
            return bitcast(where(e < 2, (e + 1) << 21, (e - 1) << 23), F32)
        return where((e & 127) == 127, 0.0, halved_e4m3(e & 127))

    def _plain_scale(self, largest: Vec) -> Vec:
        last = self.fmt.last_scale
        if self.fmt.power_of_two_scales:
            # Just under 2^k, log2 is k less a little; the question is whether float32 keeps that little.
            bits = bitcast(largest, I32)
            k = convert((bits >> 23) - 126, F32)
            little = (1.0 - bitcast((bits & 0x7FFFFF) | (126 << 23), F32)) * 1.4426950408889634
            return clamp(convert(where(k - little == k, k, k - 1), I32) + 125, 0, last)
        ideal = minimum(largest / 6, 448.0)
        nearest = ((bitcast(ideal, I32) + 2**19) >> 20) - 960
        subnormal = minimum(convert(ideal * 512 + 0.5, I32), 7)
        return where(ideal < 2.0**-6, subnormal, where(nearest >= 120, last, nearest))

    def encoder(self, weighted: bool, search: bool) -> Callable[..., None]:
        fmt = self.fmt
        block_size, size, groups = fmt.block_size, fmt.group_size, fmt.groups
        last, below, above = fmt.last_scale, fmt.search_below, fmt.search_above
        value_of, plain_scale = traced(self._scale_value), traced(self._plain_scale)

        @traced
        def pack(start: Ptr, codes: Ptr, scales: Ptr) -> None:
            tile = Tile(fmt, start)
            tile.put_planes("codes", 4, size // 2, [quad_of(codes + i) for i in range(0, block_size, 4)])
            for group in range(groups):
                tile["scales", group] = scales[group]

        @compiled
        def error_of(x: Ptr, w: Ptr, e: Vec) -> Vec:
            scale, total = value_of(e), splat(0.0)
            inverse = 1.0 / scale
            for i in range(size):
                miss = _level(abs(x[i]) * inverse) * scale - abs(x[i])
                total += w[i] * miss * miss if weighted else miss * miss
            return total

        @compiled
        def search_scale(x: Ptr, importance: Ptr, variance: Vec, start: Vec) -> Vec:
            w = stack(size)
            if weighted:
                weigh(x, importance, variance, size, w)
            best = maximum(start, 1)
            least = error_of(x, w, best)
            for step in range(-below, above + 1):
                if step != 0:
                    e = clamp(start + step, 1, last)
                    error = error_of(x, w, e)
                    best, least = where(error < least, e, best), minimum(error, least)
            return best

        @compiled
        def encode(x: Ptr, importance: Ptr, variance: Vec, tile: Ptr) -> None:
            codes, scales = stack(block_size, I32), stack(groups, I32)
            for group in range(groups):
                first = group * size
                largest = abs(peak(x + first, size))
                e = plain_scale(largest)
                if search:
                    e = where(largest > 0, search_scale(x + first, importance + first, variance, e), 0)
                scale = value_of(e)
                for i in range(first, first + size):
                    codes[i] = _code(x[i], scale)
                scales[group] = e
            pack(tile, codes, scales)

        return encode
