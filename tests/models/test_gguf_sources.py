"""GGUFs that others wrote: merged, translated, or with keys and tensors that we cannot obey."""

import functools

import gguf
import numpy as np
import pytest
from calibrating import calibrate, write_text
from llama_logits import llama_logits
from quantizing import exit_code, stored, types, write_imatrix, write_model
from tiny_models import MODELS, TOKENS, save_tiny_model

from blockscale import BlockscaleError, load, quantize_model
from blockscale.models.source import open_model


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """The F32 GGUF of a tiny model. Other tests hold these to transformers' logits."""

    @functools.cache
    def convert(name):
        folder = tmp_path_factory.mktemp(name)
        save_tiny_model(name, folder)
        return quantize_model(folder, folder / "model.gguf", "F32").files[0]

    return convert


@pytest.fixture
def edited(original, tmp_path):
    """A copy by the gguf package. Keys lack the architecture's prefix unless they start with a slash."""

    def write(name, keys=None, change=lambda tensors: None):
        reader = gguf.GGUFReader(original(name))
        architecture = reader.fields["general.architecture"].contents()
        values = {
            key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")
        }
        del values["general.architecture"]
        for key, value in (keys or {}).items():
            key = key[1:] if key.startswith("/") else f"{architecture}.{key}"
            values[key] = value(values.get(key)) if callable(value) else value
        tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
        change(tensors)

        def add_keys(writer):
            for key, value in values.items():
                if value is not None:
                    kind = (
                        gguf.GGUFValueType.UINT32
                        if type(value) is int
                        else gguf.GGUFValueType.get_type(value)
                    )
                    writer.add_key_value(key, value, kind)

        return write_model(tmp_path / "edited.gguf", tensors, architecture, prepare=add_keys)

    return write


def said(path):
    model = open_model(path)
    return " ".join(model.notes), " ".join(model.warnings)


def logits(path):
    return load(path, threads=1).logits(TOKENS)


def adding(*names, size=4):
    return lambda tensors: tensors.update(dict.fromkeys(names, np.ones(size, np.float32)))


def merging(**parts_of):
    def change(tensors):
        for name in list(tensors):
            for whole, parts in parts_of.items():
                names = [name.replace(f".{parts[0]}.", f".{part}.") for part in parts]
                if f".{parts[0]}." in name and all(part in tensors for part in names):
                    axis = -min(tensors[name].ndim, 2)
                    merged = np.concatenate([tensors.pop(part) for part in names], axis)
                    tensors[name.replace(parts[0], whole)] = merged

    return change


QKV = {"attn_qkv": ("attn_q", "attn_k", "attn_v")}
EXPERTS = {"ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps")}
DELTA_NET = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
MERGES = [("qwen2", QKV), ("gemma3", QKV), ("qwen35", DELTA_NET), ("qwen35moe", QKV | EXPERTS | DELTA_NET)]


@pytest.mark.parametrize("name", MODELS)
def test_our_own_files_get_no_word(original, name):
    assert said(original(name)) == ("", "")


@pytest.mark.parametrize(("name", "merges"), MERGES)
def test_merged_matrices_run_and_quantize_as_their_parts(original, edited, tmp_path, name, merges):
    merged = edited(name, change=merging(**merges))
    assert all(any(f".{whole}." in tensor for tensor in types(merged)) for whole in merges)
    np.testing.assert_array_equal(logits(merged), logits(original(name)))
    ours, expected = (
        stored(quantize_model(source, tmp_path).files[0]) for source in (merged, original(name))
    )
    np.testing.assert_equal(ours, expected)


@pytest.mark.parametrize(("name", "merges"), [("qwen2", QKV), ("qwen35moe", EXPERTS)])
def test_llama_cpp_reads_the_merged_rows_in_the_same_order(edited, name, merges):
    merged = edited(name, change=merging(**merges))
    expected = llama_logits(merged, TOKENS)
    # Both cache keys in fp16. Parts in another order are off by the logits' own size.
    assert np.abs(logits(merged) - expected).mean() < 0.01 * expected.std()


