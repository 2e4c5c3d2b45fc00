"""Every key, tensor and file of a checkpoint is obeyed, harmless or named."""

import json
import os

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import assert_same_tensors, edit_json, edit_weights, save_tiny_model

from blockscale import BlockscaleError, quantize_model
from blockscale.models.conversion import convert_checkpoint
from blockscale.models.source import open_model

# Keys that published checkpoints have beyond their config class's.
PUBLISHED = {
    "llama": {
        "is_llama_config": True,
        "rope_interleaved": False,
        "transformers.js_config": {"kv_cache_dtype": {}},
        "_name_or_path": "x",
        "torch_dtype": "bfloat16",
        "unsloth_fixed": True,
        "max_length": 4096,
    },
    "qwen2": {"use_mrope": False, "sliding_window": 131072, "max_window_layers": 21},
    "qwen3moe": {"qkv_bias": False, "shared_expert_intermediate_size": 0, "use_qk_norm": True},
    "qwen35": {
        "attn_output_gate": True,
        "output_gate_type": "swish",
        "mamba_ssm_dtype": "float32",
        "mlp_only_layers": [],
        "mtp_use_dedicated_embeddings": False,
        "full_attention_interval": 2,
    },
    "gemma3": {"cache_implementation": "hybrid", "_sliding_window_pattern": 6, "rope_local_base_freq": 100.0},
    "gpt2": {"n_ctx": 256, "task_specific_params": {"text-generation": {}}, "n_special": 0},
}


@pytest.fixture
def llama(tmp_path):
    save_tiny_model("llama", tmp_path / "tiny")
    return tmp_path / "tiny"


def rewrite(folder, rename=str, writer="pt"):
    path = folder / "model.safetensors"
    save_file({rename(name): t.clone() for name, t in load_file(path).items()}, path, {"format": writer})


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configs_give_no_warning(name, tmp_path):
    save_tiny_model(name, tmp_path)
    edit_json(tmp_path / "config.json", **PUBLISHED[name])
    model = convert_checkpoint(tmp_path)
    assert model.notes == model.warnings == []


@pytest.mark.parametrize(
    ("name", "changes", "warning"),
    [
        ("llama", {"residual_multiplier": 0.2}, "ignored residual_multiplier"),
        ("llama", {"rope_interleaved": True}, "ignored rope_interleaved"),
        ("llama", {"rope_parameters": {"rope_theta": 5.0, "llama_4_scaling_beta": 0.1}}, "llama_4_scaling"),
        ("llama", {"auto_map": {"AutoModel": "own.Model"}}, "own code"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2}}, "hides that from transformers"),
        ("llama", {"num_hidden_layers": 1}, "no place for model.layers.1"),
        ("llama", {"mlp_bias": True}, "zeros are used"),
        ("llama-biased-tied", {"mlp_bias": False}, "no place for model.layers.0.mlp.down_proj.bias"),
        ("mistral", {"attention_bias": True}, "ignored attention_bias"),
        ("qwen3", {"attention_bias": True}, "llama.cpp does not load"),
        ("gemma3", {"rope_scaling": {"type": "linear", "factor": 2}}, "reads only as rope_type"),
        ("gemma3-vision", {"tie_word_embeddings": False}, "tie_word_embeddings at the top"),
        ("qwen35-vision", {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling at the top"),
    ],
)
def test_what_is_not_obeyed_is_named(name, changes, warning, tmp_path):
    save_tiny_model(name, tmp_path / "in")
    edit_json(tmp_path / "in/config.json", **changes)
    assert warning in quantize_model(tmp_path / "in", tmp_path, "F32", dry_run=True).warnings[0]


def test_what_only_a_gguf_cannot_express_is_no_bar_to_safetensors(tmp_path):
    save_tiny_model("qwen3moe", tmp_path / "in")
    edit_json(tmp_path / "in/config.json", without=["norm_topk_prob"])
    with pytest.raises(BlockscaleError, match="norm_topk_prob is missing; it must be true"):
        convert_checkpoint(tmp_path / "in")
    assert quantize_model(tmp_path / "in", tmp_path / "out", "MXFP4", container="safetensors", dry_run=True)


def test_safetensors_output_has_the_warnings_too(llama, tmp_path):
    (llama / "model.safetensors").rename(llama / "own.safetensors")
    changes = {"num_hidden_layers": 1, "auto_map": {"AutoModel": "own.Model"}, "scale_emb": 12}
    edit_json(llama / "config.json", transformers_weights="own.safetensors")
    quantize_model(llama, tmp_path / "out", "MXFP4", container="safetensors")
    assert convert_checkpoint(tmp_path / "out").warnings == []
    original = (llama / "config.json").read_text()
    for key, warning in zip(changes, ("no place for", "own code", "ignored scale_emb"), strict=True):
        (llama / "config.json").write_text(json.dumps(json.loads(original) | {key: changes[key]}))
        options = {"container": "safetensors", "dry_run": True, "calibrate": key == "scale_emb"}
        (said,) = quantize_model(llama, tmp_path / "other", "MXFP4", **options).warnings
        assert warning in said


