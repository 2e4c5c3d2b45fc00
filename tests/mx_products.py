"""Judges MXLinear by float64 products of operands that the reference has quantized."""

import torch
from mx_data import E4M3, FP8, expected_rowwise

from blockscale.formats.microscaling import dequantize


def rounded(x, fp8=E4M3):
    """The values that a matrix has in row-wise MXFP8, padded with zeros to whole blocks."""
    x = torch.nn.functional.pad(x.detach().float().cpu(), (0, -x.shape[1] % 32)).numpy()
    data, scales = expected_rowwise(x, fp8)
    return torch.from_numpy(dequantize(data, scales[: len(x), : x.shape[1] // 32], FP8[fp8])).double()


def assert_product(result, a, b, bias=0):
    """Allows float32 summation in any order, then one rounding."""
    exact = a @ b.T + bias
    bound = (
        a.shape[1] * 2**-23 * (a.abs() @ b.abs().T + abs(bias)) + torch.finfo(result.dtype).eps * exact.abs()
    )
    assert ((result.detach().cpu().double().reshape(exact.shape) - exact).abs() <= bound).all()


def assert_matches_float64(layer, tokens):
    generator, weight = torch.Generator().manual_seed(0), layer.weight
    x, dy = (torch.randn(*tokens, size, generator=generator).to(weight) for size in weight.shape[::-1])
    y = layer(x.requires_grad_())
    y.backward(dy)
    assert (y.shape, y.dtype) == (dy.shape, dy.dtype)
    dx, x, dy = x.grad, x.reshape(-1, x.shape[-1]), dy.reshape(-1, dy.shape[-1])
    assert_product(y, rounded(x), rounded(weight), layer.bias.detach().cpu().double())
    assert_product(dx, rounded(dy, layer.grad_dtype), rounded(weight.T))
    assert_product(weight.grad, rounded(dy.T, layer.grad_dtype), rounded(x.T))
    torch.testing.assert_close(layer.bias.grad, dy.double().sum(0).to(dy.dtype))
