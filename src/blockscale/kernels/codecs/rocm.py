"""Steps of the ROCmFP4 and ROCmFPX types. The scale search gives the exhaustive result from a few tries."""

from collections.abc import Callable

from blockscale.formats.rocm import LAST_SCALE, RocmFormat
from blockscale.kernels.codecs.minifloat import halved_e4m3, nearest_halved_e4m3, round_on_widening_grid
from blockscale.kernels.codecs.steps import Steps
from blockscale.kernels.codecs.tile import Tile, quad_of
from blockscale.simd.vector import (
    F16,
    F32,
    I32,
    INFINITY,
    U8,
    U16,
    U32,
    Ptr,
    Vec,
    any_lane,
    bitcast,
    building,
    clamp,
    compiled,
    convert,
    is_finite,
    lookup,
    maximum,
    minimum,
    multiply_add,
    round_away,
    splat,
    sqrt,
    stack,
    traced,
    where,
    widen,
)

_KNEES = {3: 2, 4: 4}  # by code width: the level above which levels are two apart
_NO_SCALE = LAST_SCALE + 1


def _wrapped(t: Vec) -> Vec:
    """From 2^31 up, the reference keeps the low 32 bits of an integer."""
    bits = bitcast(t, I32)
    shift = ((bits >> 23) & 0xFF) - 150
    low = where(shift < 32, ((bits & 0x7FFFFF) | 0x800000) << (shift & 31), 0)
    return where(abs(t) < 2.0**31, t, convert(where(bits < 0, -low, low), F32))


class FamilySteps(Steps):
    def __init__(self, fmt: RocmFormat) -> None:
        self.fmt = fmt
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
        e = tile["scales", group]
        if building.isa.name == "avx2":  # with no mask registers, fp16's converter takes fewer steps
            return widen(convert(where(e > LAST_SCALE, 0, e), U16) << 7, F16) * 2.0**7, None
        return where(e > LAST_SCALE, 0.0, halved_e4m3(e)), None

    def invalid(self, tile: Tile) -> Vec:
        return maximum(tile["scales", 0], tile["scales", self.fmt.groups - 1]) > LAST_SCALE

    def _level(self, t: Vec, may_wrap: bool) -> Vec:
        """For the linear types t has a sign; for the others it is a magnitude."""
        fmt = self.fmt
        if self.is_linear:
            return round_away(clamp(_wrapped(t) if may_wrap else t, max(-self.fmt.zero_point, -127), fmt.top))
        if fmt.bits == 2:
            return where(t > 2.5, 4.0, 1.0)
        return round_on_widening_grid(minimum(t, fmt.top), _KNEES[fmt.bits])

    def _code(self, x: Vec, inverse: Vec) -> Vec:
        bits = self.fmt.bits
        level = convert(self._level((x if self.is_linear else abs(x)) * inverse, may_wrap=True), I32)
        if bits == 8:
            code = level & 0xFF
        elif bits == 6:
            code = where(level < 0, 32 + (-level & 31), level)
        elif bits == 2:
            code = (2 + (level >> 2)) ^ ((bitcast(x, I32) >> 31) & 3)
        else:
            index = minimum(level, (level + _KNEES[bits]) >> 1)
            code = where((x < 0) & (index > 0), index + 2 ** (bits - 1), index)
        return where(is_finite(x) & (inverse > 0), code, 0)

    def _error(self, weighted: bool) -> Callable[..., Vec]:
        """Compiled `error(values, w, e, may_wrap)`: a group's error under the scale bytes e."""
        size, is_linear = self.fmt.group_size, self.is_linear

        @traced
        def unrolled(values: Ptr, w: Ptr, scale: Vec) -> Vec:
            inverse, total = 1.0 / scale, splat(0.0)
            for i in range(size):
                total += term(values + i, w + i, scale, inverse, False)
            return total

        @traced
        def term(value: Ptr, w: Ptr, scale: Vec, inverse: Vec, may_wrap: bool) -> Vec:
            miss = multiply_add(-self._level(value[0] * inverse, may_wrap), scale, value[0])  # exact product
            return w[0] * miss * miss if weighted else miss * miss

        @compiled
        def error(values: Ptr, w: Ptr, e: Vec, may_wrap: bool) -> Vec:
            scale = halved_e4m3(e)
            if is_linear and may_wrap:
                total = splat(0.0)
                for i in range(size):
                    total += term(values + i, w + i, scale, 1.0 / scale, True)
                return total
            return unrolled(values, w, scale)

        return error

    def _search(self, weighted: bool) -> Callable[..., tuple[Vec, Vec]]:
        """Compiled `search(values, w, largest, start)`: the best byte or _NO_SCALE, and its error."""
        size, top, has_zero = self.fmt.group_size, self.fmt.top, 0 in self.fmt.levels
        error_of = self._error(weighted)

        @compiled
        def search(values: Ptr, w: Ptr, largest: Vec, start: Vec) -> tuple[Vec, Vec]:
            peak_weight = splat(0.0 if weighted else 1.0)
            if weighted:
                for i in range(size):
                    peak_weight = maximum(where(abs(values[i]) == largest, w[i], 0.0), peak_weight)
            may_wrap = any_lane(largest >= 2.0**21)
            best, least = splat(_NO_SCALE, I32), splat(INFINITY)
            # Halving a scale above this gives a grid with every point that it used. Without a level 0
            # that fails, but the error only grows once the scale has passed the largest value.
            ceiling = maximum(start + 8, 15) if has_zero else start + 18
            descending = rising = largest > 0
            step = 0  # 0, -1, 1, -2, 2, ...: FP6's result depends on the order
            while any_lane(descending | rising):
                e = start + step
                if step <= 0:
                    # The largest value's clipping error alone rules out this scale and all below.
                    clipped = largest - halved_e4m3(e) * top
                    descending &= (e >= 1) & ~((clipped > 0) & (peak_weight * clipped * clipped > least))
                    wanted = descending
                else:
                    rising &= e <= where(least < INFINITY, minimum(ceiling, LAST_SCALE), LAST_SCALE)
                    wanted = rising
                step = -step - 1 if step >= 0 else -step
                if any_lane(wanted):
                    error = error_of(values, w, clamp(e, 1, LAST_SCALE), may_wrap)
                    better = wanted & ((error < least) | ((error == least) & (e < best)))
                    best, least = where(better, e, best), where(better, error, least)
            return best, least

        return search

    def encoder(self, weighted: bool, search: bool) -> Callable[..., None]:
        fmt = self.fmt
        size, groups, top, is_linear = fmt.group_size, fmt.groups, fmt.top, self.is_linear
        is_fp4, searches = fmt.bits == 4, fmt.bits != 8 or weighted
        # Without a level 0, only a weight of 0 can leave a non-finite value out of the error.
        uses_weights = weighted or 0 not in fmt.levels
        search_scale, code_of = self._search(uses_weights), traced(lambda x, inverse: self._code(x, inverse))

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
            return where(best == _NO_SCALE, plain, best)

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
