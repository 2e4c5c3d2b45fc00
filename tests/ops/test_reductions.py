"""Against exact cases, float64, and PyTorch's edge cases."""

import math
import warnings

import numba
import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16, finfo
from torch.nn import functional

import blockscale

HALVES = [bfloat16, np.float16]
FLOATS = [*HALVES, np.float32, np.float64]


def layouts(row):
    """The row as [1, n] with dim 1, on the contiguous path and the two generic ones."""
    yield row[None], 1
    yield np.repeat(row, 2)[None, ::2], 1
    yield np.repeat(row[:, None], 9, axis=1), 0


def wide(x):
    return torch.from_numpy(x.astype(np.float64))


def assert_within(result, exact, slack=0.0, ulps=1):
    exact, info = np.asarray(exact), finfo(result.dtype)
    assert result.shape == exact.shape
    ulp = np.maximum(np.spacing(np.abs(exact)) * 2.0 ** (52 - info.nmant), float(info.smallest_subnormal))
    ulps = {2: ulps, 4: 16 * ulps, 8: 256 * ulps}[result.itemsize]  # the wide types round at every step
    excess = np.abs(result.astype(np.float64) - exact) - (ulps * ulp + slack)
    assert (excess <= 0).all(), (
        f"worst element: {np.unravel_index(excess.argmax(), excess.shape)}, over by {excess.max()}"
    )


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("count", [512, 2**16])
def test_long_rows_of_ones_are_exact(dtype, count, isa):
    for x, dim in [*layouts(np.ones(count, dtype)), (np.ones((count, 1), dtype), 0)]:
        assert (blockscale.mean(x, dim) == 1).all()
        assert (
            blockscale.sum(x, dim).astype("f4")
            == (count if count <= finfo(dtype).max.astype("f4") else np.inf)
        ).all()
        assert (blockscale.softmax(x * dtype(0), dim).astype("f4") == 1 / count).all()
        assert (blockscale.log_softmax(x * dtype(0), dim) == dtype(-math.log(count))).all()


def test_rounding_happens_once():
    assert blockscale.log_softmax(np.zeros((1, 512), bfloat16), 1).view(np.uint16)[0, 0] == 0xC0C8
    assert blockscale.sum(np.ones((4096, 3), bfloat16), 0).tolist() == [4096] * 3
    assert [blockscale.sum(np.ones(n, bfloat16)) for n in (257, 259)] == [256, 260]
    big = np.full(4, 60000, np.float16)
    assert (blockscale.sum(big), blockscale.mean(big)) == (np.inf, 60000)
    assert blockscale.sum(np.float32([1.003, -1]), dtype=bfloat16) == 0
    assert blockscale.mean(np.float32([1.003, -1]), dtype=bfloat16) == 0
    assert blockscale.sum(np.ones(257, bfloat16), dtype=np.float32) == 257
    assert blockscale.cumsum(np.ones(1024, bfloat16), 0)[-1] == 1024
    assert (blockscale.rms_norm(np.full(64, 300, np.float16), 64) == 1).all()


@pytest.mark.parametrize("shape", [(2**25, 1), (2**25, 8)], ids=["along", "across"])
def test_rows_of_two_to_the_25(shape):
    tenth = float(bfloat16(0.1))
    x = (
        np.full(shape[0], tenth, bfloat16)[:, None]
        if shape[1] == 1
        else np.broadcast_to(np.full(8, tenth, bfloat16), shape)
    )
    assert (blockscale.mean(x, 0) == bfloat16(0.1)).all()
    np.testing.assert_allclose(blockscale.sum(x, 0, dtype=np.float32), tenth * 2**25, rtol=2**-16)
    if shape[1] == 1:
        assert (blockscale.softmax(x, 0) == bfloat16(2**-25)).all()
        assert blockscale.mean(x[::-1]) == bfloat16(0.1)


