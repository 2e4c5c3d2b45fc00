import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

import blockscale
from blockscale import mx, tiling
from blockscale.formats import BLOCK_FORMATS
from blockscale.formats.microscaling import MICRO_FORMATS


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


def values_of(operand):
    if isinstance(operand, blockscale.QuantizedTensor):
        return operand.dequantize().double()
    return (operand if torch.is_tensor(operand) else operand.dequantize(dtype=torch.float32)).double()


KINDS = {
    "plain": lambda x: x,
    **{name: lambda x, name=name: mx.quantize(x, name) for name in MICRO_FORMATS},
    "swizzled": lambda x: mx.quantize(x, "mxfp8_e4m3", swizzled=True),
    "row-wise": mx.MXFP8Quantizer(mx.DType.kFloat8E4M3),
    "column-wise": mx.MXFP8Quantizer(mx.DType.kFloat8E4M3, rowwise=False),
    "packed": lambda x: blockscale.pack(x, "f16"),  # which leaves x unrounded
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_operand_multiplies_with_the_others(kind):
    torch.manual_seed(5)
    x, weight, bias = torch.randn(2, 16, 64), torch.randn(96, 64), torch.randn(96)
    for first, second in ((kind, "plain"), ("plain", kind), (kind, kind), ("swizzled", kind)):
        operands = KINDS[first](x), KINDS[second](weight)
        left, right = map(values_of, operands)
        error = blockscale.linear(*operands, bias=bias) - torch.nn.functional.linear(
            left, right, bias.double()
        )
        assert (error.abs() <= 2.0**-20 * (left.abs() @ right.abs().T + bias.abs())).all()  # float32's sums


def test_a_quantized_weight_leaves_the_result_in_the_type_of_x():
    weight = mx.quantize(np.full((3, 32), 64000, np.float16), "mxfp4")  # 65536, which is no float16
    result = blockscale.linear(np.full(32, 2**-10, np.float16), weight)
    assert (result.dtype, result.tolist()) == (np.float16, [2048] * 3)


@pytest.mark.parametrize("quantize", [blockscale.pack, mx.quantize])
def test_a_product_is_prepared_for_a_quantized_weight(quantize):
    rng = np.random.default_rng(6)
    x, weight = rng.standard_normal((16, 64), "f4"), quantize(rng.standard_normal((96, 64), "f4"), "mxfp4")
    bias, out = np.arange(96), np.empty((16, 96), "f4")
    fixed = pickle.loads(pickle.dumps(tiling.prepare(x, weight, bias=bias)))
    assert fixed(x, weight, bias=bias, out=out) is out
    np.testing.assert_array_equal(out, blockscale.linear(x, weight, bias=bias))
    bounded = tiling.prepare(x, weight, bounds=(8, 96, 64))
    np.testing.assert_array_equal(bounded(x[:5], weight), blockscale.linear(x[:5], weight))
    for wrong in (
        lambda: fixed(x[:5], weight, bias=bias),
        lambda: fixed(x, weight),
        lambda: bounded(x, weight),
        lambda: bounded(x[:5], weight.dequantize()),
    ):
        with pytest.raises(ValueError, match="was prepared"):
            wrong()
    for takes_arrays in (blockscale.matmul, tiling.plan, lambda _, b: blockscale.sum(b)):
        with pytest.raises(TypeError, match="is quantized"):
            takes_arrays(x, weight)
