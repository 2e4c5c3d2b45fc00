from dataclasses import replace

import numpy as np
import pytest
from eager_ops import logits_of
from tiny_models import MODELS, TOKENS, reference_logits, save_tiny_model

from blockscale.array_api import on_host
from blockscale.backends.choice import open_device
from blockscale.backends.runner import Runner
from blockscale.backends.tensors import read_floats
from blockscale.calibration.fitting.folding import run_and_fold
from blockscale.calibration.fitting.moments import Moments
from blockscale.calibration.fitting.rounding import Hessian, plain_factor, round_rows
from blockscale.calibration.sizing.budget import Choice, best_mix, smallest_mix
from blockscale.evaluation.layerwise import Streams, walk
from blockscale.formats import BLOCK_FORMATS, Q4_0, Q6_0_ROCMFPX
from blockscale.models.source import open_model
from blockscale.progress import Observer


@pytest.fixture(params=["cpu", "torch"])
def device(request):
    return open_device(request.param, 1, Observer())


def rounded_on(device, weights, fmt, x=None):
    """The bytes, the loss and the factor, for inputs `x`, or else without feedback."""
    if x is None:
        factor = plain_factor(weights.shape[1])
    else:
        factor = Hessian(device.put((x.T @ x).astype(np.float32)), len(x), device.algebra).factor(fmt)
    data, loss = round_rows(device.put(weights), fmt, factor, device.algebra)
    return on_host(data), loss, factor


@pytest.mark.parametrize("columns", [40, 1101])
def test_moments_are_whole_although_only_half_are_multiplied(columns, device):
    rng, moments = np.random.default_rng(0), Moments(device.algebra)
    x, miss = (rng.choice(np.float32([-2, -1, 1, 2]), (2100, own)) for own in (columns, 24))  # exact sums
    for part in (slice(2048), slice(2048, None)):
        moments.add(device.put(x[part]), device.put(miss[part]))
    for found, other in zip(moments.totals(), (x, miss), strict=True):
        np.testing.assert_array_equal(on_host(found), x.T @ other)


# What these matrices read is not proportional to any tensor's rows, or is also read by something else.
UNFOLDABLE = {
    "gpt2": {"ffn_down"},
    "gpt-oss": {"ffn_down_exps"},
    "gemma4": {"attn_output", "inp_gate", "proj"},
    "bailing-flash": {"attn_k_b", "attn_v_b", "attn_output", "ffn_down_exps", "ffn_down_shexp"},
    **{start: {"attn_k_b", "attn_v_b", "attn_output"} for start in ("deepseek", "glm4moe-lite", "bailing")},
}


@pytest.mark.parametrize("name", [name for name in MODELS if "vision" not in name or "muse" in name])
def test_folding_changes_the_weights_and_not_the_function(name, device, tmp_path):
    expected = reference_logits(save_tiny_model(name, tmp_path))
    model = open_model(tmp_path)
    runner = Runner(model, device)
    before, tensors = dict(runner.weights.tensors), runner.weights.tensors
    for trace, (streams,) in walk(
        Streams.embedded(runner, np.random.default_rng(1).integers(0, 300, (2, 64)))
    ):
        after, changed = run_and_fold(trace, streams)
        streams.arrays = after.arrays
        unfolded = {matrix.name.split(".")[-2] for matrix in trace.matrices if matrix.name not in changed}
        # In Qwen4-Exp, most read a gated sum of several streams.
        assert name == "qwen4exp" or unfolded <= next(
            (own for start, own in UNFOLDABLE.items() if name.startswith(start)), set()
        )
        for own in (name for name in changed if name.endswith("weight")):
            old, new = (read_floats(t, 0, t.rows) for t in (before[own], tensors[own]))
            assert not np.allclose(old, new, rtol=0.01), own
    assert any(tensors[own] is not before[own] for own in before if own.endswith("norm.weight"))
    found = logits_of(replace(model, tensors=list(tensors.values())), TOKENS)
    np.testing.assert_allclose(found, expected, atol=2e-4 * expected.std())