def check_against_float64(x, dims):
    exact, dim = wide(x), dims[0]
    tiny = 2.0**-16 if x.itemsize < 8 else 2.0**-45
    count, magnitude = math.prod(x.shape[d] for d in dims), exact.abs().sum(dims).numpy()
    assert_within(blockscale.sum(x, dims), exact.sum(dims), tiny * magnitude)
    assert_within(blockscale.mean(x, dims), exact.mean(dims), tiny * magnitude / count)
    assert_within(blockscale.var(x, dims, correction=0), exact.var(dims, correction=0), tiny * 2.0**-30)
    assert_within(blockscale.logsumexp(x, dims), exact.logsumexp(dims), tiny)
    assert_within(blockscale.softmax(x, dim), exact.softmax(dim), ulps=1 if x.itemsize == 2 else 2)
    assert_within(blockscale.log_softmax(x, dim), exact.log_softmax(dim), tiny)
    assert_within(
        blockscale.cumsum(x, dim), exact.cumsum(dim), tiny * 2.0**-4 * exact.abs().cumsum(dim).numpy()
    )
    weight, bias = np.random.default_rng(0).standard_normal((2, x.shape[-1])).astype(x.dtype)
    size = x.shape[-1:]
    assert_within(
        blockscale.rms_norm(x, size, weight, 1e-6), functional.rms_norm(exact, size, wide(weight), 1e-6)
    )
    expected = functional.layer_norm(exact, size, wide(weight), wide(bias))
    assert_within(blockscale.layer_norm(x, size, weight, bias), expected, tiny * 2.0**-6)


def test_every_path_against_float64(isa):
    x = (np.random.default_rng(1).standard_normal((300, 4133)) * 2).astype(bfloat16)
    for dims in ((0,), (1,)):
        check_against_float64(x, dims)


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_every_type_against_float64(dtype):
    check_against_float64((np.random.default_rng(2).standard_normal((37, 1001)) * 2).astype(dtype), (1,))


def test_any_strides_and_dims_against_float64():
    rng = np.random.default_rng(3)
    for _ in range(30):
        shape = rng.choice([1, 2, 3, 17, 40], rng.integers(1, 5))
        shape[np.cumprod(shape) > 30_000] = 3  # the reference is slow
        x = rng.standard_normal(2 * shape).astype(np.float32)
        x = x[tuple(slice(None, None, rng.choice([1, 1, 2, -1])) for _ in shape)].transpose(
            rng.permutation(len(shape))
        )
        x = np.broadcast_to(x[..., :1], x.shape) if rng.random() < 0.1 else x
        dims = rng.permutation(x.ndim)[: rng.integers(1, x.ndim + 1)]
        check_against_float64(x, tuple(dims.tolist()))


@pytest.mark.parametrize("shape", [(2, 300_001), (20_001, 24)])
def test_few_long_slices_do_not_depend_on_threads(shape, monkeypatch):
    x, dim = np.random.default_rng(4).standard_normal(shape, np.float32), int(np.argmax(shape))
    check_against_float64(x, (dim,))
    for function in (blockscale.sum, blockscale.softmax, blockscale.cumsum, blockscale.var):
        results = set()
        for threads in "125":
            monkeypatch.setenv("BLOCKSCALE_THREADS", threads)
            results.add(function(x, dim).tobytes())
        assert len(results) == 1


def test_a_large_mean_does_not_cancel():
    x = (1e6 + np.random.default_rng(5).standard_normal(5000)).astype(np.float32)
    assert_within(blockscale.var(x), wide(x).var())
    assert_within(blockscale.layer_norm(x, 5000), functional.layer_norm(wide(x), (5000,)), 1e-8)


@pytest.mark.parametrize("name", ["sum", "mean", "softmax", "log_softmax", "logsumexp", "cumsum", "var"])
def test_nan_infinity_and_underflow_as_in_pytorch(name):
    inf, nan = math.inf, math.nan
    rows = [[-inf] * 39 + [1], [-inf] * 40, [inf] + [0] * 39, [inf, -inf] * 20, [0] * 39 + [nan], [-0.0] * 40]
    x = torch.tensor([*rows, [0, -95, -200, -1e30] * 10, [nan] * 40]).repeat(2, 1)
    for view, dim in ((x, 1), (x.T.contiguous(), 0)):
        expected = getattr(torch, name)(view.double(), dim).float()
        torch.testing.assert_close(
            getattr(blockscale, name)(view, dim), expected, equal_nan=True, atol=3e-45, rtol=1e-5
        )
    assert not np.signbit(blockscale.sum(np.float32([-0.0] * 40)))


