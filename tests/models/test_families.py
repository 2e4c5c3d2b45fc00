"""What is particular to the newer families: their other shapes, their limits and their large tables."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from calibrating import Warnings, calibrate, write_text
from eager_ops import logits_of
from llama_logits import run_c_program
from safetensors.torch import load_file
from tiny_models import (
    FAMILIES,
    GROUPED,
    LATENT_YARN,
    MODELS,
    TOKENS,
    add_mtp_head,
    edit_json,
    edit_weights,
    reference_logits,
    save_tiny_model,
)

from blockscale import BlockscaleError, quantize_model
from blockscale.backends.cpu.device import Cpu
from blockscale.calibration.tensors import HeldTensor
from blockscale.files.gguf.reader import read_gguf
from blockscale.files.model import Value, ValueType
from blockscale.formats import F32
from blockscale.models.conversion import check_small_files
from blockscale.models.source import open_model
from blockscale.planning.runtimes import UNKNOWN_TO_THE_FORK
from blockscale.runtime.engine import Engine


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Saves a tiny model with other settings in `tmp_path`, and gives transformers' logits."""

    def save(name, changes, **options):
        model_type, settings = MODELS[name]
        own = {"text_config": settings["text_config"] | changes} if "text_config" in settings else changes
        monkeypatch.setitem(MODELS, name, (model_type, settings | own))
        return reference_logits(save_tiny_model(name, tmp_path, **options))

    return save


def assert_gives(model, expected):
    """By the reference and by the kernels, whose keys and values are in fp16."""
    np.testing.assert_allclose(logits_of(model, TOKENS), expected, 0, 2e-4 * expected.std())
    engine = Engine(model, Cpu(1))
    found = engine.logits(engine.session(len(TOKENS)).feed(TOKENS))
    np.testing.assert_allclose(found, expected, 0, 0.01 * expected.std())


