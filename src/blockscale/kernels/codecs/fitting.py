"""formats.fitting with a group in each lane. `x` and `w` point to `size` vectors; `codes` gets int32s."""

from blockscale.formats import fitting
from blockscale.simd.vector import (
    F32,
    I32,
    ROUNDER,
    Ptr,
    Vec,
    VecLike,
    any_lane,
    bitcast,
    clamp,
    compiled,
    convert,
    maximum,
    minimum,
    splat,
    stack,
    traced,
    where,
)

NEGLIGIBLE, DESCENT_ROUNDS = float(fitting.NEGLIGIBLE), fitting.DESCENT_ROUNDS
_ROUNDER_BITS = 150 << 23 | 0x400000
_TRIALS, _AT_ONCE = 19, 4  # of a symmetric fit; those whose sums are in registers


@traced
def round_even(v: Vec) -> Vec:
    """ggml's nearest_int, as floats, with its wrapping."""
    return bitcast((bitcast(v + ROUNDER, I32) & 0x7FFFFF) | (150 << 23), F32) - ROUNDER


@traced
def whole_in(v: Vec, low: VecLike, high: VecLike) -> Vec:
    """`round_even`, clamped. That is done on integers, which leaves the multipliers free."""
    biased = bitcast(v + ROUNDER, I32) & 0x7FFFFF
    return bitcast(clamp(biased, low + 0x400000, high + 0x400000) | (150 << 23), F32) - ROUNDER


@compiled
def peak(x: Ptr, size: int) -> Vec:
    """The first value of largest magnitude, with its sign."""
    extreme, largest = splat(0.0), splat(0.0)
    for i in range(size):
        extreme, largest = where(abs(x[i]) > largest, x[i], extreme), maximum(abs(x[i]), largest)
    return extreme


@compiled
def total(x: Ptr, size: int) -> Vec:
    result = splat(0.0)
    for i in range(size):
        result += x[i]
    return result


@compiled
def sum_of_squares(x: Ptr, size: int) -> Vec:
    result = splat(0.0)
    for i in range(size):
        result += x[i] * x[i]
    return result


@compiled
def extent(x: Ptr, size: int) -> tuple[Vec, Vec]:
    low, high = x[0], x[0]
    for i in range(1, size):
        low, high = minimum(x[i], low), maximum(x[i], high)
    return low, high


@traced
def _add_levels(x: Vec, w: Vec, half: Vec, gains: Ptr, p: Ptr, q: Ptr) -> None:
    """No product is large enough to wrap."""
    weighted, ends = w * x, [splat(_ROUNDER_BITS + end, I32) for end in (-half, half - 1)]
    biased = [bitcast(gains[k] * x + ROUNDER, I32) for k in range(_AT_ONCE)]
    levels = [bitcast(clamp(own, *ends), F32) - ROUNDER for own in biased]
    for k, level in enumerate(levels):
        p[k], q[k] = p[k] + weighted * level, q[k] + w * level * level


@traced
def _start_trials(first: Vec, half: Vec, extreme: Vec, gains: Ptr, p: Ptr, q: Ptr) -> None:
    """Trials are in the order 0, -9..-1, 1..9."""
    for k in range(_AT_ONCE):
        trial = first + k
        steps = where(trial == 0, 0, where(trial < 10, trial - 10, trial - 9))
        gains[k], p[k], q[k] = -(splat(0.1) * steps + half) / extreme, 0.0, 0.0


@traced
def _judge_trials(first: Vec, gains: Ptr, p: Ptr, q: Ptr, so_far: tuple) -> tuple[Vec, Vec, Vec]:
    scale, best, gain = so_far
    for k in range(_AT_ONCE):
        better = ((q[k] > 0) & (p[k] * p[k] > best * q[k]) & (first + k < _TRIALS)) | (first + k == 0)
        scale = where(better, where(q[k] == 0, 0.0, p[k] / q[k]), scale)
        best, gain = where(better, scale * p[k], best), where(better, gains[k], gain)
    return scale, best, gain


