"""The Triton kernels against the CPU's bytes, through the public API.

These run on a GPU if there is one. Otherwise test_without_a_gpu.py runs them in Triton's interpreter.
"""

import os

import numpy as np
import pytest
import torch
from mx_data import E4M3, E5M2, FP8, every_pattern, fields, hostile_matrix, noise
from mx_products import assert_matches_float64

from blockscale import arrays, mx
from blockscale.arrays import same_kind
from blockscale.mx import operations
from blockscale.torch import MXLinear, gemm

pytest.importorskip("triton")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
pytestmark = pytest.mark.skipif(not (INTERPRETED or torch.cuda.is_available()), reason="needs a GPU")
each_variant = pytest.mark.parametrize(
    ("dtype", "fp8"), [("bfloat16", E4M3), ("bfloat16", E5M2), ("float16", E5M2), ("float32", E4M3)]
)


@pytest.fixture(autouse=True)
def interpreter_takes_all_tensors(monkeypatch):
    if INTERPRETED:
        for module in (arrays, operations, gemm):
            monkeypatch.setattr(module, "on_gpu", arrays.is_tensor)


def on_device(array):
    return same_kind(array, torch.empty(0)).to(DEVICE)


def assert_same_bytes(tensor, expected):
    for ours, theirs in zip(fields(tensor), fields(expected), strict=True):
        np.testing.assert_array_equal(None if ours is None else ours.cpu(), theirs)


def assert_same_values(tensor, expected):
    np.testing.assert_array_equal(tensor.dequantize().float().cpu(), expected.dequantize().astype(np.float32))


def test_tensors_reach_triton():
    assert operations.kernels_for(on_device(noise(32, 32))).__name__ == "blockscale.gpu.launch"


@each_variant
def test_every_pattern(dtype, fp8):
    x, quantizer = hostile_matrix(dtype), mx.MXFP8Quantizer(fp8)
    assert_same_bytes(quantizer(on_device(x)), quantizer(x))


@each_variant
def test_transposing_and_dequantizing_under_every_scale(dtype, fp8):
    x, quantizer = every_pattern(dtype), mx.MXFP8Quantizer(fp8)
    scales = np.random.default_rng(0).permutation(2048).astype(np.uint8).reshape(8, 256)
    result = quantizer.quantize_rowwise_transpose(on_device(x), on_device(scales))
    expected = quantizer.quantize_rowwise_transpose(x, scales)
    assert_same_bytes(result, expected)
    assert_same_values(result, expected)


@pytest.mark.parametrize("swizzle", [False, True])
@pytest.mark.parametrize("shape", [(32, 32), (2, 80, 96), (96, 544), (0, 32)], ids=str)
def test_ragged_shapes_in_each_direction(shape, swizzle):
    x = noise(*shape)
    for rowwise in (True, False):
        quantizer = mx.MXFP8Quantizer(E4M3, rowwise=rowwise, columnwise=not rowwise)
        quantizer.optimize_for_gemm = swizzle
        result, expected = quantizer(on_device(x)), quantizer(x)
        assert_same_bytes(result, expected)
        assert_same_values(result, expected)
    result = quantizer.quantize_rowwise_transpose(on_device(x), quantizer.columnwise_scales(on_device(x)))
    assert_same_bytes(result, quantizer.quantize_rowwise_transpose(x, quantizer.columnwise_scales(x)))


def test_swizzle_zeroes_the_padding():
    scales = np.random.default_rng(0).integers(1, 256, (256, 8), np.uint8)
    result = mx.swizzle_scales(on_device(scales), (160, 160))
    np.testing.assert_array_equal(result.cpu(), mx.swizzle_scales(scales, (160, 160)))


@pytest.mark.parametrize("grad_dtype", FP8, ids=lambda fp8: fp8.name)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_linear_layer(grad_dtype, dtype):
    layer = MXLinear(160, 96, device=DEVICE, dtype=dtype, grad_dtype=grad_dtype)
    assert_matches_float64(layer, tokens=(70,))
