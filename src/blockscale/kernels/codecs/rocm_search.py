"""The ROCm types' scale search, which gives the exhaustive result from a few tries."""

from collections.abc import Callable

from blockscale.formats.rocm import LAST_SCALE, RocmFormat
from blockscale.kernels.codecs.minifloat import halved_e4m3, round_on_widening_grid
from blockscale.simd.vector import (
    F32,
    I32,
    INFINITY,
    Ptr,
    Vec,
    any_lane,
    bitcast,
    clamp,
    compiled,
    convert,
    maximum,
    minimum,
    multiply_add,
    round_away,
    splat,
    stack,
    traced,
    where,
)

KNEES = {3: 2, 4: 4}  # by code width: the level above which levels are two apart
NO_SCALE = LAST_SCALE + 1
_TOGETHER = 4  # scales tried at once, so that their sequential sums overlap in the pipeline

Search = Callable[..., tuple[Vec, Vec]]


def _wrapped(t: Vec) -> Vec:
    """From 2^31 up, the reference keeps the low 32 bits of an integer."""
    bits = bitcast(t, I32)
    shift = ((bits >> 23) & 0xFF) - 150
    low = where(shift < 32, ((bits & 0x7FFFFF) | 0x800000) << (shift & 31), 0)
    return where(abs(t) < 2.0**31, t, convert(where(bits < 0, -low, low), F32))


def nearest_level(fmt: RocmFormat, t: Vec, may_wrap: bool = False, may_clip: bool = True) -> Vec:
    """For the linear types t has a sign; for the others it is a magnitude."""
    if fmt.bits > 4:
        return round_away(clamp(_wrapped(t) if may_wrap else t, max(-fmt.zero_point, -127), fmt.top))
    if fmt.bits == 2:
        return where(t > 2.5, 4.0, 1.0)
    return round_on_widening_grid(minimum(t, fmt.top) if may_clip else t, KNEES[fmt.bits])


def scale_search(fmt: RocmFormat, weighted: bool) -> Search:
    """Compiled `search(values, w, largest, start)`: the best byte or NO_SCALE, and its error."""
    parts = _Parts(fmt, weighted)
    return parts.alternating() if fmt.bits > 4 else parts.in_batches()


@traced
def _better(e: Vec, error: Vec, wanted: Vec, best: Vec, least: Vec) -> tuple[Vec, Vec]:
    wins = wanted & ((error < least) | ((error == least) & (e < best)))
    return where(wins, e, best), where(wins, error, least)


