"""Metadata that does not fit the tensors is refused before it sizes any memory."""

import numpy as np
import pytest
from llama_logits import llama_logits
from peers import run_llama
from tiny_ggufs import save_tiny_gguf
from tiny_models import TOKENS

from blockscale import BlockscaleError
from blockscale.backends.cpu import graph
from blockscale.backends.cpu.device import Cpu
from blockscale.backends.runner import Runner
from blockscale.evaluation.squares import collect_squares
from blockscale.files.gguf.reader import read_gguf
from blockscale.files.model import Value, ValueType
from blockscale.progress import Observer
from blockscale.runtime.engine import Engine
from blockscale.runtime.language_model import load

HUGE = 2**31 - 2


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen35moe")
    save_tiny_gguf("qwen35moe", folder)
    return folder / "model.gguf"


def edited(path, settings):
    model = read_gguf(path)
    model.metadata |= {f"qwen35moe.{key}": Value(ValueType.UINT32, value) for key, value in settings.items()}
    return model


def squares(model):
    return collect_squares(Runner(model, Cpu(2)), np.array([TOKENS[:2]]), Observer())


def loaded(model):
    return Engine(model, Cpu(2))


@pytest.mark.parametrize("use", [loaded, squares])
@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("attention.head_count", HUGE, "has shape"),
        ("ssm.state_size", HUGE, "at most 1024"),
        ("ssm.state_size", 32, "has shape"),
        ("ssm.inner_size", HUGE, "has shape"),
        ("expert_count", HUGE, "has shape"),
        ("embedding_length", HUGE, "64 columns"),
        ("ssm.conv_kernel", 1000, "at most 16"),
        ("block_count", 3, "includes its blk.3"),
        ("nextn_predict_layers", 1, "MTP blocks"),
        ("nextn_predict_layers", HUGE, "MTP blocks"),
        ("rope.scaling.type", np.arange(2), "linear or yarn"),
    ],
)
def test_unfit_settings(use, key, value, message, path, monkeypatch):
    allocate = graph.aligned_bytes
    monkeypatch.setattr(
        graph, "aligned_bytes", lambda size: allocate(size) if size < 2**24 else pytest.fail(key)
    )
    with pytest.raises(BlockscaleError, match=message):
        use(edited(path, {key: value}))


def test_a_matrix_whose_rows_hold_one_value(path):
    model = read_gguf(path)
    next(tensor for tensor in model.tensors if tensor.name == "blk.0.ssm_out.weight").shape += (1,)
    with pytest.raises(BlockscaleError, match="has shape"):
        Engine(model, Cpu(2))


def test_an_announced_mtp_head_may_be_absent(path):
    model = edited(path, {"block_count": 5, "nextn_predict_layers": 1})
    assert squares(model).sums.keys() == squares(read_gguf(path)).sums.keys()


def test_the_rope_attention_factor_is_llama_cpps(tmp_path):
    save_tiny_gguf("llama", tmp_path)
    plain, scaled = tmp_path / "model.gguf", tmp_path / "scaled.gguf"
    run_llama(
        "llama-quantize", "--override-kv", "llama.rope.scaling.attn_factor=float:1.5", plain, scaled, "F32"
    )
    expected = llama_logits(scaled, TOKENS)
    assert np.abs(expected - llama_logits(plain, TOKENS)).max() > 0.5
    np.testing.assert_allclose(load(scaled).logits(TOKENS), expected, atol=0.05)
