import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

import blockscale
from blockscale import mx
from blockscale.formats import BLOCK_FORMATS


def as_q8(x):
    blocks = x.astype(np.float32).reshape(-1, 32)
    scale = np.abs(blocks).max(axis=1, keepdims=True) / np.float32(127)
    return (np.rint(blocks * (1 / scale)) * scale.astype(np.float64)).reshape(x.shape)


def assert_product(result, x, weights, bias=0):
    """Only float32's rounding may separate it from the product of the rounded operands."""
    x, weights = as_q8(x), weights.astype(np.float64)
    bound = 2.0**-19 * np.abs(x).sum(-1, keepdims=True) * np.abs(weights).max()
    assert (np.abs(result - (x @ weights.T + bias)) <= bound).all()


@pytest.mark.parametrize("fmt", BLOCK_FORMATS, ids=lambda fmt: fmt.name)
def test_every_format_against_float64(fmt, isa):
    rng = np.random.default_rng(0)
    values, x = rng.standard_normal((45, 1280), np.float32), rng.standard_normal((19, 1280), np.float32)
    values[0], values[1], x[0] = 127, -127, 1  # the extreme levels against the extreme activation
    data, bias = fmt.encode(values[:4]), rng.standard_normal(45)
    data = np.concatenate([data, blockscale.encode(values[4:], fmt.name)])
    weight = blockscale.QuantizedTensor(data, fmt.name)
    batch = blockscale.linear(x, weight, bias=bias)
    assert_product(batch, x, fmt.decode(data), bias)
    np.testing.assert_array_equal(blockscale.linear(x[1], weight, bias=bias), batch[1])


def test_every_batch_size_and_thread_count_gives_the_same_rows(isa, monkeypatch):
    rng = np.random.default_rng(1)
    weight, x = (
        blockscale.pack(rng.standard_normal((700, 576)), "q4_0_rocmfp4"),
        rng.standard_normal((261, 576), "f4"),
    )
    expected = blockscale.linear(x, weight)
    assert_product(expected, x, weight.dequantize())
    for tokens, threads in zip((0, 1, 2, 3, 5, 8, 9, 129), "31313131", strict=True):
        monkeypatch.setenv("BLOCKSCALE_THREADS", threads)
        np.testing.assert_array_equal(blockscale.linear(x[:tokens], weight), expected[:tokens])


def test_a_tensor_scale_keeps_small_nvfp4_weights():
    rng = np.random.default_rng(2)
    values, x = rng.standard_normal((40, 128), "f4") * 1e-5, rng.standard_normal((2, 3, 128), "f4")
    weight = pickle.loads(pickle.dumps(blockscale.pack(values, "nvfp4")))
    assert np.linalg.norm(weight.dequantize() - values) < 0.11 * np.linalg.norm(values)
    assert_product(blockscale.linear(x, weight), x, weight.dequantize())


def test_torch_sixteen_bit_strided_input_and_plain_weights():
    torch.manual_seed(3)
    values, x = torch.randn(40, 64), torch.randn(64, 5).bfloat16().T
    weight = blockscale.pack(values, "q8_0")
    exact = blockscale.linear(x.float(), weight)
    assert torch.equal(blockscale.linear(x, weight), exact.bfloat16())
    assert torch.equal(blockscale.linear(x, weight, out=torch.empty(5, 40)), exact)
    for plain in (values.half(), blockscale.pack(values, "f16")):
        torch.testing.assert_close(blockscale.linear(x.float(), plain), x.float() @ values.half().float().T)
    with pytest.raises(ValueError, match=r"\(N, K\)"):
        blockscale.linear(x[:, :32], weight)


def test_zeros_and_nan_stay_in_their_own_row():
    x = np.ones((3, 64), bfloat16)
    x[0], x[1, 40] = 0, np.nan
    result = blockscale.linear(x, blockscale.pack(np.ones((2, 64)), "q4_0"))
    np.testing.assert_array_equal(result[:, 0].astype("f4"), [0, np.nan, 64])


def test_the_weight_is_packed_once_and_never_dequantized():
    x, data = np.ones(4096, np.float32), np.full((2048, 2304), 0x11, np.uint8)
    blockscale.linear(x, blockscale.QuantizedTensor(data, "q4_0_rocmfp4"))  # compiles
    weight, peaks = blockscale.QuantizedTensor(data, "q4_0_rocmfp4"), []
    for _ in range(2):
        tracemalloc.start()
        blockscale.linear(x, weight)
        peaks.append(tracemalloc.get_traced_memory()[1] / data.nbytes)
        tracemalloc.stop()
    assert peaks[0] < 1.05
    assert peaks[1] < 0.05


def test_two_mxfp8_tensors(isa):
    torch.manual_seed(4)
    x = mx.MXFP8Quantizer(mx.DType.kFloat8E5M2)(torch.randn(2, 16, 576).bfloat16())
    swizzling = mx.MXFP8Quantizer(mx.DType.kFloat8E4M3)
    swizzling.optimize_for_gemm = True
    weight = swizzling(torch.randn(96, 576) * 2.0 ** torch.randint(-9, 9, (96, 1)))
    left, right = (operand.dequantize(dtype=torch.float32).double() for operand in (x, weight))
    result = blockscale.linear(x, weight, dtype=torch.float32)
    assert ((result - left @ right.T).abs() <= 2.0**-20 * left.abs() @ right.abs().T).all()
