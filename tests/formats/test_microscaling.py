"""The microscaling reference against ml_dtypes, torchao and blocks worked out independently."""

import ml_dtypes
import numpy as np
import pytest
import torch
from mx_data import BF16, crc, every_pattern, known_matrix, noise
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

from blockscale.formats import microscaling as mx

PEERS = {
    mx.MXFP8_E4M3: (ml_dtypes.float8_e4m3fn, torch.float8_e4m3fn),
    mx.MXFP8_E5M2: (ml_dtypes.float8_e5m2, torch.float8_e5m2),
    mx.MXFP6_E2M3: (ml_dtypes.float6_e2m3fn, "fp6_e2m3"),
    mx.MXFP6_E3M2: (ml_dtypes.float6_e3m2fn, "fp6_e3m2"),
    mx.MXFP4: (ml_dtypes.float4_e2m1fn, torch.float4_e2m1fn_x2),
}
each_format = pytest.mark.parametrize("fmt", PEERS, ids=lambda fmt: fmt.name)


def block(*values, size=32):
    return np.float32([[*values, *[0] * (size - len(values))]])


@each_format
def test_elements_equal_ml_dtypes(fmt):
    element, peer = fmt.element, PEERS[fmt][0]
    codes = np.arange(2**element.bits, dtype=np.uint8)
    np.testing.assert_array_equal(element.values, codes.view(peer).astype(np.float32))
    for dtype in (BF16, np.float16, np.float32):
        v = every_pattern(dtype).astype(np.float32)
        v = v[~np.isnan(v)]
        expected = v.clip(-element.largest, element.largest).astype(peer).view(np.uint8)
        np.testing.assert_array_equal(element.encode(v), expected)


@each_format
@pytest.mark.parametrize("rule", mx.SCALE_RULES)
def test_blocks_equal_torchao(fmt, rule):
    """torchao 0.18 is sound for finite bf16 values in blocks whose scale byte is not 0."""
    peaks = np.arange(20 << 7, 254 << 7, dtype=np.uint16).view(BF16).astype(np.float32)[:, None]
    x = (peaks * np.random.default_rng(0).uniform(-1, 1, (len(peaks), 32))).astype(BF16).astype(np.float32)
    x[:, :1] = peaks
    their_scales, their_data = to_mx(
        torch.from_numpy(x), PEERS[fmt][1], 32, ScaleCalculationMode[rule.upper()]
    )
    data, scales = mx.quantize(x, fmt, mx.e8m0_rule(rule, fmt.element))
    np.testing.assert_array_equal(scales, their_scales.view(torch.uint8))
    np.testing.assert_array_equal(data, their_data.view(torch.uint8))
    their_values = to_dtype(their_data, their_scales, PEERS[fmt][1], 32, torch.float32)
    np.testing.assert_array_equal(mx.dequantize(data, scales, fmt), their_values)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ((1, -0.3, 0), ["77 78 ea 00", "77 78 ea 00", "70 78 f1 00"]),
        ((448, 17, 19), ["7f 7e 58 5a", "7f 7e 58 5a", "78 7b 68 69"]),
        ((449, 1, 0), ["80 76 30 00", "7f 7e 38 00", "79 77 54 00"]),
        ((2.0**-127, 2.0**-130, 0), ["00 38 20 00", "00 38 20 00", "00 3c 30 00"]),
        ((np.inf, 1, -1), ["fe 7e 00 80", "fe 7e 00 80", "fe 7b 00 80"]),
        ((np.nan, 1, -1), ["77 7f 78 f8", "77 7f 78 f8", "70 7f 78 f8"]),
        ((0, -0.0, 0), ["00 00 80 00"] * 3),
    ],
)
def test_known_blocks(values, expected):
    cases = (mx.MXFP8_E4M3, "rceil"), (mx.MXFP8_E4M3, "floor"), (mx.MXFP8_E5M2, "rceil")
    results = [mx.quantize(block(*values), fmt, mx.e8m0_rule(rule, fmt.element)) for fmt, rule in cases]
    assert [bytes([scales[0, 0], *data[0, :3]]).hex(" ") for data, scales in results] == expected


@pytest.mark.parametrize("fmt", [mx.MXFP6_E2M3, mx.MXFP4], ids=lambda fmt: fmt.name)
def test_nan_spoils_a_block_that_cannot_hold_it(fmt):
    data, scales = mx.quantize(block(1, np.nan, -2), fmt, mx.e8m0_rule("floor", fmt.element))
    assert scales.item() == 255 and not data.any()
    assert np.isnan(mx.dequantize(data, scales, fmt)).all()


def test_known_fp4_tensors():
    x = known_matrix()
    assert [*map(crc, mx.quantize(x, mx.MXFP4, mx.e8m0_rule("floor", mx.E2M1)))] == ["0f0636df", "9bbcdfba"]
    rule = mx.nvfp4_rule(float(abs(x).max()))
    assert [*map(crc, mx.quantize(x, mx.NVFP4, rule))] == ["c332ad3f", "cca6c612"]


def test_known_nvfp4_blocks():
    x = np.concatenate([block(3, 1, -0.4, size=16), block(0.1, 0.05, size=16), block(size=16)])
    data, scales = mx.quantize(x, mx.NVFP4, mx.nvfp4_rule(3.0))
    assert scales.tobytes().hex(" ") == "7e 57 00"
    assert data[:, :2].tobytes().hex(" ") == "47 0a 57 00 00 00"
    np.testing.assert_allclose(mx.dequantize(data, scales, mx.NVFP4, 3.0)[0, :3], [3, 1, -0.5], rtol=1e-6)


def test_nvfp4_keeps_subnormal_scales():
    x = noise(1, 16, dtype=np.float32)
    amax = float(abs(x).max()) * 448 * 2**7
    data, scales = mx.quantize(x, mx.NVFP4, mx.nvfp4_rule(amax))
    assert scales.item() == 4  # 2^-7
    assert abs(mx.dequantize(data, scales, mx.NVFP4, amax) - x).max() <= abs(x).max() / 6 * 1.001
