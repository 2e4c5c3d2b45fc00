"""Our conversions beside those of llama.cpp's converter, with each side running the other's file."""

import json

import numpy as np
import pytest
import torch
from eager_ops import logits_of
from llama_converter import llama_convert
from llama_logits import llama_logits
from tiny_models import MODELS, NEWER, TOKENS, VOCABULARY, reference_logits, save_tiny_model, tiny_model
from tokenizers import Tokenizer

import blockscale
from blockscale.files.gguf.reader import read_gguf
from blockscale.models.source import open_model


def save_as_published(name, folder):
    """In BF16, with the keys that the converter needs, and transformers saves otherwise or not at all."""
    model = tiny_model(name)
    model.load_state_dict(save_tiny_model(name, folder, torch.bfloat16).state_dict())
    (model_type, settings), config = MODELS[name], json.loads((folder / "config.json").read_text())
    own, saved = (both.get("text_config", both) for both in (settings, config))
    saved |= {key: own[key] for key in ("layer_types",) if key in own}
    if model_type in ("deepseek_v3", "glm4_moe_lite", "bailing_hybrid"):
        saved["scoring_func"] = "sigmoid"
    if model_type == "bailing_hybrid":
        saved |= own | {"no_kda_lora": True, "gated_attention_proj_granularity_type": "head_wise"}
        saved |= {"moe_shared_expert_intermediate_size": own["moe_intermediate_size"], "norm_topk_prob": True}
        saved["architectures"] = ["BailingMoeV3ForCausalLM"]
    if model_type == "gemma4_unified_text":
        saved["architectures"] = ["Gemma4ForCausalLM"]
    if model_type.startswith("qwen"):
        saved["full_attention_interval"] = 2
    saved.pop("num_nextn_predict_layers", None)
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))  # the converter cuts Gemma's table to it
    tokenizer.add_tokens([f"<{n}>" for n in range(tokenizer.get_vocab_size(), VOCABULARY)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return model


def hyperparameters(model):
    prefix = model.metadata["general.architecture"].value + "."
    return {
        key: (entry.item_type, list(entry.value)) if entry.item_type else (entry.type, entry.value)
        for key, entry in model.metadata.items()
        if key.startswith(prefix) and key != f"{prefix}vocab_size"
    }


def assert_same_tensors(ours, theirs):
    ours, theirs = ({tensor.name: tensor for tensor in own.tensors} for own in (ours, theirs))
    assert ours.keys() == theirs.keys()
    for name, own in ours.items():
        other = theirs[name]
        assert (name, own.format, own.rows, own.columns) == (name, other.format, other.rows, other.columns)
        found, expected = own.read(0, own.rows), other.read(0, own.rows)
        if name.endswith("ssm_a"):  # exp, which we take in float64
            np.testing.assert_allclose(found, expected, rtol=2e-7)
        else:
            assert found.tobytes() == expected.tobytes(), name


def assert_close(found, expected, name):
    # Float32 rounding, except that llama.cpp looks GELU up in a table of F16.
    np.testing.assert_allclose(
        found, expected, 0, (1e-2 if name.startswith("gemma") else 3e-4) * expected.std()
    )


@pytest.mark.parametrize("name", NEWER)
def test_conversion(name, tmp_path):
    expected = reference_logits(save_as_published(name, tmp_path))
    options = ["--no-mtp"] * name.startswith("qwen")
    theirs = llama_convert(tmp_path, tmp_path / "theirs.gguf", "--outtype", "bf16", *options)
    ours = blockscale.quantize_model(tmp_path, tmp_path / "ours.gguf", "BF16").files[0]
    assert_same_tensors(read_gguf(ours), read_gguf(theirs))
    found, wanted = (hyperparameters(read_gguf(own)) for own in (ours, theirs))
    assert {key: own for key, own in wanted.items() if found.get(key) != own} == {}

    model = open_model(theirs)
    assert model.warnings == []
    assert_close(logits_of(model, TOKENS), expected, "")
    exact = blockscale.quantize_model(tmp_path, tmp_path / "exact.gguf", "F32").files[0]
    assert_close(llama_logits(exact, TOKENS, recent=True), expected, name)
