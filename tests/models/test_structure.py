"""An architecture is a function over any Ops, and the tracer sees all that it does."""

import numpy as np
import pytest
import torch
from eager_ops import EagerOps
from random_sublayers import RandomModel
from tiny_models import MODELS, TOKENS, save_tiny_model, values_of

from blockscale.models.architecture import network_for
from blockscale.models.folds import folds_of
from blockscale.models.ops import NO_ROTATION, KeyValues, Parameter, Sublayer
from blockscale.models.source import open_model
from blockscale.models.structure import Structure
from blockscale.models.tracer import Node, trace_of

STREAM = (Node("input", (), (8,)),)


@pytest.mark.parametrize("name", [name for name in MODELS if "vision" not in name])
def test_eager_torch_gives_transformers_logits_and_gradients(name, tmp_path):
    reference, model = save_tiny_model(name, tmp_path), open_model(tmp_path)
    tensors = {name: torch.tensor(values, requires_grad=True) for name, values in values_of(model).items()}
    found = EagerOps(tensors, TOKENS).run(network_for(model))
    expected = reference(input_ids=torch.tensor([TOKENS]), use_cache=False).logits[0]
    for logits in (found, expected):
        logits.logsumexp(-1).sum().backward()
    gradient = reference.get_input_embeddings().weight.grad
    # Both are float32 throughout, so only the order of sums differs.
    torch.testing.assert_close(found, expected, atol=1e-3 * expected.std().item(), rtol=0)
    torch.testing.assert_close(
        tensors["token_embd.weight"].grad, gradient, atol=1e-3 * gradient.max().item(), rtol=0
    )

    structure = Structure(network_for(model))
    nodes = [node for trace in (structure.embedding, *structure.body, structure.head) for node in trace.nodes]
    traced = {parameter.name for node in nodes for parameter in node.parameters}
    assert traced == {own for own in tensors if not own.endswith(("rope_freqs.weight", "_exps.scale"))}


def test_any_scales_may_be_folded_where_the_tracer_allows():
    count = 0
    for seed in range(150):
        model = RandomModel(seed)
        tensors = {name: values.astype(np.float64) for name, values in model.tensors.items()}
        for trace, fold in [(own, fold) for own in model.traces for fold in folds_of(own, ())]:
            scales, count = model.random.lognormal(size=len(fold.rows)), count + 1
            for value, feeds in fold.feeds.items():
                for matrix in trace.readers[value]:
                    tensors[matrix.name] *= scales[feeds]
            for name, _ in fold.source.parameters:
                is_matrix = fold.source.is_product and name == fold.source.parameters[0].name
                rows = tensors[name] if is_matrix else tensors[name][..., None]
                rows[..., fold.rows, :] /= scales[:, None]
        np.testing.assert_allclose(
            model.eager(tensors), model.eager(model.tensors), atol=1e-9, err_msg=str(seed)
        )
    assert count > 300


@pytest.mark.parametrize(
    ("also", "shared", "folds"),
    [
        (lambda ops, normed: ops.linear(normed, Parameter("second", (8, 8)), None), (), True),
        (lambda ops, normed: ops.linear(normed, Parameter("second", (8, 8)), None), ("second",), False),
        (lambda ops, normed: ops.linear(normed, Parameter("second", (8, 8)), None), ("norm",), False),
        (lambda ops, normed: ops.activate(normed, "silu"), (), False),
        (lambda ops, normed: normed, (), False),
    ],
)
def test_a_norm_is_folded_only_if_every_reader_can_make_up_for_it(also, shared, folds):
    def function(ops, at, x):
        normed = ops.norm(x, 1e-6, Parameter("norm", (8,)), None, False)
        return ops.linear(normed, Parameter("first", (8, 8)), None), also(ops, normed)

    assert bool(folds_of(trace_of(Sublayer(function), STREAM), shared)) == folds


def test_a_cache_must_be_declared():
    def function(ops, at, x):
        return ops.attend(x, x, x, KeyValues(1, 8, 8), NO_ROTATION, 1.0, None)

    with pytest.raises(AssertionError, match="declare"):
        trace_of(Sublayer(function), STREAM)
