"""Our conversions beside those of llama.cpp's converter, with each side running the other's file."""

import json

import numpy as np
import pytest
import torch
from calibrating import write_text
from eager_ops import EagerOps, logits_of, tensors_of
from llama_converter import llama_convert
from llama_logits import llama_logits
from safetensors.torch import load_file
from tiny_models import (
    MODELS,
    NEWER,
    TOKENS,
    VOCABULARY,
    WITH_MTP,
    add_mtp_head,
    edit_json,
    edit_weights,
    reference_logits,
    save_tiny_model,
    tiny_model,
)
from tiny_tokenizers import byte_level_tokenizer
from tokenizers import Tokenizer
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import blockscale
from blockscale.files.gguf.reader import read_gguf
from blockscale.models.architecture import network_for
from blockscale.models.ops import Sublayer
from blockscale.models.source import open_model
from blockscale.runtime.engine import load_engine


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


def assert_converts_alike(folder, *options):
    """We may write more keys. Gives the converter's file."""
    theirs = llama_convert(folder, folder / "theirs.gguf", "--outtype", "bf16", *options)
    ours = blockscale.quantize_model(folder, folder / "ours.gguf", "BF16").files[0]
    assert_same_tensors(read_gguf(ours), read_gguf(theirs))
    found, wanted = (hyperparameters(read_gguf(own)) for own in (ours, theirs))
    assert {key: own for key, own in wanted.items() if found.get(key) != own} == {}
    return theirs


@pytest.mark.parametrize("name", NEWER)
def test_conversion(name, tmp_path):
    expected = reference_logits(save_as_published(name, tmp_path))
    model = open_model(assert_converts_alike(tmp_path, *["--no-mtp"] * name.startswith("qwen")))
    assert model.warnings == []
    assert_close(logits_of(model, TOKENS), expected, "")
    exact = blockscale.quantize_model(tmp_path, tmp_path / "exact.gguf", "F32").files[0]
    assert_close(llama_logits(exact, TOKENS, recent=True), expected, name)


@pytest.mark.parametrize("preset", ["Q4_0", "Q4_K_S", "IQ4_XS"])
def test_the_runtime_is_as_near_to_float64_as_llama_cpp(preset, tmp_path):
    """On Q4_0 both round activations alike, and differ by chance: a few hundredths over so many logits."""
    tiny_model("llama", hidden_size=256, intermediate_size=512).save_pretrained(tmp_path)
    byte_level_tokenizer().save(str(tmp_path / "tokenizer.json"))
    gguf = blockscale.quantize_model(tmp_path, tmp_path / "model.gguf", preset, pure=True).files[0]
    engine, tokens = load_engine(gguf), np.random.default_rng(0).integers(3, 300, 200).tolist()
    wide = {name: own.double() for name, own in tensors_of(engine.model).items()}
    exact = EagerOps(wide, tokens).run(engine.network).numpy()
    both = engine.logits(engine.session(len(tokens)).feed(tokens)), llama_logits(gguf, tokens, recent=True)
    ours, theirs = (np.linalg.norm(own - exact) for own in both)
    assert ours < theirs * (1.05 if preset == "Q4_0" else 1)


@pytest.mark.parametrize("name", WITH_MTP)
def test_mtp_heads(name, tmp_path):
    """Calibration runs a head up to its last norm, which is added here."""
    save_as_published(name, tmp_path)
    add_mtp_head(tmp_path)
    assert_converts_alike(tmp_path)
    model = open_model(gguf := blockscale.quantize_model(tmp_path, tmp_path / "exact.gguf", "F32").files[0])
    network, ops = network_for(model), EagerOps(tensors_of(model), TOKENS)
    at = Sublayer(None, network.layers)
    hidden = torch.randn(len(TOKENS), 64 * getattr(network, "streams", 1), generator=torch.manual_seed(0))
    x, given = (None, hidden) if name == "qwen4exp" else (hidden,), hidden
    if name != "qwen4exp":
        given = network.norm(ops, hidden, "output_norm")
    for sublayer in network.mtp_sublayers(at.layer):
        x = sublayer(ops, *x)
    if name == "qwen4exp":
        normed = network.norm_runs(ops, *x, f"{at.block}.nextn.hc_head_norm", network.streams)
        low = network.linear(ops, normed, f"{at.block}.nextn.hc_head_down")
        found = network.logits(ops, network.mix(ops, normed, low, f"{at.block}.nextn.hc_head"))
    elif name.startswith("glm"):
        normed = network.norm(ops, *x, f"{at.block}.nextn.shared_head_norm")
        found = network.linear(ops, normed, f"{at.block}.nextn.shared_head_head")
    else:
        found = network.logits(ops, network.norm(ops, *x, f"{at.block}.layer_output_norm"))
    assert_close(found.numpy(), llama_logits(gguf, TOKENS, given, recent=True), name)
    assert open_model(tmp_path, mtp="drop").warnings == []


@pytest.mark.parametrize("name", ["granite", "gemma4", "glm4moe"])
def test_files_with_merged_matrices_run(name, tmp_path):
    expected = reference_logits(save_as_published(name, tmp_path))
    merged = llama_convert(tmp_path, tmp_path / "merged.gguf", "--fuse-qkv")
    model = open_model(merged)
    assert any(".attn_qkv." in own.name for own in model.tensors)
    assert_close(logits_of(model, TOKENS), expected, "")


def test_gpt_oss_keeps_its_mxfp4(tmp_path):
    save_as_published("gpt-oss", tmp_path)
    unpacked, changes, generator = tiny_model("gpt-oss"), {}, torch.manual_seed(0)
    unpacked.load_state_dict(stored := load_file(tmp_path / "model.safetensors"))
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, columns, rows = stored[name].shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), generator=generator).byte()
        scales = torch.randint(122, 125, blocks.shape[:-1], generator=generator).byte()
        changes |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
        unpacked.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales).float()
    edit_weights(tmp_path, changes)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_converts_alike(tmp_path)
    assert_close(logits_of(open_model(tmp_path), TOKENS), reference_logits(unpacked), "")

    def experts_of(source, **options):
        result = blockscale.quantize_model(source, tmp_path / "out.gguf", force=True, **options)
        return {own.format.label for own in read_gguf(result.files[0]).tensors if "_exps.w" in own.name}

    text = {"calibration_text": write_text(tmp_path), "calibration_tokens": 256}
    assert experts_of(tmp_path) == experts_of(tmp_path / "theirs.gguf", pure=True) == {"MXFP4"}
    assert experts_of(tmp_path, target_bpw=8, **text) == {"MXFP4"}
    assert experts_of(tmp_path, pure=True, allow_requantize=True, calibrate=True, **text) == {"Q4_0_ROCMFP4"}
