"""llama.cpp's float32 arithmetic, which the reference encoders must follow to the bit."""

import numpy as np

F = np.float32


def total(terms: np.ndarray) -> np.ndarray:
    """Sum the last axis in index order, keeping the axis. np.sum adds pairwise and gives other bits."""
    return F(0) + np.cumsum(terms, axis=-1, dtype=F)[..., -1:]


def pick(values: np.ndarray, index: np.ndarray) -> np.ndarray:
    return np.take_along_axis(values, index[..., None], axis=-1)


def peak(x: np.ndarray) -> np.ndarray:
    """The first value of largest magnitude, with its sign; +0 if all are zero."""
    return pick(x, np.abs(x).argmax(axis=-1)) + F(0)


def first_min(x: np.ndarray) -> np.ndarray:
    """The first of the smallest values, so that the sign of a zero is defined."""
    return pick(x, x.argmin(axis=-1))


def reciprocal(x: np.ndarray) -> np.ndarray:
    return np.where(x == 0, F(0), F(1) / x)


def round_even(x: np.ndarray) -> np.ndarray:
    """ggml's nearest_int, as floats. It wraps beyond 2^22 and gives 0 for NaN, and so does this."""
    bits = (x + F(12582912)).view(np.int32)
    return ((bits & 0x7FFFFF) - 0x400000).astype(F)


def round_away(x: np.ndarray) -> np.ndarray:
    return np.trunc(x.astype(np.float64) + np.copysign(0.5, x))


def truncate(x: np.ndarray) -> np.ndarray:
    """C's conversion to a byte on x86, where a value that no int32 holds gives 0."""
    return np.where(np.abs(x) < 2.0**31, x, 0).astype(np.int32)


def block_weights(x: np.ndarray, importance: np.ndarray, block_size: int, factor: int = 2) -> np.ndarray:
    """`row_weights`, with a multiple of the block's variance in place of the row's."""
    squares = (x * x).reshape(-1, block_size)
    return importance * np.sqrt(F(factor) * total(squares) / F(block_size) + squares).reshape(x.shape)


def row_weights(x: np.ndarray, importance: np.ndarray) -> np.ndarray:
    """How much each value's error counts: its column's importance, raised for large values."""
    return importance * np.sqrt(total(x * x) / F(x.shape[-1]) + x * x)