def outcome(function, *args, **options):
    try:
        with warnings.catch_warnings(action="ignore"):
            return function(*args, **options)
    except (IndexError, RuntimeError) as error:
        return type(error)


CUBE = torch.arange(24.0).reshape(2, 3, 4) / 4


@pytest.mark.parametrize(
    ("names", "x", "args", "options"),
    [
        *(
            ("sum mean var", CUBE, (dim,), {"keepdim": keep})
            for dim in (None, [], -1, (0, 2), 3, (1, -2))
            for keep in (False, True)
        ),
        ("var", CUBE, (False,), {}),
        ("var", CUBE, (1, False, True), {}),
        ("var", CUBE, (1,), {"correction": 5}),
        *(
            ("sum mean softmax log_softmax cumsum logsumexp", torch.tensor(2.5), (dim,), {})
            for dim in (0, -1, 1)
        ),
        *(("sum mean var softmax cumsum logsumexp", torch.empty(3, 0), (dim,), {}) for dim in (0, 1)),
        ("sum mean softmax cumsum logsumexp var", CUBE.int(), (1,), {}),
        ("sum cumsum", CUBE > 1, (1,), {}),
        ("sum mean softmax cumsum", CUBE.int(), (1,), {"dtype": torch.float32}),
        ("sum mean softmax log_softmax", CUBE.bfloat16(), (1,), {"dtype": torch.float32}),
        ("sum cumsum", CUBE, (1,), {"dtype": torch.int32}),
    ],
)
def test_arguments_as_in_pytorch(names, x, args, options):
    for name in names.split():
        ours, theirs = (outcome(getattr(module, name), x, *args, **options) for module in (blockscale, torch))
        if isinstance(theirs, type):
            assert ours is theirs, name
        else:
            torch.testing.assert_close(ours, theirs, equal_nan=True, msg=name)


def test_out():
    out = torch.zeros(4, 2, dtype=torch.float64).T
    assert blockscale.sum(CUBE, 1, out=out) is out
    assert torch.equal(out, CUBE.sum(1).double())
    with pytest.raises(RuntimeError, match="dtype"):
        blockscale.sum(CUBE, 1, dtype=torch.float32, out=out)
    with pytest.raises(RuntimeError, match="dtype"):
        blockscale.softmax(CUBE, 1, out=CUBE.double())
    assert torch.equal(blockscale.mean(CUBE, 0, out=torch.empty(0)), CUBE.mean(0))
    with pytest.warns(UserWarning, match="resized"):
        assert torch.equal(blockscale.mean(CUBE, 0, out=torch.empty(2)), CUBE.mean(0))
    with pytest.raises(RuntimeError, match="shape"):
        blockscale.mean(CUBE.numpy(), 0, out=np.empty(2, np.float32))
    x = CUBE.clone()
    torch.testing.assert_close(
        blockscale.softmax(x.transpose(0, 1), 0, out=x.view(3, 2, 4)), CUBE.transpose(0, 1).softmax(0)
    )


def test_row_kernels_run_inside_numba():
    softmax, rms_norm = (blockscale.row_kernel(name, np.float32) for name in ("softmax", "rms_norm"))

    @numba.njit
    def normalize_then_softmax(x, weight, out):
        for i in range(len(x)):
            rms_norm(x[i].ctypes.data, x.shape[1], out[i].ctypes.data, weight.ctypes.data, 0, 1e-6)
            softmax(out[i].ctypes.data, x.shape[1], out[i].ctypes.data)

    x, out = np.random.default_rng(6).standard_normal((2, 3, 5001), np.float32)
    normalize_then_softmax(x, x[0], out)
    np.testing.assert_array_equal(out, blockscale.softmax(blockscale.rms_norm(x, 5001, x[0], 1e-6), 1))


def test_complex_coefficients_are_refused():
    with pytest.raises(TypeError, match="real numbers"):
        blockscale.rms_norm(np.ones(4, np.float32), 4, np.full(4, 1j))
