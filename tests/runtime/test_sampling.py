import numpy as np
import pytest
import torch
import transformers

from blockscale import BlockscaleError
from blockscale.runtime.sampling import Sampling


def expected_probabilities(logits, sampling):
    warpers = [
        transformers.TopKLogitsWarper(sampling.top_k or len(logits)),
        transformers.TopPLogitsWarper(sampling.top_p),
        transformers.MinPLogitsWarper(sampling.min_p),
        transformers.TemperatureLogitsWarper(sampling.temperature),
    ]
    scores = transformers.LogitsProcessorList(warpers)(None, torch.from_numpy(logits).double()[None])
    return scores[0].softmax(0).numpy()


@pytest.mark.parametrize("size", [30, 5003])
@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"),
    [(40, 0.95, 0.05), (5, 1, 0), (0, 0.9, 0), (0, 0.9, 0.2), (0, 1, 0.1), (0, 1, 0)],
)
def test_draws_follow_transformers_distribution(size, top_k, top_p, min_p):
    random, draws = np.random.default_rng(0), 1500
    logits = random.normal(0, 2, size).astype(np.float32)
    logits[-1] = logits.max() - 0.1  # past the last whole group
    sampling = Sampling(temperature=1.3, top_k=top_k, top_p=top_p, min_p=min_p)
    expected = expected_probabilities(logits, sampling)
    seen = np.bincount([sampling.choose(logits, random) for _ in range(draws)], minlength=size) / draws
    assert not seen[expected == 0].any()
    assert seen[expected > 10 / draws].all()
    order = np.argsort(-logits)
    assert np.abs((seen - expected)[order].cumsum()).max() < 2 / draws**0.5  # Kolmogorov's test, at 0.1 %


@pytest.mark.parametrize("temperature", [0, 1e-300])
def test_a_cold_draw_is_the_likeliest_token(temperature):
    logits = np.array([1, 30, -np.inf, 29.9], np.float32)
    assert Sampling(temperature=temperature, top_p=1, min_p=0).choose(logits, np.random.default_rng(0)) == 1


def test_a_nan_is_an_error():
    with pytest.raises(BlockscaleError, match="NaN"):
        Sampling().choose(np.array([9, np.nan], np.float32), np.random.default_rng(0))


@pytest.mark.parametrize(
    "options", [{"temperature": -1}, {"temperature": np.nan}, {"top_p": 95}, {"top_k": 1.5}, {"seed": -1}]
)
def test_bad_settings(options):
    with pytest.raises(BlockscaleError, match="must be"):
        Sampling(**options)
