"""formats.fitting with a group in each lane. `x` and `w` point to `size` vectors; `codes` gets int32s."""

from blockscale.formats import fitting
from blockscale.simd.vector import (
    F32,
    I32,
    ROUNDER,
    Ptr,
    Vec,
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


@traced
def round_even(v: Vec) -> Vec:
    """ggml's nearest_int, as floats, with its wrapping."""
    return bitcast((bitcast(v + ROUNDER, I32) & 0x7FFFFF) | (150 << 23), F32) - ROUNDER


@compiled
def peak(x: Ptr, size: int) -> Vec:
    """The first value of largest magnitude, with its sign."""
    extreme = splat(0.0)
    for i in range(size):
        extreme = where(abs(x[i]) > abs(extreme), x[i], extreme)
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


@compiled
def fit_symmetric(x: Ptr, w: Ptr, size: int, half: int, codes: Ptr) -> Vec:
    extreme = peak(x, size)
    weighted_x = stack(32)
    for i in range(size):
        weighted_x[i] = w[i] * x[i]
    scale, best, best_gain = splat(0.0), splat(0.0), splat(0.0)
    for trial in range(19):
        k = 0 if trial == 0 else trial - 10 if trial < 10 else trial - 9
        gain = -(half + splat(0.1) * k) / extreme
        p, q = splat(0.0), splat(0.0)
        for i in range(size):
            level = clamp(round_even(gain * x[i]), -half, half - 1)
            p, q = p + weighted_x[i] * level, q + w[i] * level * level
        better = ((q > 0) & (p * p > best * q)) | (trial == 0)
        scale = where(better, where(q == 0, 0.0, p / q), scale)
        best, best_gain = where(better, scale * p, best), where(better, gain, best_gain)
    empty = abs(extreme) < NEGLIGIBLE
    for i in range(size):
        codes[i] = where(empty, 0.0, clamp(round_even(best_gain * x[i]), -half, half - 1) + half)
    return where(empty, 0.0, scale)


@compiled
def fit_by_descent(x: Ptr, size: int, groups: int, half: int, scales: Ptr, codes: Ptr) -> None:
    """For up to 16 groups, whose steps are interleaved, since each waits long for its own last one."""
    levels, p, q, moved, busy = stack(256), stack(16), stack(16), stack(16, I32), stack(16, I32, 0)
    for j in range(groups):
        gain, p[j], q[j], busy[j] = -half / peak(x + j * size, size), 0.0, 0.0, j
        for i in range(j * size, j * size + size):
            levels[i] = level = clamp(round_even(gain * x[i]), -half, half - 1)
            w = x[i] * x[i]
            p[j], q[j] = p[j] + w * x[i] * level, q[j] + w * level * level
    count = groups
    for _ in range(DESCENT_ROUNDS):
        for j in range(groups):
            moved[j] = 0
        for place in range(size):
            for n in range(count):
                j = busy[n]
                xi, old = x[j * size + place], levels[j * size + place]
                w = xi * xi
                p_rest, q_rest = p[j] - w * xi * old, q[j] - w * old * old
                new = clamp(round_even(xi * q_rest / p_rest), -half, half - 1)
                p_new, q_new = p_rest + w * xi * new, q_rest + w * new * new
                is_new = (p_rest > 0) & (q_new > 0) & (new != old)
                better = is_new & (p_new * p_new * q[j] > p[j] * p[j] * q_new)
                levels[j * size + place], moved[j] = where(better, new, old), moved[j] | where(better, -1, 0)
                p[j], q[j] = where(better, p_new, p[j]), where(better, q_new, q[j])
        count = 0
        for j in range(groups):
            busy[count] = j
            count += any_lane(moved[j] != 0)
    for j in range(groups):
        empty = abs(peak(x + j * size, size)) < NEGLIGIBLE
        scales[j] = where(empty | ~(q[j] > 0), 0.0, p[j] / q[j])
        for i in range(j * size, j * size + size):
            codes[i] = where(empty, 0.0, levels[i] + half)


@compiled
def _affine_error(x: Ptr, w: Ptr, size: int, levels: Ptr, scale: Vec, offset: Vec, is_absolute: bool) -> Vec:
    error = splat(0.0)
    for i in range(size):
        miss = scale * levels[i] + offset - x[i]
        error += w[i] * (abs(miss) if is_absolute else miss * miss)
    return error


@compiled
def fit_affine(x: Ptr, w: Ptr, size: int, top: int, trials: tuple, codes: Ptr) -> tuple[Vec, Vec]:
    first, step, last, is_absolute = trials
    levels = stack(32)
    low, high = extent(x, size)
    low = where(low > 0, 0.0, low)
    gain = top / (high - low)
    sum_w, sum_x = splat(0.0), splat(0.0)
    for i in range(size):
        sum_w, sum_x = sum_w + w[i], sum_x + w[i] * x[i]
        levels[i] = clamp(round_even(gain * (x[i] - low)), 0, top)
    scale, offset = 1.0 / gain, low
    least = _affine_error(x, w, size, levels, scale, offset, is_absolute)
    best_gain, best_origin = gain, low  # enough to make the best codes again
    for k in range(last + 1):
        gain = (first + splat(step) * k + top) / (high - offset)
        u, v, y = splat(0.0), splat(0.0), splat(0.0)
        for i in range(size):
            level = clamp(round_even(gain * (x[i] - offset)), 0, top)
            levels[i] = level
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
        codes[i] = where(flat, 0.0, clamp(round_even(best_gain * (x[i] - best_origin)), 0, top))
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
