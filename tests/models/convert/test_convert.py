"""Checkpoints as they really come, and the ways in which they are wrong."""

import json
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from gguf.utility import size_label
from safetensors.torch import load_file, save_file
from tiny_models import (
    MODELS,
    MtpHead,
    assert_same_tensors,
    edit_json,
    edit_weights,
    save_tiny_model,
    values_of,
)
from tiny_tokenizers import sentencepiece_model

from blockscale import BlockscaleError
from blockscale.files.gguf.writer import lay_out
from blockscale.models.conversion import convert_checkpoint


@pytest.fixture
def llama(tmp_path):
    save_tiny_model("llama", tmp_path / "tiny")
    return tmp_path / "tiny"


@pytest.fixture
def with_mtp(tmp_path):
    edit_weights(tmp_path, MtpHead(save_tiny_model("qwen35", tmp_path)).tensors())
    edit_json(tmp_path / "config.json", mtp_num_hidden_layers=1)
    return tmp_path


@pytest.mark.parametrize(
    ("dtype", "label"), [(torch.float32, "F32"), (torch.float16, "F16"), (torch.bfloat16, "BF16")]
)
def test_matrices_keep_their_type_and_the_rest_is_f32(dtype, label, tmp_path):
    source = save_tiny_model("qwen35moe", tmp_path, dtype)
    model = convert_checkpoint(tmp_path)
    for tensor in model.tensors:
        is_small = len(tensor.shape) == 1 or "gate_inp" in tensor.name or "conv1d" in tensor.name
        assert (tensor.format.label, tensor.quantized_as) == ("F32" if is_small else label, None), tensor.name
    values = values_of(model)
    assert np.array_equal(values["output.weight"], source.lm_head.weight.detach().float())
    assert np.array_equal(values["output_norm.weight"], source.model.norm.weight.detach().float() + 1)