@compiled
def fit_symmetric(x: Ptr, w: Ptr, size: int, half: int, codes: Ptr) -> Vec:
    extreme, gains, p, q = peak(x, size), stack(_AT_ONCE), stack(_AT_ONCE), stack(_AT_ONCE)
    so_far = splat(0.0), splat(0.0), splat(0.0)
    for first in range(0, _TRIALS, _AT_ONCE):
        _start_trials(first, half, extreme, gains, p, q)
        for i in range(size):
            _add_levels(x[i], w[i], half, gains, p, q)
        so_far = _judge_trials(first, gains, p, q, so_far)
    (scale, _, gain), empty = so_far, abs(extreme) < NEGLIGIBLE
    for i in range(size):
        codes[i] = where(empty, 0.0, whole_in(gain * x[i], -half, half - 1) + half)
    return where(empty, 0.0, scale)


@compiled
def fit_by_descent(x: Ptr, size: int, groups: int, half: int, scales: Ptr, codes: Ptr) -> None:
    """For up to 16 groups, whose steps are interleaved, since each waits long for its own last one.

    A step reads one half of `p` and `q` and writes the other, or it would become a slow masked store.
    """
    levels, p, q, moved, busy = stack(256), stack(32), stack(32), stack(16), stack(16, I32, 0)
    for j in range(groups):
        gain, own_p, own_q = -half / peak(x + j * size, size), splat(0.0), splat(0.0)
        for i in range(j * size, j * size + size):
            levels[i] = level = whole_in(gain * x[i], -half, half - 1)
            w = x[i] * x[i]
            own_p, own_q = own_p + w * x[i] * level, own_q + w * level * level
        p[j], q[j], busy[j] = own_p, own_q, j
    count = groups
    for _ in range(DESCENT_ROUNDS):
        for j in range(groups):
            moved[j] = 0.0
        for place in range(size):
            side = place % 2 * 16
            for n in range(count):
                j = busy[n]
                xi, old, p_old, q_old = (
                    x[j * size + place],
                    levels[j * size + place],
                    p[side + j],
                    q[side + j],
                )
                w = xi * xi
                p_rest, q_rest = p_old - w * xi * old, q_old - w * old * old
                new = whole_in(xi * q_rest / p_rest, -half, half - 1)
                p_new, q_new = p_rest + w * xi * new, q_rest + w * new * new
                is_new = (p_rest > 0) & (q_new > 0) & (new != old)
                better = is_new & (p_new * p_new * q_old > p_old * p_old * q_new)
                change = where(better, new - old, 0.0)
                levels[j * size + place], moved[j] = old + change, moved[j] + abs(change)
                p[16 - side + j], q[16 - side + j] = where(better, p_new, p_old), where(better, q_new, q_old)
        count = 0
        for j in range(groups):
            busy[count] = j
            count += any_lane(moved[j] != 0)
    for j in range(groups):
        empty = abs(peak(x + j * size, size)) < NEGLIGIBLE
        scales[j] = where(empty | ~(q[j] > 0), 0.0, p[j] / q[j])
        for i in range(j * size, j * size + size):
            codes[i] = where(empty, 0.0, levels[i] + half)


@traced
def _zeros_like(v: Vec) -> Vec:
    return splat(0.0, F32, v.lanes)


@traced
def _room_like(v: Vec) -> Ptr:
    return stack(32, F32, v.lanes)


@compiled
def _affine_error(x: Ptr, w: Ptr, size: int, levels: Ptr, scale: Vec, offset: Vec, is_absolute: bool) -> Vec:
    error = _zeros_like(scale)
    for i in range(size):
        miss = scale * levels[i] + offset - x[i]
        error += w[i] * (abs(miss) if is_absolute else miss * miss)
    return error