NO_TRUNCATION = {
    "rope_type": "yarn",
    "factor": 8.0,
    "truncate": False,
    "original_max_position_embeddings": 64,
}
OTHER_SHAPES = [
    (
        "granitehybrid",
        {"mamba_n_groups": 1, "mamba_d_state": 24, "mamba_conv_bias": False, "mamba_d_conv": 2},
        "",
    ),
    ("granitehybrid", {"position_embedding_type": "rope", "num_local_experts": 0}, ""),
    ("granitehybrid", {"mamba_expand": 3}, "mamba_expand"),
    ("qwen4exp", {"ngram_size": 2, "heads_per_ngram": 4, "eos_token_id": TOKENS[3:5], "hc_count": 2}, ""),
    ("muse-glimmer-vision", {"num_hidden_layers": 5, "num_key_value_heads": 1, "head_dim": 16}, "tower"),
    ("gpt-oss", {"rope_parameters": NO_TRUNCATION, "num_key_value_heads": 1}, "truncate"),
    ("gpt-oss", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
    ("deepseek2", {"topk_method": "group_limited_greedy", "q_lora_rank": 32} | GROUPED, "two best"),
    ("deepseek3", {"rope_interleave": False, "norm_topk_prob": False, "rope_parameters": LATENT_YARN}, ""),
    ("glm4moe", {"attention_bias": False, "use_qk_norm": False, "n_shared_experts": 2} | GROUPED, ""),
    ("glm4moe-lite", {"mlp_layer_types": ["sparse"] * 2, "rms_norm_eps": 1e-3, "q_lora_rank": None}, ""),
    ("lfm2moe", {"use_expert_bias": False, "num_dense_layers": 0, "tie_word_embeddings": False}, ""),
]


@pytest.mark.parametrize(("name", "changes", "word"), OTHER_SHAPES, ids=lambda own: str(own)[:24])
def test_other_shapes_under_the_names_of_transformers_5(name, changes, word, saved, tmp_path):
    expected, model = saved(name, changes, save_original_format=False), open_model(tmp_path)
    assert_gives(model, expected)
    said = " ".join((*model.notes, *model.warnings))
    assert word in said if word else not said


@pytest.mark.parametrize("name", ["laguna", "bailing", "granitemoe"])
def test_the_other_spellings(name, saved, tmp_path):
    expected = saved(name, {}, save_original_format=False)
    assert_gives(open_model(tmp_path), expected)


PUBLISHED_KEYS = {
    "laguna": {"partial_rotary_factor": 0.5, "swa_attention_sink_enabled": False},
    "qwen4exp": {"mtp": {"hybrid": True, "num_hidden_layers": 1}},
    "gemma4-unified": {"enable_moe_block": False, "hidden_size_per_layer_input": 0},
    "bailing": {"use_qk_norm": True, "use_nGPT": False, "partial_rotary_factor": 0.5, "rotary_dim": 8},
    "lfm2": {"theta": 1e6},
}


@pytest.mark.parametrize("name", PUBLISHED_KEYS)
def test_keys_that_publishers_add_mean_what_they_do_to_transformers(name, tmp_path):
    kind = type(save_tiny_model(name, tmp_path))
    edit_json(tmp_path / "config.json", **PUBLISHED_KEYS[name])
    model, expected = open_model(tmp_path), reference_logits(kind.from_pretrained(tmp_path))
    np.testing.assert_allclose(logits_of(model, TOKENS), expected, 0, 2e-4 * expected.std())
    assert not model.warnings


def test_the_gates_of_gpt_oss_are_clamped(tmp_path):
    model = save_tiny_model("gpt-oss", tmp_path)
    for layer in model.model.layers:
        layer.mlp.experts.gate_up_proj.data *= 8
        layer.mlp.experts.down_proj.data /= 32
    model.save_pretrained(tmp_path)
    assert_gives(open_model(tmp_path), reference_logits(model))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("granitehybrid", "time_step_limit", [0.0, 0.1]),
        ("granitehybrid", "layer_types", ["mamba", "sliding_attention"]),
        ("qwen4exp", "output_gate_type", None),
        ("qwen4exp", "ple_layer_ids", [2]),
        ("gemma4", "per_layer_config", {"1": {"head_dim": 32}, "3": {"head_dim": 16}}),
        ("gemma4", "num_kv_shared_layers", 1),
        ("laguna", "moe_router_logit_softcapping", 5.0),
        ("laguna", "mlp_layer_types", ["sparse", "dense"]),
        ("gpt-oss", "swiglu_limit", 5.0),
        ("deepseek3", "scoring_func", "softmax"),
        ("deepseek3", "n_group", 3),
        ("lfm2", "conv_bias", True),
        ("lfm2moe", "routed_scaling_factor", 2.0),
        ("bailing", "kda_safe_gate", False),
        ("bailing", "architectures", ["BailingMoeV2_5ForCausalLM"]),
        ("deepseek2", "mlp_bias", True),
    ],
    ids=str,
)
def test_what_llama_cpp_would_run_wrongly_is_refused_without_the_weights(name, key, value, tmp_path):
    model_type, settings = MODELS[name]
    transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(settings))).save_pretrained(
        tmp_path
    )
    edit_json(tmp_path / "config.json", **{key: value})
    with pytest.raises(BlockscaleError, match=f"config.json: {key} is .*; it must be"):
        check_small_files(tmp_path)


def test_hash_constants_that_were_cast_are_refused(tmp_path):
    save_tiny_model("qwen4exp", tmp_path)
    name, constants = next(
        own for own in load_file(tmp_path / "model.safetensors").items() if "multipl" in own[0]
    )
    assert constants.max() > 2**53
    edit_weights(tmp_path, {name: constants.double()})
    with pytest.raises(BlockscaleError, match="layer_multipliers holds float64; it must be int64"):
        open_model(tmp_path)


@pytest.mark.parametrize("name", ["deepseek3", "qwen4exp"])
def test_fp8_checkpoints(name, tmp_path):
    """DeepSeek's has a scale for each tile; Qwen's table, one for all its shards."""
    save_tiny_model(name, tmp_path)
    codes, decoded = {}, {}
    for key, weight in load_file(tmp_path / "model.safetensors").items():
        if ".shard_" in key:
            scales, factors = (
                {key.partition(".shard_")[0] + ".weight_scale": torch.tensor([2.0**-8])},
                2.0**-8,
            )
        elif name == "deepseek3" and "proj" in key:
            grid = 2.0 ** -torch.randint(
                6, 9, [-(-size // 32) for size in weight.shape], generator=torch.manual_seed(0)
            )
            scales = {f"{key}_scale_inv": grid}
            factors = grid.repeat_interleave(32, 0).repeat_interleave(32, 1)[: len(weight), : weight.shape[1]]
        else:
            continue
        codes |= {key: (weight / factors).to(torch.float8_e4m3fn), **scales}
        decoded[key] = codes[key].float() * factors
    edit_weights(tmp_path, decoded)
    expected = reference_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    edit_weights(tmp_path, codes)
    edit_json(
        tmp_path / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]}
    )
    assert_gives(open_model(tmp_path), expected)