def test_size_label_of_a_mixture(tmp_path):
    parameters = dict(save_tiny_model("mixtral", tmp_path).named_parameters())
    experts = sum(p.numel() for name, p in parameters.items() if "experts" in name)
    total = sum(p.numel() for p in parameters.values())
    label = convert_checkpoint(tmp_path).metadata["general.size_label"].value
    assert label == size_label(total, total - experts, experts // 5, 5)


@pytest.mark.parametrize(
    ("name", "type_key"), [("llama3", "rope_type"), ("qwen2-yarn", "type"), ("mixtral", None)]
)
def test_config_of_transformers_4(name, type_key, tmp_path):
    save_tiny_model(name, tmp_path)
    expected = convert_checkpoint(tmp_path)
    rope = dict(MODELS[name][1]["rope_parameters"])
    theta, kind = rope.pop("rope_theta"), rope.pop("rope_type")
    scaling = type_key and rope | {type_key: kind}
    edit_json(
        tmp_path / "config.json",
        without=["rope_parameters", "head_dim"],
        rope_theta=theta,
        rope_scaling=scaling,
    )
    model = convert_checkpoint(tmp_path)
    assert model.metadata == expected.metadata
    assert_same_tensors(model, expected)


def test_gemma3_as_google_publishes_it(tmp_path):
    """An old config that leans on defaults, and an embedding with more rows than there are tokens."""
    source = save_tiny_model("gemma3-vision", tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model())
    edit_weights(
        tmp_path,
        {"language_model.model.embed_tokens.weight": torch.arange(262208.0)[:, None].repeat(1, 64).half()},
    )
    given = [
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "head_dim",
    ]
    text_config = {key: getattr(source.config.text_config, key) for key in given}
    text_config |= {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    edit_json(tmp_path / "config.json", text_config=text_config)

    model = convert_checkpoint(tmp_path)
    assert values_of(model)["token_embd.weight"][:, 0].tolist() == list(range(470))
    assert any("262208" in note for note in model.notes)
    expected = {
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
        "rope.scaling.factor": 8,
        "context_length": 131072,
    }
    assert {key: model.metadata[f"gemma3.{key}"].value for key in expected} == expected
    assert model.metadata["tokenizer.ggml.add_space_prefix"].value is False


def test_mtp_modes(with_mtp):
    models = {mode: convert_checkpoint(with_mtp, mtp=mode) for mode in ("keep", "drop", "only")}
    names = {mode: {tensor.name for tensor in model.tensors} for mode, model in models.items()}
    head = {name for name in names["keep"] if name.startswith("blk.4.")}
    assert "blk.4.nextn.eh_proj.weight" in head
    assert names["drop"] == names["keep"] - head
    assert names["only"] == head | {"token_embd.weight", "output_norm.weight", "output.weight"}
    assert [model.metadata["qwen35.block_count"].value for model in models.values()] == [5, 4, 5]
    assert "qwen35.nextn_predict_layers" not in models["drop"].metadata
    assert models["keep"].notes == []
    assert "left out the MTP head" in models["drop"].notes[0]
    assert "left out the main model" in models["only"].notes[0]


def test_mtp_weights_that_the_config_does_not_declare(with_mtp):
    edit_json(with_mtp / "config.json", without=["mtp_num_hidden_layers"])
    model = convert_checkpoint(with_mtp)
    assert model.metadata["qwen35.nextn_predict_layers"].value == 1
    assert "converted the 1 in the weights" in model.notes[0]


def test_mtp_declared_without_weights(with_mtp):
    edit_weights(
        with_mtp, {n: None for n in load_file(with_mtp / "model.safetensors") if n.startswith("mtp.")}
    )
    model = convert_checkpoint(with_mtp)
    assert model.metadata["qwen35.block_count"].value == 4
    assert "no MTP head" in model.notes[0]
    with pytest.raises(BlockscaleError, match="has no MTP head"):
        convert_checkpoint(with_mtp, mtp="only")


def test_exactly_the_files_that_the_index_lists(with_mtp):
    expected = values_of(convert_checkpoint(with_mtp))
    tensors = load_file(with_mtp / "model.safetensors")
    weight_map = {
        name: "mtp.safetensors" if name.startswith("mtp.") else "main.safetensors" for name in tensors
    }
    for file in set(weight_map.values()):
        save_file({name: t for name, t in tensors.items() if weight_map[name] == file}, with_mtp / file)
    save_file({name: t * 2 for name, t in tensors.items()}, with_mtp / "consolidated.safetensors")
    (with_mtp / "model.safetensors").unlink()
    (with_mtp / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))

    model = convert_checkpoint(with_mtp)
    np.testing.assert_equal(values_of(model), expected)
    assert {path.name for path in model.files if path.suffix == ".safetensors"} == set(weight_map.values())
    assert "consolidated.safetensors" in model.notes[0]


@pytest.mark.parametrize("has_index", [True, False])
def test_shards(llama, tmp_path, has_index):
    save_tiny_model("llama", tmp_path, max_shard_size="150KB")
    if not has_index:
        (tmp_path / "model.safetensors.index.json").unlink()
    assert_same_tensors(convert_checkpoint(tmp_path), convert_checkpoint(llama))
    next(tmp_path.glob("model-00002-*")).unlink()
    with pytest.raises(BlockscaleError, match=r"shard model-00002-of-\d+.safetensors is missing"):
        convert_checkpoint(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_in_a_folder_with_accents(llama, encoding):
    (llama / "chat_template.jinja").write_text("{{ 'é' }}\n{{ messages }}\n", "utf-8")
    copy = shutil.copytree(llama, llama.parent / "mon modèle [1]")
    for path in [*copy.glob("*.json"), copy / "chat_template.jinja"]:
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    if encoding == "utf-16":  # JSON tells its own encoding, but a template's is not guessed
        with pytest.raises(BlockscaleError, match=r"chat_template.jinja is not UTF-8 .* save it as UTF-8"):
            convert_checkpoint(copy)
        shutil.copy(llama / "chat_template.jinja", copy)
    assert convert_checkpoint(copy, name="tiny").metadata == convert_checkpoint(llama).metadata
    assert convert_checkpoint(copy).name == "mon modèle [1]"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.layers.1.mlp.up_proj.weight": None}, "layers.1.mlp.up_proj.weight is missing"),
        ({"lm_head.weight": None}, "lm_head.weight is missing"),
        ({"model.norm.weight": torch.ones(63)}, r"shape \[63\], but config.json implies \[64\]"),
        ({"model.layers.0.mlp.up_proj.pre_quant_scale": torch.ones(4)}, "no place for .*pre_quant_scale"),
        ({"model.layers.0.mlp.up_proj.lora_A.weight": torch.ones(4, 64)}, "adapter .* merge it"),
        ({"model.layers.0.mlp.up_proj.biases": torch.ones(96, 1)}, "MLX's integer layout"),
        ({"module.model.norm.weight": torch.ones(64)}, "name the same weight"),
        ({"norm.weight": torch.ones(64)}, "name the same weight"),
    ],
)
def test_wrong_tensors_are_refused(llama, changes, message):
    edit_weights(llama, changes)
    with pytest.raises(BlockscaleError, match=message):
        convert_checkpoint(llama)


