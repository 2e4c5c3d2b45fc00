"""MXLinear on the CPU."""

import copy

import pytest
import torch
from mx_data import E4M3, E5M2
from mx_products import assert_matches_float64, assert_product, rounded
from torch import nn

from blockscale import BlockscaleError
from blockscale.torch import MXLinear, swap_linear_layers


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("grad_dtype", "dtype"), [(E4M3, torch.bfloat16), (E5M2, torch.float32)], ids=str)
@pytest.mark.parametrize("tokens", [(), (64,), (3, 47)], ids=str)
def test_products_match_float64(grad_dtype, dtype, tokens):
    assert_matches_float64(MXLinear(160, 96, dtype=dtype, grad_dtype=grad_dtype), tokens)


def test_no_tokens():
    layer, x = MXLinear(32, 64), torch.zeros(2, 0, 32, requires_grad=True)
    y = layer(x)
    y.sum().backward()
    assert (y.shape, x.grad.shape) == ((2, 0, 64), x.shape)
    assert not layer.weight.grad.any() and not layer.bias.grad.any()


@pytest.mark.parametrize(("trains_weight", "payloads"), [(True, [(64, 128), (64, 96)]), (False, [(64, 128)])])
def test_saves_only_the_quantized_transposes_it_needs(trains_weight, payloads):
    layer, saved = MXLinear(64, 128).requires_grad_(trains_weight), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: None):
        layer(torch.randn(90, 64, requires_grad=True))
    assert {tensor.dtype for tensor in saved} == {torch.uint8}
    assert [tensor.shape for tensor in saved[::2]] == payloads


def test_autocast_sets_the_output_type_alone():
    layer, x = MXLinear(64, 32, bias=False), torch.randn(40, 64, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
    y.sum().backward()
    assert (y.dtype, x.grad.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32, torch.float32)
    assert_product(y, rounded(x), rounded(layer.weight))


def test_swapping_keeps_parameters_and_state():
    shared = nn.Linear(64, 64)
    model = nn.Sequential(
        nn.Linear(32, 64), shared, nn.ReLU(inplace=True), shared, nn.Linear(64, 32), nn.Linear(32, 5)
    )
    plain, parameters = copy.deepcopy(model), [*map(id, model.parameters())]
    assert swap_linear_layers(model, grad_dtype=E5M2, include=lambda name, _: name != "4") == ["0", "1"]
    assert [*map(id, model.parameters())] == parameters
    assert type(model[3]) is MXLinear and model[3].grad_dtype == E5M2
    plain.load_state_dict(model.state_dict())
    x = torch.randn(2, 9, 32)
    for network in (model, plain):
        network(x).square().sum().backward()
    assert 0 < (model[0].weight.grad - plain[0].weight.grad).norm() < 0.3 * plain[0].weight.grad.norm()


def test_torch_compile_compiles_what_lies_around_the_layer():
    layer, x, graphs = MXLinear(32, 64), torch.randn(9, 32, requires_grad=True), []

    def network(x):
        return layer(x.sin()).cos()

    def recording_backend(graph, _):
        graphs.append([node.target for node in graph.graph.nodes if node.op.startswith("call")])
        return graph

    results = []
    for function in (network, torch.compile(network, backend=recording_backend)):
        y = function(x)
        results.append((y, *torch.autograd.grad(y.sum(), (x, *layer.parameters()))))
    assert graphs == [["sin"], ["cos"]]
    assert all(map(torch.equal, *results))


def test_bad_layers_and_inputs_are_refused():
    with pytest.raises(BlockscaleError, match="multiples of 32"):
        MXLinear(48, 64)
    with pytest.raises(TypeError, match="kFloat8E5M2"):
        MXLinear(32, 32, grad_dtype=torch.float16)
    with pytest.raises(RuntimeError, match="must be 32"):
        MXLinear(32, 32)(torch.zeros(32, 64))
    with pytest.raises(RuntimeError, match="autocast"):
        MXLinear(32, 32)(torch.zeros(32, dtype=torch.bfloat16))


def test_swapped_encoder_layers_stay_in_mxfp8_without_gradients():
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 5, 64)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    swap_linear_layers(model)
    expected = model(x, src_key_padding_mask=padding)
    with torch.no_grad():
        torch.testing.assert_close(model(x, src_key_padding_mask=padding), expected, atol=5e-3, rtol=0)