def test_older_files_with_one_matrix_for_keys_and_values(tmp_path):
    reference, model = save_tiny_model("deepseek2", tmp_path), open_model(tmp_path)
    tensors = [own for own in model.tensors if own.name.split(".")[-2] not in ("attn_k_b", "attn_v_b")]
    for number, layer in enumerate(reference.model.layers):
        both = layer.self_attn.kv_b_proj.weight.detach().numpy()
        tensors.append(HeldTensor(f"blk.{number}.attn_kv_b.weight", both.shape, F32, both.view(np.uint8)))
    metadata = {key: own for key, own in model.metadata.items() if not key.endswith("_mla")}
    for key, size in {"head_count_kv": 4, "key_length": 40, "value_length": 24}.items():
        metadata[f"deepseek2.attention.{key}"] = Value(ValueType.UINT32, size)
    assert_gives(replace(model, metadata=metadata, tensors=tensors), reference_logits(reference))


def test_the_mtp_head_of_deepseek_is_left_out_with_a_note(tmp_path):
    expected = reference_logits(save_tiny_model("deepseek3", tmp_path))
    add_mtp_head(tmp_path)
    assert_gives(model := open_model(tmp_path), expected)
    assert ["left out the MTP head" in note for note in (*model.notes, *model.warnings)] == [True]


def test_a_table_is_never_held_whole(saved, tmp_path, monkeypatch):
    monkeypatch.setattr("blockscale.planning.reading._SLAB_VALUES", 2**20)  # so that this table has many
    saved("qwen4exp", {"ngram_vocab_size_base": 2**18})
    size, text = (tmp_path / "model.safetensors").stat().st_size, write_text(tmp_path)
    options = {"target_bpw": 6, "calibration_tokens": 64, "types": "q4_0,q8_0", "force": True}
    tracemalloc.start()
    calibrate(tmp_path, tmp_path / "out.gguf", text, **options)
    Engine(open_model(tmp_path), Cpu(1)).session(8).feed(TOKENS[:8])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size / 2


@pytest.mark.parametrize("name", FAMILIES)
def test_presets_route_as_llama_cpp_does_and_say_if_the_fork_cannot_load_the_file(name, tmp_path):
    save_tiny_model(name, tmp_path, torch.bfloat16)
    source = quantize_model(tmp_path, tmp_path / "source.gguf", "BF16").files[0]
    is_known = read_gguf(source).metadata["general.architecture"].value not in UNKNOWN_TO_THE_FORK
    planned = quantize_model(source, tmp_path / "rocm.gguf", dry_run=True)
    assert any("does not know the architecture" in own for own in planned.warnings) != is_known
    for preset, number in (("Q4_0", 2), ("MXFP4_MOE", 38)):
        run_c_program("llama_quantize", source, tmp_path / "theirs.gguf", number, recent=not is_known)
        ours = quantize_model(source, tmp_path / "ours.gguf", preset, force=True).files[0]
        found, expected = (
            {t.name: t.format.label for t in read_gguf(own).tensors}
            for own in (ours, tmp_path / "theirs.gguf")
        )
        assert found == expected


def test_a_calibrated_run_says_what_the_fork_lacks_before_its_work(tmp_path):
    class Impatient(Warnings):
        def started(self, *_):
            raise KeyboardInterrupt

    save_tiny_model("glm4moe-lite", tmp_path)
    add_mtp_head(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        quantize_model(tmp_path, tmp_path / "out.gguf", calibrate=True, observer=(heard := Impatient()))
    assert ["add --mtp drop" in own for own in heard.messages] == [True]


def test_the_scales_of_gemmas_experts_are_warned_of_or_folded_for_the_fork(saved, tmp_path):
    expected, text = saved("gemma4-moe", {}), write_text(tmp_path)
    plain, stock = (quantize_model(tmp_path, tmp_path / "x.gguf", own, dry_run=True) for own in (100, "Q4_0"))
    assert ["twice" in own for own in plain.warnings] == [True] and not stock.warnings
    options = {"preset": "Q8_0_ROCMFPX", "calibration_tokens": 256, "calibrate": True}
    result = quantize_model(tmp_path, tmp_path / "out.gguf", calibration_text=text, **options)
    assert not any("twice" in own for own in result.warnings)
    assert not any(own.name.endswith("_exps.scale") for own in read_gguf(result.files[0]).tensors)
    # Eight bits give a few per cent. Without the scales, or with their squares, it is over 30 %.
    assert (logits_of(open_model(result.files[0]), TOKENS) - expected).std() < 0.1 * expected.std()
