"""What Triton's interpreter cannot show: streams, graphs, and sizes that take a GPU."""

import pytest
import torch
from mx_data import E4M3, FP8, fields
from mx_products import assert_matches_float64

from blockscale import mx
from blockscale.torch import MXLinear

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def noise(*shape):
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def needs_gib(count):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < count * 2**30:
        pytest.skip(f"needs {count} GiB free on the GPU")


def every_call(x, layer):
    quantizer = mx.MXFP8Quantizer(E4M3)
    quantizer.optimize_for_gemm = True
    both, turned = quantizer(x), quantizer.quantize_rowwise_transpose(x, quantizer.columnwise_scales(x))
    y = layer(x := x.detach().requires_grad_())
    gradients = torch.autograd.grad(y, (x, *layer.parameters()), y)
    return *fields(both), *fields(turned)[:2], both.dequantize(), y.detach(), *gradients


def test_calls_follow_the_current_stream():
    x, later, layer = noise(160, 96), noise(160, 96), MXLinear(96, 64, device="cuda", dtype=torch.bfloat16)
    expected = every_call(later, layer)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        every_call(x, layer)  # so that no allocation waits for the device below
        torch.cuda._sleep(200_000_000)  # a launch on another stream would read the old values
        results = every_call(x.copy_(later), layer)
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, expected))


def test_a_graph_replays_with_new_values():
    x, layer = noise(160, 96), MXLinear(96, 64, device="cuda", dtype=torch.bfloat16)
    every_call(x, layer)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = every_call(x, layer)
    for _ in range(2):
        x.normal_()
        layer.reset_parameters()
        graph.replay()
        assert all(map(torch.equal, results, every_call(x, layer)))


def test_casts_past_two_to_the_32_elements():
    needs_gib(32)
    x, quantizer = noise(2**16 + 128, 2**16), mx.MXFP8Quantizer(E4M3)
    both = quantizer(x)
    turned = quantizer.quantize_rowwise_transpose(x, both._columnwise_scale_inv)
    values = both.dequantize()
    for top in (0, 2**15, 2**16):
        rows, blocks = slice(top, top + 128), slice(top // 32, top // 32 + 4)
        expected = quantizer(x[rows].cpu())
        for field, part, theirs in zip(
            fields(both), (rows, rows, rows, blocks), fields(expected), strict=True
        ):
            assert torch.equal(field[part].cpu(), theirs)
        assert torch.equal(turned._rowwise_data[:, rows].cpu(), expected._columnwise_data.t())
        assert torch.equal(values[rows].cpu(), expected.dequantize())


@torch.no_grad()
@pytest.mark.parametrize("features", [(4096, 32), (32, 4096)], ids=str)
def test_products_past_two_to_the_31_elements(features):
    needs_gib(16)
    x, layer = noise(2**19 + 128, features[0]), MXLinear(*features, device="cuda", dtype=torch.bfloat16)
    torch.testing.assert_close(layer(x)[-256:], layer(x[-256:]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_products_of_many_tiles(dtype):
    assert_matches_float64(MXLinear(1056, 2240, device="cuda", dtype=dtype), tokens=(150,))


@pytest.mark.parametrize("fp8", FP8, ids=lambda fp8: fp8.name)
def test_every_float32_gets_the_code_that_integer_arithmetic_gives(fp8, use_tuning):
    from blockscale.gpu.tuning import PORTABLE, tuning_for

    needs_gib(2)
    quantizer, ones = mx.MXFP8Quantizer(fp8), torch.full((256, 8192), 127, dtype=torch.uint8, device="cuda")
    for start in range(-(2**31), 2**31, 2**26):
        x = torch.arange(start, start + 2**26, device="cuda").int().view(torch.float32).view(8192, 8192)
        codes = []
        for tuning in (tuning_for(x.device), PORTABLE):
            use_tuning(tuning, all_tensors=False)
            codes.append(quantizer.quantize_rowwise_transpose(x, ones)._rowwise_data)
        assert torch.equal(*codes)


def test_calls_work_under_torch_compile():
    x, layer = noise(160, 96), MXLinear(96, 64, device="cuda", dtype=torch.bfloat16)
    results = torch.compile(every_call, backend="eager")(x, layer)
    assert all(map(torch.equal, results, every_call(x, layer)))
    out, out_scales = map(torch.zeros_like, results[4:6])
    cast = torch.compile(mx.mxfp8_scaling_transpose_cast, fullgraph=True, backend="aot_eager")
    cast(x, mx.MXFP8Quantizer(E4M3).columnwise_scales(x), out, out_scales, 160, 96, E4M3, True)
    assert torch.equal(out, results[4]) and torch.equal(out_scales, results[5])
