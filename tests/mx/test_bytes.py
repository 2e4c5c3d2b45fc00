"""The CPU kernels against known checksums, torchao and the reference, on every path."""

import os
import tracemalloc

import numpy as np
import pytest
import torch
from mx_data import (
    BF16,
    E4M3,
    E5M2,
    FP8,
    KNOWN_CRCS,
    crc,
    every_pattern,
    expected_rowwise,
    fields,
    hostile_matrix,
    known_matrix,
    noise,
    padded,
    swizzled,
)
from numpy.testing import assert_array_equal
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.utils import to_blocked

from blockscale import mx
from blockscale.formats import microscaling as reference

each_fp8 = pytest.mark.parametrize("fp8", FP8, ids=lambda fp8: fp8.name)
each_variant = pytest.mark.parametrize(
    ("dtype", "fp8"), [("bfloat16", E4M3), ("bfloat16", E5M2), ("float16", E5M2), ("float32", E4M3)]
)


@each_fp8
@pytest.mark.parametrize("swizzle", [False, True])
def test_known_checksums(fp8, swizzle, isa):
    x, quantizer = known_matrix(), mx.MXFP8Quantizer(fp8)
    quantizer.optimize_for_gemm = swizzle
    transposed = quantizer.quantize_rowwise_transpose(x, quantizer.columnwise_scales(x))
    expected = [known[i] for known in KNOWN_CRCS[fp8].values() for i in (0, 1 + swizzle)]
    assert [*map(crc, (*fields(quantizer(x)), *fields(transposed)[:2]))] == expected


@each_variant
def test_every_pattern_in_both_directions(dtype, fp8, isa):
    x = hostile_matrix(dtype)
    expected = *expected_rowwise(x, fp8), *(part.T for part in expected_rowwise(x.T, fp8))
    for ours, theirs in zip(fields(mx.MXFP8Quantizer(fp8)(x)), expected, strict=True):
        assert_array_equal(ours, theirs)
    assert_array_equal(mx.MXFP8Quantizer(fp8, columnwise=False)(x)._rowwise_data, expected[0])
    assert_array_equal(mx.MXFP8Quantizer(fp8, rowwise=False)(x)._columnwise_data, expected[2])


@each_variant
def test_every_pattern_under_given_scales(dtype, fp8, isa):
    """Scales are trusted, so each meets values that are far too large and far too small."""
    x, quantizer = every_pattern(dtype), mx.MXFP8Quantizer(fp8)
    for scale in (0, 1, 10, 11, 17, 18, 19, 100, 112, 127, 140, 247, 253, 254, 255):
        scales = np.full((8, 256), scale, np.uint8)
        expected = reference.cast(x.T, scales.T, FP8[fp8], reference.ScaleRule())
        assert_array_equal(
            quantizer.quantize_rowwise_transpose(x, scales)._rowwise_data, expected, f"{scale}"
        )


@pytest.mark.parametrize("fmt", reference.MICRO_FORMATS.values(), ids=lambda fmt: fmt.name)
def test_every_format_and_rule(fmt, isa):
    x = hostile_matrix(BF16)[:-3, : -fmt.block_size]
    if fmt.tensor_scale:
        cases = [({"amax": amax}, reference.nvfp4_rule(amax)) for amax in (0.0, 2.0**-140, 3.0, 2.0**127)]
    else:
        cases = [
            ({"scale_rule": name}, reference.e8m0_rule(name, fmt.element)) for name in reference.SCALE_RULES
        ]
    for options, rule in cases:
        data, scales = reference.quantize(x, fmt, rule)
        result = mx.quantize(x, fmt.name, **options)
        assert_array_equal(result.data, data)
        assert_array_equal(result.scales, padded(scales))
        result = mx.quantize(x, fmt.name, swizzled=True, **options)
        assert_array_equal(result.scales.ravel(), swizzled(padded(scales)))
        assert_array_equal(
            result.dequantize(dtype=np.float32), reference.dequantize(data, scales, fmt, result.amax)
        )


def test_nvfp4_finds_its_tensor_scale_past_nan():
    x = known_matrix()
    result = mx.quantize(x, "nvfp4")
    assert (crc(result.data), crc(result.scales[:160, :6])) == ("c332ad3f", "cca6c612")
    x[0, 1] = np.nan
    assert mx.quantize(x, "nvfp4").amax == result.amax


def test_float32_scales_step_at_the_right_ulp(isa):
    limits = np.ldexp(np.float32(448), np.arange(-140, 119)).view(np.int32)
    x = np.zeros((len(limits) * 64, 32), np.float32)
    x[:, 7] = (limits[:, None] + np.arange(-4, 60, dtype=np.int32)).view(np.float32).ravel()
    assert_array_equal(mx.quantize(x, "mxfp8_e4m3").scales, expected_rowwise(x, E4M3)[1])


