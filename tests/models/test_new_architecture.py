"""One file, put beside the others, is all that an architecture needs."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from calibrating import calibrate, write_text
from eager_ops import EagerOps
from tiny_models import TOKENS, edit_json, edit_weights, save_tiny_model, values_of

import blockscale
from blockscale.backends.cpu.device import Cpu
from blockscale.backends.runner import Runner
from blockscale.calibration.fitting.folding import run_and_fold
from blockscale.evaluation.layerwise import Streams, walk
from blockscale.models import architectures
from blockscale.models.architecture import known_architectures, network_for
from blockscale.models.source import open_model


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(
        architectures,
        "__path__",
        [*architectures.__path__, str(Path(__file__).with_name("new_architecture"))],
    )
    known_architectures.cache_clear()
    folder, generator = tmp_path / "source", torch.Generator().manual_seed(0)
    save_tiny_model("qwen2", folder)
    edit_json(folder / "config.json", model_type="forked")
    changes = {
        f"model.layers.1.self_attn.{part}_proj.{kind}": None for part in "kv" for kind in ("weight", "bias")
    }
    for layer in range(2):
        for name in ("side", "echo"):
            changes[f"model.layers.{layer}.{name}.weight"] = torch.randn(64, 64, generator=generator) / 8
        changes[f"model.layers.{layer}.echo_norm.weight"] = torch.rand(64, generator=generator) + 0.5
    edit_weights(folder, changes)
    yield folder
    known_architectures.cache_clear()


def exact_logits(model):
    tensors = {name: torch.tensor(values).double() for name, values in values_of(model).items()}
    return EagerOps(tensors, TOKENS).run(network_for(model)).numpy()


def test_it_converts_and_runs(source, tmp_path):
    expected = exact_logits(open_model(source))
    model = blockscale.load(blockscale.quantize_model(source, tmp_path / "model.gguf", "F32").files[0])
    np.testing.assert_allclose(model.logits(TOKENS), expected, atol=0.01 * expected.std())
    [new] = model.generate_batch([TOKENS], max_tokens=4, temperature=0, ignore_end=True)
    assert model.logits(TOKENS + new)[-5:-1].argmax(axis=1).tolist() == new


def test_folding_leaves_its_function_unchanged(source):
    model = open_model(source)
    runner, changed = Runner(model, Cpu(1)), set()
    for trace, (streams,) in walk(Streams.embedded(runner, np.array([TOKENS]))):
        after, names = run_and_fold(trace, streams)
        streams.arrays = after.arrays
        changed.update(names)
    assert {"blk.0.attn_norm.weight", "blk.0.side.weight", "blk.1.side.weight"} <= changed
    # The echo's norm is also read directly, and a later layer reads the first one's values.
    assert not {"blk.0.echo_norm.weight", "blk.0.echo.weight", "blk.0.attn_output.weight"} & changed
    folded = replace(model, tensors=list(runner.weights.tensors.values()))
    np.testing.assert_allclose(exact_logits(folded), exact_logits(model), atol=1e-4)  # float32 weights


@pytest.mark.parametrize("options", [{"pure": True}, {"target_bpw": 6.5}], ids=str)
def test_it_calibrates(source, tmp_path, options):
    result = calibrate(source, tmp_path / "model.gguf", write_text(tmp_path), **options)
    assert not result.warnings
    assert result.calibration.kld.mean < 0.7 * result.calibration.plain_kld.mean
