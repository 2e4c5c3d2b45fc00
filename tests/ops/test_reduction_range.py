"""The manual's bounds and promises over each type's whole range, judged by NumPy in extended precision."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo

import blockscale
from blockscale.simd.isa import host_isas

WIDE = np.longdouble
NAMES = "sum mean var cumsum softmax log_softmax logsumexp rms_norm layer_norm".split()  # noqa: SIM905
FASTEST = next(iter(host_isas()))
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def widened(x):
    return x.astype(np.float64).astype(WIDE)


def hard_rows(dtype, count, rng):
    """Kinds of rows from end to end of the range, shuffled so that rare ones lie beside usual ones."""
    info = finfo(dtype)
    largest, least, step = (WIDE(float(v)) for v in (info.max, info.smallest_subnormal, info.eps))
    low, high = np.log2(least), np.log2(largest)
    sizes = [least, largest, WIDE(0.1), np.sqrt(largest), np.sqrt(least), *2 ** rng.uniform(low, high, 8)]

    def noise():
        return rng.uniform(-1, 1, count).astype(WIDE)

    rows = [noise() * 2 ** rng.uniform(low, high, count), np.zeros(count)]
    for size in sizes:
        sign = rng.choice([-1, 1])
        rows += [size * noise(), size * abs(noise()) * (noise() > 0), np.full(count, sign * size)]
        rows += [
            size * (1 - step * rng.integers(0, 3, count)),
            size * (1 - noise() ** 2 / 2 ** rng.uniform(2, 24)),
        ]
        rows += [np.where(noise() > 0, -size, 0), size * np.resize([-1, 1], count)]
        rows += [size * np.resize([0, -1, 1, 1, -1, -1, 1], count)]  # only the running sums stay in range
    for lead in (1, 3, 6, 9, 12, 16, 24, 40, 80, *rng.uniform(0, -np.log(least).astype(float), 4)):
        for best, ties in itertools.product((0, 20), (1, 2)):
            rows.append(best - lead - np.log(count) - abs(noise()))
            rows[-1][rng.integers(0, count, ties)] = best
    for special, size in itertools.product((np.nan, np.inf, -np.inf), (1, largest)):
        rows.append(size * noise())
        rows[-1][rng.integers(count)] = special
    return rng.permutation(np.array(rows, WIDE)).astype(np.float64).astype(dtype)


def exact_and_slack(name, x, eps, tolerance):
    """Along the last axis. The slack is the manual's, for terms that cancel."""
    count, magnitudes = x.shape[-1], abs(x).sum(-1)
    if name in ("sum", "mean"):
        divisor = count if name == "mean" else 1
        return x.sum(-1) / divisor, tolerance * magnitudes / divisor
    if name == "cumsum":
        return x.cumsum(-1), count * 2.0**-53 * abs(x).cumsum(-1)
    if name == "rms_norm":
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps), 0
    if name in ("var", "layer_norm"):
        shifted = x - x[:, :1]  # exact where it matters, in a row that is nearly constant
        if name == "var":
            return shifted.var(-1, ddof=1), 0
        centred = shifted - shifted.mean(-1, keepdims=True)
        slack = 2.0**-36 if tolerance < 2.0**-16 else 2.0**-28 * count**0.5
        return centred / np.sqrt(shifted.var(-1, keepdims=True) + eps), slack
    best = x.max(-1, keepdims=True)
    others = np.exp(x - best)
    np.put_along_axis(others, x.argmax(-1, keepdims=True), 0, -1)
    logarithm = np.log1p(others.sum(-1, keepdims=True))
    if name == "logsumexp":
        cancelled = np.where(best < 0, np.minimum(-best, logarithm), 0)
        return np.where(np.isinf(best), best, best + logarithm)[:, 0], 16 * tolerance * cancelled[:, 0]
    logs = np.where(np.isinf(best), np.nan, x - best - logarithm)
    return np.exp(logs) if name == "softmax" else logs, 0


def computed(name, x, across, eps):
    """Along the last axis, whichever way the rows lie in memory."""
    x = np.asfortranarray(x) if across else x
    if name.endswith("norm"):
        return getattr(blockscale, name)(x, x.shape[-1], eps=eps)
    return getattr(blockscale, name)(x.T, 0).T if across else getattr(blockscale, name)(x, 1)


