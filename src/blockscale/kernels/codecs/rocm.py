"""The codec of the ROCmFP4 and ROCmFPX types."""

from collections.abc import Callable

from blockscale.formats.rocm import LAST_SCALE, RocmFormat
from blockscale.kernels.codecs.family import Codec
from blockscale.kernels.codecs.minifloat import halved_e4m3, nearest_halved_e4m3
from blockscale.kernels.codecs.rocm_search import KNEES, NO_SCALE, nearest_level, scale_search
from blockscale.kernels.codecs.tile import Tile, quad_of
from blockscale.simd.vector import (
    F16,
    I32,
    INFINITY,
    U8,
    U16,
    U32,
    Ptr,
    Vec,
    bitcast,
    compiled,
    convert,
    is_finite,
    lookup,
    maximum,
    minimum,
    splat,
    sqrt,
    stack,
    traced,
    where,
    widen,
)


class FamilyCodec(Codec[RocmFormat]):
    def __init__(self, fmt: RocmFormat) -> None:
        super().__init__(fmt)
        self.variance_skips_non_finite = fmt.bits != 4
        self.is_linear = fmt.bits > 4

    def quad(self, tile: Tile, quad: int) -> Vec:
        bits = self.fmt.bits
        if bits == 8:
            return tile["codes", quad] ^ 0x80808080
        codes = bitcast(
            tile.plane("codes", 4, 16, quad) if bits == 4 else tile.stream("codes", bits, quad), U8
        )
        if bits == 6:
            return bitcast(where(codes > 31, -codes & 31, codes + 32), U32)
        return bitcast(lookup([level + self.fmt.zero_point for level in self.fmt.levels], codes), U32)

    def scale(self, tile: Tile, group: int) -> tuple[Vec, None]:
        return where(tile["scales", group] > LAST_SCALE, 0.0, self.valid_scale(tile, group)[0]), None

    def valid_scale(self, tile: Tile, group: int) -> tuple[Vec, None]:
        return widen(convert(tile["scales", group], U16) << 7, F16) * 2.0**7, None  # E4M3 is a short fp16

    def invalid(self, tile: Tile) -> Vec:
        return maximum(tile["scales", 0], tile["scales", self.fmt.groups - 1]) > LAST_SCALE

    def _code(self, x: Vec, inverse: Vec) -> Vec:
        bits = self.fmt.bits
        level = convert(
            nearest_level(self.fmt, (x if self.is_linear else abs(x)) * inverse, may_wrap=True), I32
        )
        if bits == 8:
            code = level & 0xFF
        elif bits == 6:
            code = where(level < 0, 32 + (-level & 31), level)
        elif bits == 2:
            code = (2 + (level >> 2)) ^ ((bitcast(x, I32) >> 31) & 3)
        else:
            index = minimum(level, (level + KNEES[bits]) >> 1)
            code = where((x < 0) & (index > 0), index + 2 ** (bits - 1), index)
        return where(is_finite(x) & (inverse > 0), code, 0)

    def encoder(self, weighted: bool, search: bool) -> Callable[..., None]:
        fmt = self.fmt
        size, groups, top, is_linear = fmt.group_size, fmt.groups, fmt.top, self.is_linear
        is_fp4, searches = fmt.bits == 4, fmt.bits != 8 or weighted
        # Without a level 0, only a weight of 0 can leave a non-finite value out of the error.
        uses_weights = weighted or 0 not in fmt.levels
        search_scale = scale_search(fmt, uses_weights)
        code_of = traced(self._code)

        @traced
        def pack(start: Ptr, codes: Ptr, scales: Ptr) -> None:
            tile = Tile(fmt, start)
            if is_fp4:
                tile.put_planes("codes", 4, 16, [quad_of(codes + i) for i in range(0, 32, 4)])
            else:
                tile.put_stream("codes", fmt.bits, [codes[i] for i in range(32)])
            for group in range(groups):
                tile["scales", group] = scales[group]

        @compiled
        def choose_scale(x: Ptr, importance: Ptr, variance: Vec) -> Vec:
            values, w = stack(size), stack(size)
            largest = splat(0.0)
            all_finite = largest == 0
            for i in range(size):
                finite = is_finite(x[i])
                all_finite &= finite
                v = where(finite, x[i], 0.0)
                values[i] = v if is_linear else abs(v)
                largest = maximum(largest, abs(v))
                if weighted:
                    q = splat(importance[i])
                    w[i] = where(finite & (q > 0) & (q < INFINITY), q * sqrt(variance + v * v), 0.0)
                elif uses_weights:
                    w[i] = where(finite, 1.0, 0.0)
            ideal = largest / top
            start = nearest_halved_e4m3(ideal)
            plain = where(ideal == 0, 0, start)
            if not searches:
                return plain
            best, least = search_scale(values, w, largest, start)
            if is_fp4:
                return where(all_finite & (least < INFINITY), best, 0)
            return where(best == NO_SCALE, plain, best)

        @compiled
        def encode(x: Ptr, importance: Ptr, variance: Vec, tile: Ptr) -> None:
            codes, scales = stack(32, I32), stack(groups, I32)
            for group in range(groups):
                first = group * size
                e = choose_scale(x + first, importance + first, variance)
                inverse = where(e > 0, 1.0 / halved_e4m3(e), 0.0)
                for i in range(first, first + size):
                    codes[i] = code_of(x[i], inverse)
                scales[group] = e
            pack(tile, codes, scales)

        return encode
