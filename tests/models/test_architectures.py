"""Converted by us and run by stock llama.cpp, each architecture gives transformers' logits."""

import hashlib
import json
import re

import numpy as np
import pytest
import torch
import transformers
from eager_ops import EagerOps
from llama_logits import llama_logits, llama_token_ids
from peers import GOLDEN, hub_model
from safetensors.torch import load_file
from tiny_models import (
    MODELS,
    TOKENS,
    MtpHead,
    edit_json,
    edit_weights,
    reference_logits,
    save_tiny_model,
    values_of,
)
from tiny_tokenizers import TEXT

import blockscale
from blockscale.files.gguf.reader import read_gguf
from blockscale.models.architecture import known_architectures, network_for
from blockscale.models.blocks import architecture_of
from blockscale.models.conversion import convert_checkpoint
from blockscale.planning.runtimes import UNKNOWN_TO_THE_FORK


def to_gguf(source, folder, **options):
    blockscale.quantize_model(source, folder / "model.gguf", preset="F32", **options)
    return folder / "model.gguf"


def assert_logits_agree(actual, expected, name=""):
    # Float32 rounding, except that llama.cpp looks GELU up in a table of F16.
    tolerance = 1e-2 if name.startswith(("gemma", "gpt2")) else 2e-4
    assert np.abs(actual - expected).max() < tolerance * expected.std()


def test_every_architecture_has_a_tiny_model():
    tested = {model_type for model_type, _ in MODELS.values()}
    tested.add("muse_glimmer_text")  # which transformers has only within its wrapper
    assert tested == {name for architecture in known_architectures() for name in architecture.model_types}


@pytest.mark.parametrize("name", MODELS)
def test_logits(name, tmp_path):
    """This llama.cpp is about as old as the fork. A recent one judges the families that both lack."""
    model, gguf = save_tiny_model(name, tmp_path), to_gguf(tmp_path, tmp_path)
    if architecture_of(read_gguf(gguf)) not in UNKNOWN_TO_THE_FORK:
        assert_logits_agree(llama_logits(gguf, TOKENS), reference_logits(model), name)
    converted = convert_checkpoint(tmp_path)
    assert ["--mmproj" in note for note in converted.notes + converted.warnings] == (
        [True] if name.endswith("vision") else []
    )


@pytest.mark.parametrize("name", ["mixtral", "qwen3moe", "qwen35moe-vision", "gemma3-vision"])
def test_logits_under_the_names_of_transformers_5(name, tmp_path):
    model = save_tiny_model(name, tmp_path, save_original_format=False)
    stored = load_file(tmp_path / "model.safetensors")
    assert any(
        key.endswith("experts.gate_up_proj") or key.startswith("model.language_model") for key in stored
    )
    assert_logits_agree(llama_logits(to_gguf(tmp_path, tmp_path), TOKENS), reference_logits(model), name)


@pytest.mark.parametrize(
    ("changes", "as_transformers"),
    [
        ({"attention_factor": 1.4}, True),
        ({"mscale": 1.0, "mscale_all_dim": 0.2}, True),
        ({"attn_factor": 0.878}, True),
        ({"beta_fast": 2.0}, False),
    ],
    ids=str,
)
def test_yarn_runs_as_in_llama_cpp_and_says_where_transformers_differs(changes, as_transformers, tmp_path):
    save_tiny_model("qwen2-yarn", tmp_path)
    edit_json(tmp_path / "config.json", rope_parameters=MODELS["qwen2-yarn"][1]["rope_parameters"] | changes)
    theirs, model = llama_logits(to_gguf(tmp_path, tmp_path), TOKENS), convert_checkpoint(tmp_path)
    tensors = {name: torch.tensor(values) for name, values in values_of(model).items()}
    assert_logits_agree(EagerOps(tensors, TOKENS).run(network_for(model)).numpy(), theirs)
    expected = reference_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert np.allclose(theirs, expected, atol=1e-3) == as_transformers
    assert any("results differ" in note for note in model.notes) != as_transformers


@pytest.mark.parametrize("name", ["qwen35", "qwen35moe"])
@pytest.mark.parametrize("mode", ["keep", "only"])
def test_mtp_head_logits(name, mode, tmp_path):
    model = save_tiny_model(name, tmp_path)
    head = MtpHead(model)
    edit_weights(tmp_path, head.tensors())
    edit_json(tmp_path / "config.json", mtp_num_hidden_layers=1)
    gguf = to_gguf(tmp_path, tmp_path, mtp=mode)

    hidden = torch.randn(len(TOKENS), 64, generator=torch.Generator().manual_seed(2))
    assert_logits_agree(llama_logits(gguf, TOKENS, hidden), head.logits(model, TOKENS, hidden))
    if mode == "keep":
        assert_logits_agree(llama_logits(gguf, TOKENS), reference_logits(model), name)


def test_real_gpt2(tmp_path):
    folder = hub_model("openai-community/gpt2")
    gguf = to_gguf(folder, tmp_path)
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT + "<|endoftext|>")
    assert llama_token_ids(gguf, TEXT + "<|endoftext|>") == tokens

    expected = reference_logits(transformers.AutoModelForCausalLM.from_pretrained(folder), tokens[:32])
    actual = llama_logits(gguf, tokens[:32])
    gguf.unlink()
    centred = [logits - logits.mean(axis=1, keepdims=True) for logits in (actual, expected)]
    assert_logits_agree(*centred, "gpt2")


def test_smollm2_equals_the_reference_converter():
    golden = json.loads((GOLDEN / "smollm2-135m.json").read_text())
    model = convert_checkpoint(hub_model("HuggingFaceTB/SmolLM2-135M-Instruct"))

    digests = [
        (t.name, f"{t.format.ggml_id}:{hashlib.sha256(t.read(0, t.rows).tobytes()).hexdigest()[:16]}")
        for t in model.tensors
    ]
    assert digests == list(golden["BF16"].items())

    ours = {
        key: v.value if v.item_type is None else f"{len(v.value)} items" for key, v in model.metadata.items()
    }
    assert ours.pop("general.name") == model.name == "SmolLM2-135M-Instruct"
    set_when_writing = {"general.file_type": 32, "general.quantization_version": 2}
    epsilon = "llama.attention.layer_norm_rms_epsilon"
    ours[epsilon] = float(np.float32(ours[epsilon]))
    assert ours.pop("tokenizer.ggml.eos_token_ids") == "1 items"
    assert ours["general.license"] == "apache-2.0"
    from_the_card = re.compile(r"general\.(license|base_model|tags|languages)")  # the reference had no card
    assert {k: v for k, v in ours.items() if not from_the_card.match(k)} | set_when_writing == golden[
        "metadata"
    ]
    assert model.notes == model.warnings == []