def assert_bounded(name, x, result, eps):
    info, tolerance = finfo(x.dtype), 2.0**-45 if x.itemsize == 8 else 2.0**-16
    exact, slack = exact_and_slack(name, widened(x), eps, tolerance)
    unit = np.maximum(2 ** np.floor(np.log2(abs(exact))) * float(info.eps), float(info.smallest_subnormal))
    bound = unit + slack
    if x.itemsize == 8 or (x.itemsize == 4 and ("softmax" in name or name == "logsumexp")):
        bound += 16 * tolerance * abs(exact) + x.shape[-1] * WIDE(float(info.smallest_subnormal))
    got, limit = widened(result), float(info.max)
    right = (abs(got - exact) <= bound) & np.isfinite(exact)
    right |= (got == exact) | (np.isnan(got) & np.isnan(exact))
    right |= np.isinf(got) & (exact * np.sign(got) + np.where(np.isfinite(bound), unit, 0) > limit)
    if name == "cumsum" and x.itemsize == 8:  # as in NumPy, a running sum that has overflowed may stay so
        right |= np.logical_or.accumulate((abs(exact) > limit) & np.isfinite(exact), -1)
    assert right.all(), [(name, at, got[*at], exact[*at], x[at[0], :4]) for at in np.argwhere(~right)[:2]]


def assert_promises(name, x, result):
    kept = np.isfinite(widened(x)).all(-1)
    x, result = widened(x)[kept], widened(result)[kept]
    is_constant = (x == x[:, :1]).all(-1)
    if name == "mean":
        assert np.isfinite(result).all()
    elif name in ("var", "layer_norm") and x.shape[-1] > 1:
        assert not result[is_constant].any()
    elif name == "cumsum":
        before, after, added = result[:, :-1], result[:, 1:], x[:, 1:]
        assert not ((after != before) & (added == 0)).any()
        assert not ((after < before) & (x >= 0).all(-1, keepdims=True)).any()
    elif name == "logsumexp":
        assert (result >= x.max(-1)).all()
    elif "softmax" in name:
        assert (result <= (name == "softmax")).all()
        assert (np.take_along_axis(result, x.argmax(-1, keepdims=True), -1)[:, 0] == result.max(-1)).all()


def check(name, x, across):
    for eps in (0.0, 1e-5) if name.endswith("norm") else (0.0,):
        result = computed(name, x, across, eps)
        assert_bounded(name, x, result, eps)
    assert_promises(name, x, result)


def rows_for(dtype, count, seed=0):
    if dtype == np.float64 and finfo(WIDE).maxexp <= finfo(dtype).maxexp:
        pytest.skip("NumPy has no wider type here")
    return hard_rows(dtype, count, np.random.default_rng([seed, count]))


# Each case compiles nine kernels, so these are the ones that test_reductions.py needs anyway, and float64.
@pytest.mark.parametrize(
    ("dtype", "across", "path"),
    [
        *itertools.product([bfloat16], (False, True), host_isas()),
        *itertools.product((np.float32, np.float64), (False, True), [FASTEST]),
        (np.float16, False, FASTEST),
    ],
)
def test_bounds_and_promises_hold_over_the_whole_range(dtype, across, path, monkeypatch):
    monkeypatch.setenv("BLOCKSCALE_ISA", path)
    for count in (11, 531):
        x = rows_for(dtype, count)
        for name in NAMES:
            check(name, x, across)


@pytest.mark.parametrize("name", ["mean", "var", "cumsum", "layer_norm", "log_softmax"])
@pytest.mark.parametrize("across", [False, True])
def test_rare_slices_that_threads_share(name, across, monkeypatch):
    """Few and long, so that each is cut into segments."""
    rng, largest = np.random.default_rng(1), finfo(np.float64).max
    x = np.zeros((8, 17_001) if across else (5, 140_001))
    x[0], x[1, [5, -9, -8]] = 1.7e18 + 768, (-largest, largest, largest)
    x[2] = rng.random(x.shape[1]) * (rng.random(x.shape[1]) < 0.3)
    x[3], x[3, -100], x[4] = -50, 0, largest
    rows_for(np.float64, 1)  # skips where there is no judge
    check(name, x, across)
    result = computed(name, x, across, 0.0)
    monkeypatch.setenv("BLOCKSCALE_THREADS", "1")
    assert result.tobytes() == computed(name, x, across, 0.0).tobytes()


@pytest.mark.parametrize("name", ["mean", "log_softmax"])
def test_a_rare_neighbour_changes_nothing(name):
    x = np.random.default_rng(2).standard_normal((16, 300), np.float32)
    alone = computed(name, x, True, 0.0)
    x[0], x[1, 7] = finfo(np.float32).min, 30
    np.testing.assert_array_equal(computed(name, x, True, 0.0)[2:], alone[2:])


def test_a_row_kernel_rescues_a_row_in_place():
    x = np.array([0, -1, 1, 1, -1, -1, 1] * 5) * finfo(np.float64).max
    expected = np.cumsum(x)
    blockscale.row_kernel("cumsum", np.float64)(x.ctypes.data, len(x), x.ctypes.data)
    np.testing.assert_array_equal(x, expected)