@each_fp8
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_every_code_under_every_scale(fp8, dtype):
    data = np.tile(np.arange(256, dtype=np.uint8), (256, 1))
    scales = np.tile(np.arange(256, dtype=np.uint8)[:, None], (1, 8))
    with np.errstate(all="ignore"):
        values = data.view("float8_e4m3fn" if fp8 == E4M3 else "float8_e5m2").astype(np.float32)
        expected = (values * scales[:, :1].view("float8_e8m0fnu").astype(np.float32)).astype(dtype)
    quantizer = mx.MXFP8Quantizer(fp8, rowwise=False)
    columnwise = quantizer.make_empty((256, 256), dtype=dtype)
    columnwise._columnwise_data[...], columnwise._columnwise_scale_inv[...] = data.T, scales.T
    for result in (
        quantizer.create_tensor_from_data(data, scales, dtype, fp8).dequantize(),
        columnwise.dequantize().T,
    ):
        assert result.dtype == dtype
        assert_array_equal(result.astype(np.float32), expected.astype(np.float32))


@each_fp8
@pytest.mark.parametrize("shape", [(32, 32), (96, 160), (288, 1120)])
def test_torch_tensors_equal_torchao(fp8, shape):
    x = torch.from_numpy(noise(*shape, dtype=np.float32)).bfloat16()
    quantizer = mx.MXFP8Quantizer(fp8)
    quantizer.optimize_for_gemm = True
    row_data, row_scales, column_data, column_scales = fields(quantizer(x))
    element = torch.float8_e4m3fn if fp8 == E4M3 else torch.float8_e5m2
    for source, data, scales in (
        (x, row_data, row_scales),
        (x.t().contiguous(), column_data.t(), column_scales),
    ):
        their_scales, their_data = to_mx(source, element, 32, ScaleCalculationMode.RCEIL)
        assert torch.equal(data, their_data.view(torch.uint8))
        assert torch.equal(scales.flatten(), to_blocked(their_scales.view(torch.uint8)).flatten())


@pytest.mark.parametrize("threads", ["1", "3"])
@pytest.mark.parametrize("offset", [0, 16])
def test_large_outputs_aligned_or_not(threads, offset, isa, monkeypatch, many_cpus):
    monkeypatch.setenv("BLOCKSCALE_THREADS", threads)
    rows, cols = 2112, 2080
    x, quantizer = np.tile(noise(352, cols), (6, 1)), mx.MXFP8Quantizer(E4M3)
    expected = quantizer(x)
    room = np.zeros(rows * cols + 192, np.uint8)
    start = -room.ctypes.data % 64 + offset
    out, out_scales = room[start : start + x.size].reshape(cols, rows), np.empty((2176, 68), np.uint8)
    mx.mxfp8_scaling_transpose_cast(x, expected._columnwise_scale_inv, out, out_scales, rows, cols)
    assert_array_equal(out, expected._columnwise_data.T)
    assert_array_equal(out_scales, expected._columnwise_scale_inv.T)
    assert not room[:start].any() and not room[start + x.size :].any()


def test_the_fused_operation_makes_no_copy():
    x, quantizer = noise(1024, 1024), mx.MXFP8Quantizer(E4M3)
    scales = quantizer.columnwise_scales(x)
    out = fields(quantizer.quantize_rowwise_transpose(x, scales))[:2]
    tracemalloc.start()
    mx.mxfp8_scaling_transpose_cast(x, scales, *out, 1024, 1024, E4M3, True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 100


@pytest.mark.skipif(
    not os.environ.get("BLOCKSCALE_TEST_HUGE"), reason="needs 7 GB; set BLOCKSCALE_TEST_HUGE=1"
)
def test_offsets_past_32_bits():
    rows, cols = 2**16 + 128, 2**15
    x, corner = np.zeros((rows, cols), BF16), noise(128, 128)
    x[-128:, -128:] = corner
    quantizer = mx.MXFP8Quantizer(E4M3)
    both = quantizer(x)
    for ours, theirs in zip(fields(both), fields(quantizer(corner)), strict=True):
        assert_array_equal(ours[-theirs.shape[0] :, -theirs.shape[1] :], theirs)
    scales = both._columnwise_scale_inv
    del both
    transposed = quantizer.quantize_rowwise_transpose(x, scales)
    assert_array_equal(transposed._rowwise_data[-128:, -128:], expected_rowwise(corner.T, E4M3)[0])
    expected = quantizer(corner.T).dequantize().astype(np.float32)
    assert_array_equal(transposed.dequantize()[-128:, -128:].astype(np.float32), expected)