def test_a_merged_matrix_hands_its_scale_and_its_labels_to_each_part(edited):
    def change(tensors):
        merging(**QKV)(tensors)
        tensors["blk.0.attn_qkv.scale"] = np.float32([0.5])

    extras = {"name": ["output.weight", "blk.1.attn_qkv.weight"], "prec_a4": [True, False]}
    model = open_model(edited("llama", {f"/general.tensor_extra.{k}": v for k, v in extras.items()}, change))
    scales = {t.name: t.read(0, 1).item() for t in model.tensors if t.name.endswith(".scale")}
    assert scales == {f"blk.0.attn_{part}.scale": 0.5 for part in "qkv"}
    names, flags = (model.metadata[f"general.tensor_extra.{key}"].value for key in extras)
    assert dict(zip(names, flags, strict=True)) == {"output.weight": True} | {
        f"blk.1.attn_{part}.weight": False for part in "qkv"
    }


def test_an_imatrix_of_either_form_serves_both(original, edited, tmp_path, capsys):
    merges = QKV | EXPERTS | DELTA_NET
    sources = original("qwen35moe"), edited("qwen35moe", change=merging(**merges))
    imatrices = [
        write_imatrix(
            tmp_path / f"{index}.imatrix",
            {
                t.name: np.random.default_rng(t.data.shape[-1]).random((*t.data.shape[:-2], t.data.shape[-1]))
                for t in gguf.GGUFReader(source).tensors
                if t.name.startswith("blk.") and t.data.ndim > 1
            },
        )
        for index, source in enumerate(sources)
    ]
    results = [quantize_model(sources[1], tmp_path / f"{i.stem}.gguf", imatrix=i) for i in imatrices]
    assert [result.warnings for result in results] == [(), ()]
    np.testing.assert_equal(*(stored(result.files[0]) for result in results))

    # The drop-in splits only what the forks do not know.
    assert exit_code("llama-quantize", "--imatrix", imatrices[0], sources[1], tmp_path / "out.gguf", 100) == 0
    assert "warning" not in capsys.readouterr().err
    kinds = {name.split(".")[2] for name in types(tmp_path / "out.gguf") if name.startswith("blk.")}
    assert kinds & merges.keys() == {"attn_qkv", "ffn_gate_up_exps"}


def without_dt_suffix(tensors):
    for name in [name for name in tensors if name.endswith("ssm_dt.bias")]:
        tensors[name.removesuffix(".bias")] = tensors.pop(name)


OLLAMA_GEMMA = {
    "rope.freq_base": None,
    "rope.global.freq_base": 5000.0,
    "rope.freq_base_swa": None,
    "rope.local.freq_base": 100.0,
    "attention.sliding_window_pattern": [True] * 5 + [False, True],
    "/tokenizer.ggml.tokens": lambda tokens: [*tokens, "<image>"],
    "/tokenizer.ggml.token_type": lambda kinds: [*kinds, 3],
}
OLLAMA_QWEN = {
    "attention.head_count_kv": [0, 2, 0, 2],
    "full_attention_interval": None,
    "rope.dimension_sections": [3, 3, 2],
    "mrope_sections": [3, 3, 2],
    "rope.mrope_interleaved": True,
    "ssm.v_head_reordered": True,
    "image_token_id": 7,
    "vision.block_count": 1,
}


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("gemma3", OLLAMA_GEMMA),
        ("qwen35", OLLAMA_QWEN),
        ("qwen35", {"attention.recurrent_layers": [True, False] * 2, "full_attention_interval": 4}),
    ],
)
def test_other_writers_keys_are_translated_for_us_and_for_llama_cpp(original, edited, tmp_path, name, keys):
    source = edited(name, keys, without_dt_suffix)
    notes, warnings = said(source)
    assert ("llama.cpp reads" in notes, warnings) == (True, "")
    np.testing.assert_array_equal(logits(source), logits(original(name)))
    copy = quantize_model(source, tmp_path, "COPY").files[0]
    np.testing.assert_array_equal(llama_logits(copy, TOKENS), llama_logits(original(name), TOKENS))