@pytest.mark.parametrize(
    "name", ["v_head.summary.weight", "model.layers.0.self_attn.rotary_emb.inv_freq", "mtp.fc.weight"]
)
def test_harmless_extra_tensors_are_announced(llama, name):
    edit_weights(llama, {name: torch.ones(8)})
    (note,) = convert_checkpoint(llama).notes
    assert name in note


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "falcon"}, "'falcon'.*convert_hf_to_gguf.py"),
        ({"hidden_size": None}, r"config.json implies \[512, 4096\]"),
        ({"num_attention_heads": "four"}, "num_attention_heads is 'four'"),
        ({"num_key_value_heads": 3}, "a divisor of the 4"),
        ({"num_hidden_layers": 60_000}, "layers.2.input_layernorm.weight is missing"),
        ({"num_hidden_layers": 4_000_000_000}, "at most 65536"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"rope_scaling": {"type": "longrope"}}, "rope_type is 'longrope'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized with awq.*original BF16"),
        (
            {"quantization_config": {"transform_config": {"u": [{"location": "input"}]}}},
            "rotates activations",
        ),
        ({"rope_scaling": {"type": "yarn", "original_max_position_embeddings": 1}}, "was trained on"),
        ({"quantization": {"bits": 4}}, "quantized by MLX"),
        ({"per_layer_config": {"0": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "classifier or reranker"),
    ],
)
def test_wrong_configs_are_refused(llama, changes, message):
    edit_json(llama / "config.json", **changes)
    with pytest.raises(BlockscaleError, match=message):
        convert_checkpoint(llama)


@pytest.mark.parametrize(
    ("name", "changes", "note"),
    [
        ("mistral", {"sliding_window": 16}, "beyond 16 tokens"),
        ("qwen2", {"rope_scaling": {"type": "yarn", "truncate": None}}, "'s truncate from"),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4}}, "from 256 to 1024 tokens"),
        (
            "qwen3",
            {"rope_scaling": {"type": "yarn", "factor": 1, "attn_factor": 0.878}},
            "attn_factor has no",
        ),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "within 256 tokens"),
        (
            "qwen2",
            {"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 4, "beta_slow": 1}},
            "'s beta_fast from",
        ),
    ],
)
def test_what_llama_cpp_computes_differently_is_announced(name, changes, note, tmp_path):
    save_tiny_model(name, tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    assert note in convert_checkpoint(tmp_path).notes[0]


@pytest.mark.parametrize("name", ["llama3", "qwen2-yarn", "qwen35moe", "gemma3-unusual", "gpt2"])
def test_any_config_gives_a_writable_model_or_a_clean_error(name, tmp_path):
    save_tiny_model(name, tmp_path)
    original = (tmp_path / "config.json").read_text()
    junk = [
        None,
        True,
        0,
        -1,
        1,
        3,
        2**31,
        2**70,
        0.5,
        1e300,
        1e-320,
        float("nan"),
        "",
        "x",
        [],
        [[]],
        {},
        {"a": 1},
    ]
    rng = random.Random(name)
    refused = 0
    for _ in range(150):
        config = json.loads(original)
        section = rng.choice([config, config, config.get("rope_parameters", config)])
        section[rng.choice([*section, "text_config", "rope_scaling", "quantization_config"])] = rng.choice(
            junk
        )
        (tmp_path / "config.json").write_text(json.dumps(config))
        try:
            lay_out(convert_checkpoint(tmp_path).metadata, [])
        except BlockscaleError:
            refused += 1
    assert 20 < refused < 150


def test_converting_imports_no_framework(llama):
    script = (
        "import sys, pathlib; from blockscale.models.conversion import convert_checkpoint\n"
        "for tensor in convert_checkpoint(pathlib.Path(sys.argv[1])).tensors: tensor.read(0, 1)\n"
        "print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", script, llama], text=True).split())
    assert "blockscale.models.architectures.llama" in loaded
    assert not loaded & {"torch", "transformers", "safetensors", "sentencepiece", "huggingface_hub"}
