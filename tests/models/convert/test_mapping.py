"""The rules run backwards, and any slab of any tensor can be read alone."""

import tracemalloc

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from tiny_models import MODELS, edit_json, edit_weights, save_tiny_model

from blockscale.files import lazy_array
from blockscale.files.lazy_array import InMemory
from blockscale.files.safetensors.reader import StoredArray
from blockscale.models.architecture import architecture_for
from blockscale.models.conversion import convert_checkpoint
from blockscale.models.convert.config import Config
from blockscale.models.convert.steps import Regroup

TEXT_MODELS = [name for name in MODELS if not name.endswith("vision")]


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_undoing_the_rules_gives_the_checkpoint_back(name, tmp_path):
    save_tiny_model(name, tmp_path)
    converted = {t.name: t.read(0, t.rows).reshape(t.shape) for t in convert_checkpoint(tmp_path).tensors}
    config = Config.read(tmp_path)
    restored = {}
    for rule in architecture_for(config)(config).rules():
        if rule.name in converted:
            for source, part in rule.to_checkpoint(InMemory(converted[rule.name])).items():
                restored[source] = restored.get(source, 0) + part.read_all()

    # transformers saves a text-only Qwen3.5 under the multimodal prefix, and loads either.
    stored = {
        key.replace("language_model.", ""): value
        for key, value in load_file(tmp_path / "model.safetensors").items()
    }
    for key in [key for key in stored if ".shard_0." in key]:
        shards = [stored.pop(own) for own in sorted(stored) if ".shard_" in own]
        stored[key.replace(".shard_0", "")] = np.concatenate(shards)
    stored = {key: value for key, value in stored.items() if value.dtype != np.int64}  # those become keys
    # transformers gives every output of Ling's the name that only latent attention's has when published.
    stored = {
        key.replace(".0.attention.dense", ".0.attention.o_proj"): value for key, value in stored.items()
    }
    assert restored.keys() == stored.keys()
    for key, expected in stored.items():
        # Adding 1, scaling and exp each round once in float32.
        tolerance = 5e-7 if expected.ndim == 1 else 0
        np.testing.assert_allclose(restored[key], expected, 0, tolerance, err_msg=key, strict=True)


def test_regroup_by_hand():
    x = InMemory(np.arange(14))
    assert Regroup(2, 3, width=2, skip=2).apply(x).read_all().tolist() == [
        0,
        1,
        2,
        3,
        8,
        9,
        4,
        5,
        10,
        11,
        6,
        7,
        12,
        13,
    ]


@pytest.mark.parametrize("name", ["llama3", "mixtral", "qwen35moe", "gpt2"])
def test_any_slab_equals_those_rows_of_the_whole(name, tmp_path, monkeypatch):
    save_tiny_model(name, tmp_path, torch.bfloat16, save_original_format=name == "mixtral")
    rng = np.random.default_rng(0)
    for tensor in convert_checkpoint(tmp_path).tensors:
        whole = tensor.read(0, tensor.rows)
        with monkeypatch.context() as patch:
            patch.setattr(lazy_array, "SLAB_VALUES", 1000)
            for start, stop in [(0, 0), *np.sort(rng.integers(0, tensor.rows + 1, (6, 2))).tolist()]:
                slab = tensor.read(start, stop)
                assert slab.flags.c_contiguous and slab.dtype == tensor.format.dtype
                assert slab.shape == (stop - start, tensor.columns)
                assert slab.tobytes() == whole[start:stop].tobytes(), tensor.name


def test_huge_tensors_are_read_in_slabs_with_one_read_each(tmp_path, monkeypatch):
    save_tiny_model("qwen3moe", tmp_path, torch.bfloat16, save_original_format=False)
    tokens, size = 65536, 8192
    edit_json(
        tmp_path / "config.json", vocab_size=tokens, moe_intermediate_size=size, tie_word_embeddings=True
    )
    shapes = {"model.embed_tokens.weight": (tokens, 64)}
    for layer in range(2):
        shapes[f"model.layers.{layer}.mlp.experts.gate_up_proj"] = (5, 2 * size, 64)
        shapes[f"model.layers.{layer}.mlp.experts.down_proj"] = (5, 64, size)
    big = {name: torch.ones(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    edit_weights(tmp_path, big | {"lm_head.weight": None})
    tensors = [tensor for tensor in convert_checkpoint(tmp_path).tensors if tensor.nbytes > 5e6]
    assert len(tensors) == 7

    reads = []
    read = StoredArray.read
    monkeypatch.setattr(StoredArray, "read", lambda *arguments: reads.append(None) or read(*arguments))
    slab_values = 1 << 17
    tracemalloc.start()
    try:
        for tensor in tensors:
            step = slab_values // tensor.columns
            for start in range(0, tensor.rows, step):
                assert tensor.read(start, start + step).nbytes == 2 * slab_values
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * slab_values
    assert len(reads) == sum(tensor.nbytes for tensor in tensors) // (2 * slab_values)