@compiled
def fit_affine(x: Ptr, w: Ptr, size: int, top: int, trials: tuple, codes: Ptr) -> tuple[Vec, Vec]:
    """For vectors of any width. Its sums wait on themselves, so two registers take little longer than one."""
    first, step, last, is_absolute = trials
    low, high = extent(x, size)
    low, zeros, levels = where(low > 0, 0.0, low), _zeros_like(low), _room_like(low)
    gain = top / (high - low)
    sum_w, sum_x = zeros, zeros
    for i in range(size):
        sum_w, sum_x = sum_w + w[i], sum_x + w[i] * x[i]
        levels[i] = whole_in(gain * (x[i] - low), 0, top)
    scale, offset = 1.0 / gain, low
    least = _affine_error(x, w, size, levels, scale, offset, is_absolute)
    best_gain, best_origin = gain, low  # enough to make the best codes again
    for k in range(last + 1):
        gain = (first + (zeros + step) * k + top) / (high - offset)
        u, v, y = zeros, zeros, zeros
        for i in range(size):
            levels[i] = level = whole_in(gain * (x[i] - offset), 0, top)
            weighted = w[i] * level
            u, v, y = u + weighted, v + weighted * level, y + weighted * x[i]
        determinant = sum_w * v - u * u
        new_offset = (v * sum_x - u * y) / determinant
        new_scale = where(new_offset > 0, y / v, (sum_w * y - sum_x * u) / determinant)
        new_offset = where(new_offset > 0, 0.0, new_offset)
        error = _affine_error(x, w, size, levels, new_scale, new_offset, is_absolute)
        better = (determinant > 0) & (error < least)
        best_gain, best_origin = where(better, gain, best_gain), where(better, offset, best_origin)
        scale, offset = where(better, new_scale, scale), where(better, new_offset, offset)
        least = where(better, error, least)
    flat = high == low
    for i in range(size):
        codes[i] = where(flat, 0.0, whole_in(best_gain * (x[i] - best_origin), 0, top))
    return where(flat, 0.0, scale), where(flat, low, offset)


@compiled
def highest(x: Ptr, size: int) -> Vec:
    """At least 0; NaN is skipped."""
    high = splat(0.0)
    for i in range(size):
        high = maximum(x[i], high)
    return high


@compiled
def fit_positive(x: Ptr, w: Ptr, size: int, top: int, codes: Ptr) -> Vec:
    high = highest(x, size)
    best_gain, least = splat(0.0), splat(0.0)
    for trial in range(9):
        k = 0 if trial == 0 else trial - 5 if trial < 5 else trial - 4
        gain = (splat(0.1) * k + top) / high
        error = splat(0.0)
        for i in range(size):
            miss = x[i] - 1.0 / gain * minimum(round_even(gain * x[i]), top)
            error += w[i] * miss * miss
        better = (error < least) | (trial == 0)
        best_gain, least = where(better, gain, best_gain), where(better, error, least)

    p, q = splat(0.0), splat(0.0)
    for i in range(size):
        level = minimum(round_even(best_gain * x[i]), top)
        codes[i] = level
        p, q = p + w[i] * x[i] * level, q + w[i] * level * level
    for visit in range(DESCENT_ROUNDS * size):
        i = visit % size
        old = convert(codes[i], F32)
        p_rest, q_rest = p - w[i] * x[i] * old, q - w[i] * old * old
        new = minimum(round_even(x[i] * q_rest / p_rest), top)
        p_new, q_new = p_rest + w[i] * x[i] * new, q_rest + w[i] * new * new
        better = (p_rest > 0) & (q_rest > 0) & (new != old) & (p_new * p_new * q > p * p * q_new)
        codes[i] = where(better, new, old)
        p, q = where(better, p_new, p), where(better, q_new, q)
    empty = high < NEGLIGIBLE
    for i in range(size):
        codes[i] = where(empty, 0, codes[i])
    return where(empty | ~(q > 0), 0.0, p / q)
