"""A checkpoint folder as the source."""

import numpy as np
import pytest
import torch
from quantizing import stored, true_weights, types
from tiny_models import MtpHead, edit_weights, save_tiny_model

from blockscale import BlockscaleError, quantize_model
from blockscale.files.gguf.reader import read_gguf
from blockscale.formats import Q4_0_ROCMFP4


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "My model é"


def test_f32_weights_are_encoded_without_rounding_first(folder, tmp_path):
    weights = save_tiny_model("qwen3", folder).model.layers[0].mlp.up_proj.weight.detach().numpy()
    (output,) = quantize_model(folder, tmp_path).files
    assert output.name == "My model é-Q4_0_ROCMFP4.gguf"
    assert np.array_equal(stored(output)["blk.0.ffn_up.weight"], Q4_0_ROCMFP4.encode(weights))
    assert not np.array_equal(
        Q4_0_ROCMFP4.encode(weights.astype("f2").astype("f4")), Q4_0_ROCMFP4.encode(weights)
    )


@pytest.mark.parametrize("preset", ["Q4_0_ROCMFP4", "NVFP4"])
def test_converting_first_changes_nothing(folder, tmp_path, preset):
    save_tiny_model("qwen35moe", folder, torch.bfloat16)
    (converted,) = quantize_model(folder, tmp_path, "COPY").files
    assert read_gguf(converted).metadata["general.file_type"].value == 32
    direct, indirect = (quantize_model(s, tmp_path, preset).files[0] for s in (folder, converted))
    assert direct.read_bytes() == indirect.read_bytes()


@pytest.mark.parametrize("mtp", ["keep", "drop", "only"])
def test_mtp_means_the_same_for_a_checkpoint_and_its_gguf(folder, tmp_path, mtp):
    edit_weights(folder, MtpHead(save_tiny_model("qwen35", folder)).tensors())
    (converted,) = quantize_model(folder, tmp_path, "COPY").files
    direct, indirect = (quantize_model(s, tmp_path, mtp=mtp).files[0] for s in (folder, converted))
    assert types(direct) == types(indirect)
    assert types(direct).get("blk.4.nextn.eh_proj.weight") == (None if mtp == "drop" else "q8_0")
    keys = [{k: v for k, v in read_gguf(f).metadata.items() if "qwen35" in k} for f in (direct, indirect)]
    assert keys[0].keys() == keys[1].keys()
    assert keys[0]["qwen35.block_count"] == keys[1]["qwen35.block_count"]


def test_a_quantized_checkpoint_needs_no_flag_and_gets_a_note(folder, tmp_path):
    name = "model.layers.0.mlp.up_proj.weight"
    codes = save_tiny_model("qwen3", folder).state_dict()[name].mul(64).to(torch.float8_e4m3fn)
    edit_weights(folder, {name: codes, f"{name}_scale": torch.tensor(1 / 64)})
    result = quantize_model(folder, tmp_path, "BF16", tokenizer_pre="llama-bpe")
    assert any("already quantized (FP8)" in note for note in result.notes)
    assert np.array_equal(true_weights(result.files[0])["blk.0.ffn_up.weight"], codes.float() / 64)
    assert read_gguf(result.files[0]).metadata["tokenizer.ggml.pre"].value == "llama-bpe"


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_no_file_of_a_checkpoint_is_replaced(folder, name):
    save_tiny_model("qwen3", folder)
    with pytest.raises(BlockscaleError, match="is also an input"):
        quantize_model(folder, folder / name, force=True)