class _Parts:
    def __init__(self, fmt: RocmFormat, weighted: bool) -> None:
        self.fmt, self.weighted = fmt, weighted

    def _peak_weight(self, values: Ptr, w: Ptr, largest: Vec) -> Vec:
        found = splat(0.0 if self.weighted else 1.0)
        for i in range(self.fmt.group_size * self.weighted):
            found = maximum(where(abs(values[i]) == largest, w[i], 0.0), found)
        return found

    def _may_descend(self, e: Vec, largest: Vec, weight: Vec, least: Vec) -> Vec:
        """The largest value's clipping error alone can rule out a scale and all below."""
        clipped = largest - halved_e4m3(e) * self.fmt.top
        return (e >= 1) & ~((clipped > 0) & (weight * clipped * clipped > least))

    def _may_rise(self, e: Vec, start: Vec, least: Vec) -> Vec:
        # Halving a scale above this gives a grid with every point that it used. Without a level 0
        # that fails, but the error only grows once the scale has passed the largest value.
        ceiling = maximum(start + 8, 15) if 0 in self.fmt.levels else start + 18
        return e <= where(least < INFINITY, minimum(ceiling, LAST_SCALE), LAST_SCALE)

    def _term(self, value: Ptr, w: Ptr, scale: Vec, inverse: Vec, **hazards: bool) -> Vec:
        level = nearest_level(self.fmt, value[0] * inverse, **hazards)
        miss = multiply_add(-level, scale, value[0])  # exact product
        return w[0] * miss * miss if self.weighted else miss * miss

    def alternating(self) -> Search:
        """In the reference's order, 0, -1, 1, -2, 2, ..., on which FP6's result depends."""
        size, peak_weight = self.fmt.group_size, traced(self._peak_weight)
        may_descend, may_rise = traced(self._may_descend), traced(self._may_rise)
        wrapping_term = traced(
            lambda value, w, scale: self._term(value, w, scale, 1.0 / scale, may_wrap=True)
        )

        @traced
        def usual_error(values: Ptr, w: Ptr, scale: Vec) -> Vec:
            inverse, total = 1.0 / scale, splat(0.0)
            for i in range(size):
                total += self._term(values + i, w + i, scale, inverse)
            return total

        @compiled
        def search(values: Ptr, w: Ptr, largest: Vec, start: Vec) -> tuple[Vec, Vec]:
            weight, may_wrap = peak_weight(values, w, largest), any_lane(largest >= 2.0**21)
            best, least = splat(NO_SCALE, I32), splat(INFINITY)
            descending = rising = largest > 0
            step = 0
            while any_lane(descending | rising):
                e = start + step
                if step <= 0:
                    wanted = descending = descending & may_descend(e, largest, weight, least)
                else:
                    wanted = rising = rising & may_rise(e, start, least)
                step = -step - 1 if step >= 0 else -step
                if any_lane(wanted):
                    scale, error = halved_e4m3(clamp(e, 1, LAST_SCALE)), splat(0.0)
                    if may_wrap:
                        for i in range(size):
                            error += wrapping_term(values + i, w + i, scale)
                    else:
                        error = usual_error(values, w, scale)
                    best, least = _better(e, error, wanted, best, least)
            return best, least

        return search

    def _batch(self, may_clip: bool) -> Search:
        """Compiled `try_from(values, w, first, best, least)`, for the scale bytes from `first` up."""
        size = self.fmt.group_size

        @traced
        def prepare(first: Vec, scales: Ptr, inverses: Ptr, errors: Ptr) -> None:
            for n in range(_TOGETHER):
                scales[n] = halved_e4m3(clamp(first + n, 1, LAST_SCALE))
                inverses[n], errors[n] = 1.0 / scales[n], 0.0

        @traced
        def add(values: Ptr, w: Ptr, scales: Ptr, inverses: Ptr, errors: Ptr) -> None:
            for n in range(_TOGETHER):
                errors[n] += self._term(values, w, scales[n], inverses[n], may_clip=may_clip)

        @traced
        def judge(first: Vec, errors: Ptr, best: Vec, least: Vec) -> tuple[Vec, Vec]:
            for n in range(_TOGETHER):
                e = first + n
                best, least = _better(e, errors[n], (e >= 1) & (e <= LAST_SCALE), best, least)
            return best, least

        @compiled
        def try_from(values: Ptr, w: Ptr, first: Vec, best: Vec, least: Vec) -> tuple[Vec, Vec]:
            scales, inverses, errors = stack(_TOGETHER), stack(_TOGETHER), stack(_TOGETHER)
            prepare(first, scales, inverses, errors)
            for i in range(size):
                add(values + i, w + i, scales, inverses, errors)
            return judge(first, errors, best, least)

        return try_from

    def in_batches(self) -> Search:
        """For the types whose result is the true optimum, which a needless try cannot change."""
        try_clipping, try_above = self._batch(may_clip=True), self._batch(may_clip=False)
        peak_weight = traced(self._peak_weight)
        may_descend, may_rise = traced(self._may_descend), traced(self._may_rise)

        @compiled
        def search(values: Ptr, w: Ptr, largest: Vec, start: Vec) -> tuple[Vec, Vec]:
            weight, is_used = peak_weight(values, w, largest), largest > 0
            lowest = start - (_TOGETHER - 1)
            best, least = try_clipping(values, w, lowest, splat(NO_SCALE, I32), splat(INFINITY))
            e = start + 1
            while any_lane(is_used & may_rise(e, start, least)):
                best, least = try_above(values, w, e, best, least)
                e += _TOGETHER
            while any_lane(is_used & may_descend(lowest - 1, largest, weight, least)):
                lowest -= _TOGETHER
                best, least = try_clipping(values, w, lowest, best, least)
            return where(is_used, best, NO_SCALE), where(is_used, least, INFINITY)

        return search
