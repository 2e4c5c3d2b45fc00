"""The least-squares fits behind llama.cpp's stock encoders. Each row of `x` is one group."""

from typing import NamedTuple

import numpy as np

from blockscale.formats.arithmetic import F, first_min, peak, round_even, total

NEGLIGIBLE = F(1e-15)


class Trials(NamedTuple):
    """An affine fit tries `top + first + step * k` levels across the group's range, for k = 0..last."""

    first: float
    step: float
    last: int
    is_absolute: bool = False  # whether it judges them by the errors' magnitudes, and not their squares


WEIGHTED_TRIALS = Trials(-0.9, 0.05, 36)
DESCENT_ROUNDS = 5


def fit_symmetric(x: np.ndarray, w: np.ndarray, half: int) -> tuple[np.ndarray, np.ndarray]:
    """Scale and codes for `x ≈ scale * (code - half)`."""
    extreme = peak(x)

    def trial(k: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        level = round_even(-(F(half) + F(0.1) * F(k)) / extreme * x).clip(-half, half - 1)
        return level, total(w * x * level), total(w * level * level)

    levels, p, q = trial(0)
    scale = np.where(q == 0, F(0), p / q)
    best = scale * p
    for k in (*range(-9, 0), *range(1, 10)):
        level, p, q = trial(k)
        better = (q > 0) & (p * p > best * q)
        levels, scale = np.where(better, level, levels), np.where(better, p / q, scale)
        best = np.where(better, scale * p, best)
    empty = np.abs(extreme) < NEGLIGIBLE
    return np.where(empty, F(0), scale), np.where(empty, F(0), levels + F(half))


def fit_by_descent(x: np.ndarray, half: int) -> tuple[np.ndarray, np.ndarray]:
    """As `fit_symmetric` with `x * x` for weights, but it changes one level at a time."""
    extreme, w = peak(x), x * x
    levels = round_even(F(-half) / extreme * x).clip(-half, half - 1)
    p, q = total(w * x * levels), total(w * levels * levels)
    for _ in range(DESCENT_ROUNDS):
        for i in range(x.shape[1]):
            xi, wi, old = x[:, [i]], w[:, [i]], levels[:, [i]]
            p_rest, q_rest = p - wi * xi * old, q - wi * old * old
            new = round_even(xi * q_rest / p_rest).clip(-half, half - 1)
            p_new, q_new = p_rest + wi * xi * new, q_rest + wi * new * new
            better = (p_rest > 0) & (q_new > 0) & (new != old) & (p_new * p_new * q > p * p * q_new)
            levels[:, [i]] = np.where(better, new, old)
            p, q = np.where(better, p_new, p), np.where(better, q_new, q)
    empty = np.abs(extreme) < NEGLIGIBLE
    return np.where(empty | ~(q > 0), F(0), p / q), np.where(empty, F(0), levels + F(half))


def fit_affine(
    x: np.ndarray, w: np.ndarray, top: int, trials: Trials
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Scale, offset and codes for `x ≈ scale * code + offset`, with codes in 0..top and offset ≤ 0."""
    high, low = x.max(axis=1, keepdims=True), first_min(x)
    low = np.where(low > 0, F(0), low)
    sum_w, sum_x = total(w), total(w * x)

    def error_of(scale: np.ndarray, offset: np.ndarray, codes: np.ndarray) -> np.ndarray:
        miss = scale * codes + offset - x
        return total(w * (np.abs(miss) if trials.is_absolute else miss * miss))

    gain = F(top) / (high - low)
    scale, offset, codes = F(1) / gain, low, round_even(gain * (x - low)).clip(0, top)
    least = error_of(scale, offset, codes)
    for k in range(trials.last + 1):
        gain = (F(trials.first) + F(trials.step) * F(k) + F(top)) / (high - offset)
        new_codes = round_even(gain * (x - offset)).clip(0, top)
        u, v, y = total(w * new_codes), total(w * new_codes * new_codes), total(w * new_codes * x)
        determinant = sum_w * v - u * u
        new_offset = (v * sum_x - u * y) / determinant
        new_scale = np.where(new_offset > 0, y / v, (sum_w * y - sum_x * u) / determinant)
        new_offset = np.where(new_offset > 0, F(0), new_offset)
        error = error_of(new_scale, new_offset, new_codes)
        better = (determinant > 0) & (error < least)
        scale, offset = np.where(better, new_scale, scale), np.where(better, new_offset, offset)
        codes, least = np.where(better, new_codes, codes), np.where(better, error, least)
    flat = high == low
    return np.where(flat, F(0), scale), np.where(flat, low, offset), np.where(flat, F(0), codes)


def fit_positive(x: np.ndarray, w: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray]:
    """Scale and codes for `x ≈ scale * code`, with codes up to `top`."""
    high = np.fmax(np.fmax.reduce(x, axis=1, keepdims=True), F(0))

    def trial(k: int) -> tuple[np.ndarray, np.ndarray]:
        gain = (F(0.1) * F(k) + F(top)) / high
        codes = np.minimum(round_even(gain * x), F(top))
        miss = x - F(1) / gain * codes
        return codes, total(w * miss * miss)

    codes, least = trial(0)
    for k in (*range(-4, 0), *range(1, 5)):
        new_codes, error = trial(k)
        codes, least = np.where(error < least, new_codes, codes), np.where(error < least, error, least)

    p, q = total(w * x * codes), total(w * codes * codes)
    for _ in range(DESCENT_ROUNDS):
        for i in range(x.shape[1]):
            xi, wi, old = x[:, [i]], w[:, [i]], codes[:, [i]]
            p_rest, q_rest = p - wi * xi * old, q - wi * old * old
            new = np.minimum(round_even(xi * q_rest / p_rest), F(top))
            p_new, q_new = p_rest + wi * xi * new, q_rest + wi * new * new
            better = (p_rest > 0) & (q_rest > 0) & (new != old) & (p_new * p_new * q > p * p * q_new)
            codes[:, [i]] = np.where(better, new, old)
            p, q = np.where(better, p_new, p), np.where(better, q_new, q)
    empty = high < NEGLIGIBLE
    return np.where(empty | ~(q > 0), F(0), p / q), np.where(empty, F(0), codes)