def test_a_head_is_not_substituted_unless_it_is_tied(llama):
    edit_weights(llama, {"lm_head.weight": None})
    edit_json(llama / "config.json", without=["tie_word_embeddings"])
    with pytest.raises(BlockscaleError, match="set tie_word_embeddings"):
        convert_checkpoint(llama)


@pytest.mark.parametrize(
    "rename",
    [
        "_orig_mod.{}".format,
        "module._orig_mod.{}".format,
        "base_model.model.{}".format,
        lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
    ],
)
def test_names_left_by_training(llama, tmp_path, rename):
    save_tiny_model("llama", tmp_path)
    rewrite(tmp_path, rename)
    assert_same_tensors(convert_checkpoint(tmp_path), convert_checkpoint(llama))


def test_mlx_is_refused_by_name_only_where_it_changes_weights(llama, tmp_path):
    rewrite(llama, writer="mlx")
    assert convert_checkpoint(llama).warnings == []
    for name in ("qwen35", "qwen3moe"):
        save_tiny_model(name, tmp_path / name)
        rewrite(tmp_path / name, lambda key: key.replace("experts", "switch_mlp"), "mlx")
        with pytest.raises(BlockscaleError, match="saved by MLX"):
            convert_checkpoint(tmp_path / name)


def test_files_that_change_what_the_weights_mean(llama):
    (llama / "adapter_config.json").write_text("{}")
    assert "left out the adapter" in convert_checkpoint(llama).warnings[0]
    (llama / "hadamard_packing.json").write_text("{}")
    with pytest.raises(BlockscaleError, match=r"hadamard_packing\.json"):
        convert_checkpoint(llama)


def test_a_pickle_that_transformers_would_take_is_not_passed_over(llama):
    (llama / "model.safetensors").rename(llama / "model-old.safetensors")
    (llama / "pytorch_model.bin").touch()
    with pytest.raises(BlockscaleError, match="pickled"):
        convert_checkpoint(llama)


def test_a_checkpoint_that_is_saved_again_in_mid_run(llama):
    model, path = convert_checkpoint(llama), llama / "model.safetensors"
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 1))
    with pytest.raises(BlockscaleError, match="changed while it was being read"):
        model.tensors[0].read(0, 1)


def add_modules(folder, *kinds, **pooling):
    modules = [
        {"path": f"{n}_{kind}", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, gguf.PoolingType.MEAN),
        ({"pooling_mode_cls_token": True}, gguf.PoolingType.CLS),
        ({"pooling_mode": "lasttoken"}, gguf.PoolingType.LAST),
    ],
)
def test_an_embedding_model(llama, pooling, expected):
    add_modules(llama, "Transformer", "Pooling", "Normalize", **pooling)
    edit_weights(llama, {"lm_head.weight": None})
    assert "is an embedding model" in open_model(llama).warnings[0]
    edit_json(llama / "config.json", is_causal=False)
    metadata = convert_checkpoint(llama).metadata
    assert metadata["llama.pooling_type"].value == expected
    assert metadata["llama.attention.causal"].value is False


@pytest.mark.parametrize(
    ("last", "mode", "message"), [("Dense", "mean", "Dense module"), ("Normalize", "max", "pooling by 'max'")]
)
def test_an_embedding_that_a_gguf_cannot_give(llama, last, mode, message):
    add_modules(llama, "Transformer", "Pooling", last, pooling_mode=mode)
    with pytest.raises(BlockscaleError, match=message):
        convert_checkpoint(llama)


def test_rerankers(llama):
    assert "a reranker" in convert_checkpoint(llama, name="Tiny-Reranker-0.6B").warnings[0]
    edit_weights(llama, {"score.weight": torch.ones(1, 64)})
    edit_json(llama / "config.json", without=["architectures"])
    with pytest.raises(BlockscaleError, match=r"reranker \(score.weight\)"):
        convert_checkpoint(llama)


def test_a_cap_that_transformers_applies_only_without_a_tower(tmp_path):
    text = save_tiny_model("gemma3-vision", tmp_path).config.text_config.to_dict()
    edit_json(tmp_path / "config.json", text_config=text | {"final_logit_softcapping": 3.0})
    (warning,) = convert_checkpoint(tmp_path).warnings
    assert "final_logit_softcapping" in warning
