"""The compiled codecs against the golden bytes and the references, on every path."""

import ml_dtypes
import numpy as np
import pytest
from peers import GOLDEN
from weights import awkward_rows, hostile_rows, importances

from blockscale import formats
from blockscale.formats import BLOCK_FORMATS, ROCM_FORMATS
from blockscale.kernels.codec import decode_rows, encode_rows, largest_magnitude

BLOCKS = dict(np.load(GOLDEN / "blocks.npz"))


def each(formats_):
    return pytest.mark.parametrize("fmt", formats_, ids=lambda fmt: fmt.name)


@each([fmt for fmt in BLOCK_FORMATS if f"{fmt.name}.x" in BLOCKS])
def test_golden_bytes(fmt, isa):
    for key in (key for key in BLOCKS if key.startswith(f"{fmt.name}.")):
        _, source, *vector = key.split(".")
        data = encode_rows(BLOCKS[source], fmt, importance=BLOCKS[vector[0]] if vector else None).data
        np.testing.assert_array_equal(data.ravel(), BLOCKS[key], err_msg=key)


@each(BLOCK_FORMATS)
def test_encoder_equals_the_reference(fmt, isa):
    x = awkward_rows(3, 512)[:-1]  # no whole number of vectors
    for importance in importances(3, 512):
        for search in {False, fmt.has_search}:
            data = encode_rows(x, fmt, importance=importance, search=search).data
            np.testing.assert_array_equal(data, fmt.encode(x, importance, search))


@each(ROCM_FORMATS)
def test_rocm_encoder_equals_the_reference_on_hostile_input(fmt, isa):
    x = hostile_rows(4)
    broken = np.resize(np.float32([1, -1, np.nan, np.inf, 3e38, 0, 1e-40]), 256)
    for importance in (*importances(4), broken):
        np.testing.assert_array_equal(
            encode_rows(x, fmt, importance=importance).data, fmt.encode(x, importance)
        )


@each([formats.Q4_0_ROCMFP4, formats.Q4_0_ROCMFP4_FAST])
def test_bfloat16_by_table_gives_the_bytes_of_the_search(fmt, isa):
    """Every pattern is a group's peak, over values of three kinds: spread out, bunched, and with ties."""
    rng, peaks = np.random.default_rng(8), np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16)
    shape = 2**16, fmt.group_size
    for shares in (
        rng.uniform(-1, 1, shape) ** 3,
        rng.uniform(0.7, 1, shape),
        rng.integers(-8, 9, shape) / 8,
    ):
        with np.errstate(all="ignore"):
            x = (shares.astype("f4") * peaks.astype("f4")[:, None]).astype(ml_dtypes.bfloat16)
        x[range(2**16), rng.integers(fmt.group_size, size=2**16)] = peaks
        x = x.reshape(-1, 32)[:-3]
        np.testing.assert_array_equal(encode_rows(x, fmt).data, encode_rows(x.astype("f4"), fmt).data)

    x = (rng.standard_t(5, (41, 96)) * rng.lognormal(-3, 1, (41, 1))).astype(ml_dtypes.bfloat16)
    done, exact = encode_rows(x, fmt), x.astype("f4")
    np.testing.assert_array_equal(done.data, fmt.encode(exact))
    assert done.error == pytest.approx(((fmt.decode(done.data) - exact) ** 2).sum(), rel=1e-5)
    assert done.energy == pytest.approx((exact**2).sum(), rel=1e-5)


@each(BLOCK_FORMATS)
def test_decoder_equals_the_reference_on_any_bytes(fmt, isa):
    data = np.random.default_rng(5).integers(0, 256, (401, 3 * fmt.block_bytes), np.uint8)
    values, expected = decode_rows(data, fmt), fmt.decode(data)
    np.testing.assert_array_equal(values, expected)
    np.testing.assert_array_equal(np.signbit(values[values == 0]), np.signbit(expected[values == 0]))


@each(BLOCK_FORMATS)
def test_extreme_importance_gives_valid_finite_blocks(fmt):
    x = (np.random.default_rng(6).standard_normal((16, 256)) * np.repeat([1e-20, 0.02], 8)[:, None]).astype(
        "f4"
    )
    for importance in (*importances(6)[2:], *(np.full(256, q, "f4") for q in (0, 1e-30, 1e10))):
        data = encode_rows(x, fmt, importance=importance, search=True).data
        assert not fmt.invalid_blocks(data).any()
        assert np.isfinite(fmt.decode(data)).all()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_sixteen_bit_input_a_divisor_and_the_reported_sums(dtype, isa):
    x = np.random.default_rng(7).standard_normal((5, 64)).astype(dtype)
    scaled = x.astype(np.float32) / np.float32(0.3)
    done = encode_rows(x, formats.NVFP4, divisor=0.3)
    np.testing.assert_array_equal(done.data, formats.NVFP4.encode(scaled))
    assert done.error == pytest.approx(((formats.NVFP4.decode(done.data) - scaled) ** 2).sum(), rel=1e-5)
    assert done.energy == pytest.approx((scaled**2).sum(), rel=1e-5)


@each([formats.F16, formats.BF16])
def test_every_sixteen_bit_pattern_and_tie_converts_as_numpy_does(fmt, isa):
    patterns = np.arange(2**16, dtype=np.uint16).view(fmt.dtype)[None]
    with np.errstate(all="ignore"):
        wide = patterns.astype(np.float32)
        np.testing.assert_array_equal(encode_rows(patterns, formats.F32).data.view(np.float32), wide)
        ties = (wide[:, 1:] / 2 + wide[:, :-1] / 2).view(np.int32)
        x = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
        x[0, :3] = 65519.99, 65520, 1e9
        expected = x.astype(fmt.dtype).astype(np.float32)
        np.testing.assert_array_equal(encode_rows(x, fmt).data.view(fmt.dtype).astype(np.float32), expected)


def test_largest_magnitude(isa):
    x = np.float32([1, -7, 3] * 11)
    assert largest_magnitude(x) == 7
    x[-1] = np.nan
    assert np.isnan(largest_magnitude(x))