def test_what_ollama_leaves_out_of_gemma_is_assumed_aloud(edited):
    missing = (
        "attention.layer_norm_rms_epsilon",
        "rope.freq_base",
        "rope.scaling.type",
        "rope.scaling.factor",
    )
    keys = dict.fromkeys(missing) | {"context_length": 131072}
    model = open_model(edited("gemma3", keys, adding("v.post_layernorm.weight", "mm.norm.weight")))
    assert [model.metadata[f"gemma3.{key}"].value for key in missing] == [1e-6, 1e6, "linear", 8]
    (warning,) = model.warnings
    assert all(key in warning for key in missing) and "v.post_layernorm" in " ".join(model.notes)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama", "something.new", 1),
        ("llama", "logit_scale", 0.5),
        ("llama", "attention.scale", 0.1),
        ("llama", "attention.sliding_window", 8),
        ("llama", "attention.rope_pattern", [True, False]),
        ("llama", "rope.freq_base", None),
        ("llama-linear", "rope.scaling.factor", None),
        ("qwen2-yarn", "rope.scaling.original_context_length", None),
        ("qwen2-yarn", "rope.scaling.beta_fast", 64.0),
        ("qwen3", "pooling_type", 3),
        ("qwen3moe", "expert_gating_func", 2),
        ("qwen35", "rope.dimension_count", None),
        ("gemma3", "attention.sliding_window", None),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "rope.local.freq_base", 7.0),
        ("gpt2", "rope.freq_base", 100.0),
    ],
)
def test_a_key_that_is_not_obeyed_or_is_missing_is_named(edited, name, key, value):
    assert key in said(edited(name, {key: value}))[1]


def test_keys_that_ask_for_nothing_else_get_no_word(edited):
    keys = {"attention.causal": True, "pooling_type": 0, "logit_scale": 1.0, "attention.scale": 0.25}
    keys |= {"attention.sliding_window": 256, "attention.rope_pattern": [True, True], "expert_count": 0}
    keys |= {"expert_used_count": 0, "tensor_data_layout": "pth", "rope.scaling.finetuned": True}
    assert said(edited("llama", keys, adding("blk.0.attn_q.input_scale", "blk.0.attn_q.scale", size=1))) == (
        "",
        "",
    )


ROTATED = {"/prism.hadamard.version": 1, "/prism.hadamard.weight_names": ["blk.0.ffn_up.weight"]}


@pytest.mark.parametrize(
    ("name", "keys", "tensors", "message"),
    [
        ("qwen3", {"attention.causal": False}, (), "causal is False"),
        ("llama", ROTATED, (), "prism.hadamard"),
        ("qwen3moe", {"expert_group_count": 2}, (), "groups of experts"),
        ("qwen35", {"ssm.v_head_reordered": False}, (), "v_head_reordered"),
        ("qwen35", {"attention.recurrent_layers": [True, False, False, False]}, (), "recurrent_layers"),
        ("gemma3", {"rope.dimension_count_swa": 8}, (), "dimension_count_swa"),
        ("llama", {}, ["blk.1.attn_sinks.weight"], "blk.1.attn_sinks"),
        ("llama", {}, ["blk.0.attn_norm.bias"], "attn_norm.bias"),
        ("llama", {}, ["blk.0.attn_norm.scale"], "attn_norm.scale"),
        ("llama", {}, ["rope_factors_long.weight"], "rope_factors_long"),
    ],
)
def test_another_function_is_never_run_but_may_be_rounded(
    edited, tmp_path, capsys, name, keys, tensors, message
):
    source, text = edited(name, keys, adding(*tensors)), write_text(tmp_path)
    output = "-o", tmp_path / "out.gguf"
    for words in (
        ("run", source, "-p", "a"),
        ("eval", source, "--text", text),
        ("imatrix", source, "--text", text, *output),
    ):
        assert exit_code(*words) == 1
        assert message in capsys.readouterr().err
    with pytest.raises(BlockscaleError, match=message):
        calibrate(source, tmp_path, text)
    assert bool(quantize_model(source, dry_run=True).warnings) == (keys == ROTATED)


def test_every_command_that_runs_a_model_shows_the_warnings(edited, tmp_path, capsys):
    source, text = edited("llama", {"something.new": 1}, adding("extra.weight")), write_text(tmp_path, 200)
    chunk = "-c", 32, "--chunks", 1
    for words in (
        ("run", source, "-p", "a", "-n", 1),
        ("eval", source, "--text", text, *chunk),
        ("imatrix", source, "--text", text, *chunk, "-o", tmp_path / "out.gguf"),
        ("quantize", source, "--calibration-text", text, "--dry-run"),
    ):
        assert exit_code(*words) == 0
        errors = capsys.readouterr().err
        assert errors.count("llama.something.new = 1") == errors.count("extra.weight") == 1