@pytest.mark.parametrize("fmt", BLOCK_FORMATS, ids=lambda fmt: fmt.name)
def test_rounding_gives_valid_blocks_with_the_reported_loss_and_beats_plain(fmt, device):
    random = np.random.default_rng(0)
    x = random.normal(size=(4096, 64)) @ random.normal(size=(64, 512)) + 2 * random.normal(size=(4096, 512))
    x *= random.lognormal(0, 0.5, 512)
    weights = random.normal(0, 0.1, (21, 512)).astype(np.float32)
    data, reported, factor = rounded_on(device, weights, fmt, x)
    assert not fmt.invalid_blocks(data).any()

    error = (weights - fmt.decode(data)).astype(np.float64)
    loss = (np.square(error[:, factor.order] @ on_host(factor.feedback)) * factor.costs).sum()
    assert reported == pytest.approx(loss, rel=1e-3)
    plain = weights - fmt.decode(fmt.encode(weights))
    assert np.square(x @ error.T).sum() < 0.6 * np.square(x @ plain.T).sum()


@pytest.mark.parametrize("fmt", BLOCK_FORMATS, ids=lambda fmt: fmt.name)
def test_eight_tokens_for_256_columns_with_some_dead(fmt, device):
    random = np.random.default_rng(0)
    x = random.normal(size=(8, 256)).astype(np.float32)
    x[:, 32:64] = x[:, ::7] = 0
    weights = random.normal(0, 0.1, (16, 256)).astype(np.float32)
    weights[3] = 0
    data = rounded_on(device, weights, fmt, x)[0]
    assert not fmt.invalid_blocks(data).any()
    assert abs(fmt.decode(data)[3]).max() < 1e-3
    error, plain = (weights - fmt.decode(own) for own in (data, fmt.encode(weights)))
    for columns in (slice(None), slice(32, 64)):
        assert np.linalg.norm(error[:, columns]) < 1.5 * np.linalg.norm(plain[:, columns])


def least_cost(menus, room):
    """Over every mix: the cheapest of each total size, one tensor at a time."""
    best = np.zeros(room + 1)
    for menu in menus.values():
        best = np.min([np.r_[np.full(c.size, np.inf), best + c.cost][: room + 1] for c in menu], axis=0)
    return best[room]


@pytest.mark.parametrize(
    ("tensors", "usual", "worst"), [(2, 1.000001, 1.000001), (6, 1.03, 1.3), (60, 1.005, 1.06)]
)
def test_the_budget_comes_close_to_an_exhaustive_search(tensors, usual, worst):
    ratios = []
    for seed in range(40):
        random, menus = np.random.default_rng(seed), {}
        for number in range(tensors):
            weights, sensitivity = (
                int(random.choice([1, 3, 8])) if number else 2 * tensors,
                random.lognormal(),
            )
            costs = {bits: sensitivity * 4.0**-bits * random.uniform(0.7, 1.4) for bits in (3, 4, 5, 8)}
            menus[str(number)] = [Choice(weights * bits, cost, Q4_0) for bits, cost in costs.items()]
        room = int(sum(choice.size for choice in smallest_mix(menus).values()) * random.uniform(1, 2.8))
        mix = best_mix(menus, room)
        assert all(mix[name] in menu for name, menu in menus.items())
        assert sum(choice.size for choice in mix.values()) <= room
        ratios.append(sum(choice.cost for choice in mix.values()) / least_cost(menus, room))
    assert np.mean(ratios) < usual
    assert max(ratios) < worst


@pytest.mark.usefixtures("without_refitting")
@pytest.mark.parametrize("fmt", [fmt for fmt in BLOCK_FORMATS if fmt.run_size == 1], ids=lambda fmt: fmt.name)
def test_without_feedback_each_weight_takes_the_nearest_level_of_the_record(fmt, device):
    weights = np.random.default_rng(0).normal(0, 0.1, (16, 256)).astype(np.float32)
    levels, scales, offsets = fmt.split(fmt.blocks(rounded_on(device, weights, fmt)[0]))
    assert set(np.unique(levels)) <= set(fmt.codebook)
    groups = weights.reshape(*scales.shape, -1) - (0 if offsets is None else offsets[..., None])
    usable = np.array([level for level in fmt.codebook if level > (-32 if fmt == Q6_0_ROCMFPX else -128)])
    least = abs(groups[..., None] - scales[..., None, None] * usable).min(axis=-1)
    np.testing.assert_allclose(
        abs(groups - scales[..., None] * levels.reshape(groups.shape)), least, atol=1e-6
    )
