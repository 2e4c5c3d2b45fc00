"""Upstream's mixes against its quantizer, on deep models with few rows that meet every routing rule."""

import numpy as np
import pytest
from peers import run_llama
from quantizing import exit_code, gaussian, types, write_imatrix, write_model

from blockscale import BlockscaleError, quantize_model
from blockscale.planning.presets import PRESETS

MIXES = [name for name, preset in PRESETS.items() if preset.is_upstreams_mix] + ["Q5_K_S"]
MODELS = {
    "dense": {},
    "grouped and tied": {"key_heads": 2, "is_tied": True},
    "70B": {"layers": 80, "key_heads": 4},
    "falcon": {"architecture": "falcon", "key_heads": 1},
    "four experts, and dense layers first": {"experts": 4, "dense_layers": 3, "key_heads": 2},
    "eight experts": {"experts": 8},
    "attention in some layers": {"attention_every": 3},
    "rows of 96": {"columns": 96, "layers": 8},
}


def deep_model(
    folder, architecture="llama", layers=33, key_heads=8, experts=0, dense_layers=0, attention_every=1,
    columns=256, is_tied=False,
):  # fmt: skip
    keys = {"block_count": layers, "context_length": 128, "embedding_length": 256, "feed_forward_length": 256}
    keys |= {"attention.head_count": 8, "attention.head_count_kv": key_heads}
    keys |= {"attention.layer_norm_rms_epsilon": 1e-6, "attention.layer_norm_epsilon": 1e-6}
    keys |= {"expert_count": experts, "expert_used_count": 2} if experts else {}
    shapes = dict.fromkeys(["token_embd"] + ["output"] * (not is_tied), (3, columns))
    attention = ("qkv", "output") if architecture == "falcon" else ("q", "k", "v", "output")
    for layer in range(layers):
        if layer % attention_every == 0:
            shapes |= {f"blk.{layer}.attn_{kind}": (3, columns) for kind in attention}
        for kind in ("gate", "up", "down"):
            if experts and layer >= dense_layers:
                shapes[f"blk.{layer}.ffn_{kind}_exps"] = experts, 2, columns
            shapes[f"blk.{layer}.ffn_{kind}" + "_shexp" * (experts and layer >= dense_layers)] = 3, columns
    tensors = {f"{name}.weight": gaussian(*shape, seed=n) for n, (name, shape) in enumerate(shapes.items())}
    random = np.random.default_rng(0)
    entries = {
        name: random.lognormal(0, 1.5, (*values.shape[:-2], columns))
        for name, values in tensors.items()
        if name.startswith("blk.")
    }
    source = write_model(folder / "source.gguf", tensors, architecture, keys)
    return source, write_imatrix(folder / "imatrix.gguf", entries)


@pytest.mark.parametrize(
    ("model", "weighted"), [*((name, True) for name in MODELS), ("dense", False), ("eight experts", False)]
)
def test_every_mix_is_llama_quantizes_whole_file(tmp_path, model, weighted):
    source, imatrix = deep_model(tmp_path, **MODELS[model])
    ours, theirs, flags = tmp_path / "ours.gguf", tmp_path / "theirs.gguf", ["--imatrix", imatrix] * weighted
    # Its IQ3 encoders are slow to start, and no rule of theirs asks whether there is an imatrix.
    for preset in (name for name in MIXES if weighted or "IQ3" not in name):
        if PRESETS[preset].needs_importance and not weighted:
            continue
        run_llama("llama-quantize", *flags, source, theirs, preset, 1)
        assert exit_code("llama-quantize", *flags, source, ours, preset, 1) == 0
        assert types(ours) == types(theirs), preset
        assert ours.read_bytes() == theirs.read_bytes(), preset
        if model == "dense" and "IQ3" not in preset:
            quantize_model(source, ours, preset, imatrix=imatrix if weighted else None, force=True)
            assert ours.read_bytes() == theirs.read_bytes(), preset


@pytest.mark.parametrize("preset", ["Q2_K_S", "IQ3_XS"])
def test_two_need_an_imatrix_as_they_do_upstream(tmp_path, preset):
    source, _ = deep_model(tmp_path, layers=2)
    with pytest.raises(AssertionError, match="requires an importance matrix"):
        run_llama("llama-quantize", source, tmp_path / "theirs.gguf", preset)
    with pytest.raises(BlockscaleError, match=rf"{preset} .* --imatrix, or .*--calibrate"):
        quantize_model(source, tmp_path / "ours.gguf", preset)
    assert not (tmp_path / "ours.gguf").exists()
    assert "--imatrix" in quantize_model(source, None, preset, dry_run=True).warnings[0]


@pytest.mark.parametrize(("architecture", "kind"), [("glm5-next", "attn_q_b"), ("muse-spark", "attn_gate")])
def test_small_matrices_that_a_recent_llama_cpp_spares(tmp_path, architecture, kind):
    tensors = {f"blk.0.{name}.weight": gaussian(2, 256) for name in (kind, "ffn_up")}
    result = quantize_model(write_model(tmp_path / "in.gguf", tensors, architecture), None, 12, dry_run=True)
    assert [tensor.type for tensor in result.tensors] == ["Q8_0", "Q3_K"]
