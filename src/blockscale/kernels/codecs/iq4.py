"""The codec of IQ4_NL and IQ4_XS.

The trials' gains are so close that a value takes only two levels in all of them. So its terms are
worked out once for each of the two, and a trial only compares and adds.
"""

from collections.abc import Callable

from blockscale.formats.iq4 import LEVELS, TRIED_EXTREMES, Iq4Format
from blockscale.kernels.codecs.family import Codec, weigh
from blockscale.kernels.codecs.fitting import NEGLIGIBLE, peak, sum_of_squares, whole_in
from blockscale.kernels.codecs.nearest import Brackets
from blockscale.kernels.codecs.tile import Tile, quad_of, union
from blockscale.simd.vector import (
    F32,
    I32,
    U8,
    U32,
    Ptr,
    Vec,
    bitcast,
    compiled,
    convert,
    lookup,
    reciprocal,
    splat,
    stack,
    traced,
    where,
)

_LOWEST, _FIRST_TRIED, _TRIALS = LEVELS[0], TRIED_EXTREMES[0], len(TRIED_EXTREMES)
_BRACKETS = Brackets(LEVELS, reach=_FIRST_TRIED / _LOWEST - 1)
_AT_ONCE, _TERMS = 3, 5  # trials whose sums are in registers; vectors kept for a value
_ALL_TERMS = 32 * _TERMS


@traced
def _code(t: Vec) -> Vec:
    number = _BRACKETS.number(t)
    low, high = _BRACKETS.levels(number)
    return (number >> 24) + 1 + where(t + t < low + high, -1, 0)


@traced
def _level(t: Vec) -> Vec:
    low, high = _BRACKETS.levels(_BRACKETS.number(t))
    return where(t + t < low + high, low, high)


@traced
def _note_terms(x: Vec, w: Vec, t: Vec, terms: Ptr) -> None:
    low, high = _BRACKETS.levels(_BRACKETS.number(t))
    terms[0] = (low + high) * 0.5
    for i, level in enumerate((low, high)):
        terms[1 + i], terms[3 + i] = w * level * x, w * level * level


@traced
def _start_trials(first: Vec, extreme: Vec, gains: Ptr, p: Ptr, q: Ptr) -> None:
    for k in range(_AT_ONCE):
        gains[k], p[k], q[k] = splat(first + (_FIRST_TRIED + k)) / extreme, 0.0, 0.0


@traced
def _add_terms(x: Vec, terms: Ptr, gains: Ptr, p: Ptr, q: Ptr) -> None:
    middle, p_low, p_high, q_low, q_high = (terms[i] for i in range(_TERMS))
    for k in range(_AT_ONCE):
        is_low = gains[k] * x < middle
        p[k], q[k] = p[k] + where(is_low, p_low, p_high), q[k] + where(is_low, q_low, q_high)


@traced
def _judge_trials(p: Ptr, q: Ptr, scale: Vec, best: Vec) -> tuple[Vec, Vec]:
    for k in range(_AT_ONCE):
        better, own = (q[k] > 0) & (p[k] * p[k] > best * q[k]), p[k] / q[k]
        scale, best = where(better, own, scale), where(better, own * p[k], best)
    return scale, best


@compiled
def _fit(x: Ptr, w: Ptr) -> Vec:
    terms, gains, p, q = stack(_ALL_TERMS), stack(_AT_ONCE), stack(_AT_ONCE), stack(_AT_ONCE)
    extreme = peak(x, 32)
    gain, first_p, first_q = 1.0 / (-extreme / _LOWEST), splat(0.0), splat(0.0)
    for i in range(32):
        level = _level(gain * x[i])
        first_p, first_q = first_p + w[i] * level * x[i], first_q + w[i] * level * level
        _note_terms(x[i], w[i], -gain * x[i], terms + i * _TERMS)
    scale = where(first_q > 0, first_p / first_q, 0.0)
    best = scale * first_p
    for first in range(0, _TRIALS, _AT_ONCE):
        _start_trials(first, extreme, gains, p, q)
        for i in range(32):
            _add_terms(x[i], terms + i * _TERMS, gains, p, q)
        scale, best = _judge_trials(p, q, scale, best)
    return where(abs(extreme) < NEGLIGIBLE, 0.0, scale)


def _looked_up(tile: Tile, quad: int, zero_point: int) -> Vec:
    codes = bitcast(tile.plane("codes", 4, 16, quad), U8)
    return bitcast(lookup([level + zero_point for level in LEVELS], codes), U32)


class FamilyCodec(Codec[Iq4Format]):
    needs_row_variance = False

    def quad(self, tile: Tile, quad: int) -> Vec:
        return _looked_up(tile, quad, self.fmt.zero_point)

    def signed_quad(self, tile: Tile, quad: int) -> Vec:
        return _looked_up(tile, quad, 0)

    def scale(self, tile: Tile, group: int) -> tuple[Vec, None]:
        if not self.fmt.scale_bits:
            return tile["d", 0], None
        low, high = (
            tile["scales", 2 + group // 2] >> group % 2 * 4,
            tile["scales", group // 4] >> group % 4 * 2,
        )
        return tile["d", 0] * convert(((low & 15) | (high & 3) << 4) - 32, F32), None

    def encoder(self, weighted: bool, search: bool) -> Callable[..., None]:
        fmt = self.fmt
        size, groups, quad_count = fmt.block_size, fmt.groups, fmt.block_size // 4

        @traced
        def pack(start: Ptr, quads: Ptr, d: Vec, c: Ptr) -> None:
            tile = Tile(fmt, start)
            tile["d", 0] = d
            tile.put_planes("codes", 4, 16, [quads[i] for i in range(quad_count)])
            if fmt.scale_bits:
                six = [c[j] + 32 for j in range(groups)]
                for j in range(2):
                    tile["scales", j] = union([six[4 * j + k] >> 4 << 2 * k for k in range(4)])
                for j in range(4):
                    tile["scales", 2 + j] = (six[2 * j] & 15) | six[2 * j + 1] << 4

        @compiled
        def encode(x: Ptr, importance: Ptr, _: Vec, tile: Ptr) -> None:
            w, codes, quads = stack(32), stack(32, I32), stack(quad_count, U32)
            scales, c = stack(groups), stack(groups, I32)
            variance = 2 * sum_of_squares(x, size) / size
            for j in range(groups):
                group = x + 32 * j
                if weighted:
                    weigh(group, importance + 32 * j, variance, 32, w)
                else:
                    for i in range(32):
                        w[i] = group[i] * group[i]
                scales[j] = _fit(group, w)
            d = -peak(scales, groups) / 32 if groups > 1 else scales[0]
            for j in range(groups):
                multiple = whole_in(reciprocal(d) * scales[j], -32, 31) if groups > 1 else splat(1.0)
                c[j], gain = multiple, reciprocal(d * multiple)
                for i in range(32):
                    codes[i] = _code(gain * x[32 * j + i])
                for i in range(8):
                    quads[8 * j + i] = quad_of(codes + 4 * i)
            pack(tile, quads, d, c)

        return encode
