"""Stock llama.cpp as the judge: its quantizer's bytes, and its graphs running our files."""

import gguf
import numpy as np
import pytest
from peers import GOLDEN, run_llama
from quantizing import (
    CHAT_TEMPLATE,
    add_byte_tokenizer,
    divergence,
    exit_code,
    gaussian,
    runnable_model,
    runnable_parts,
    stored,
    true_weights,
    types,
    write_model,
)

from blockscale import quantize_model
from blockscale.planning.gguf.scale_tensors import APPLIED_SCALES

STOCK_PRESETS = [
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q5_K_S",
    "Q6_K",
    "Q8_0",
    "MXFP4_MOE",
    "F16",
    "BF16",
    "F32",
    "COPY",
]


def assert_same_files(tmp_path, source, preset, *flags):
    for folder in ("ours", "theirs"):
        (tmp_path / folder).mkdir()
    run_llama("llama-quantize", *flags, source, tmp_path / "theirs/out.gguf", preset, 1)
    assert exit_code("llama-quantize", *flags, source, tmp_path / "ours/out.gguf", preset, 1) == 0
    ours, theirs = (
        {f.name: f.read_bytes() for f in (tmp_path / side).iterdir()} for side in ("ours", "theirs")
    )
    assert ours == theirs


@pytest.mark.parametrize("preset", STOCK_PRESETS)
@pytest.mark.parametrize(("model", "weighted"), [("dense", False), ("dense", True), ("moe", True)])
def test_stock_presets_give_llama_quantizes_whole_file(tmp_path, model, weighted, preset):
    flags = ["--imatrix", GOLDEN / f"{model}.imatrix.gguf"] if weighted else []
    assert_same_files(tmp_path, GOLDEN / f"{model}.gguf", preset, *flags)


@pytest.mark.parametrize(
    ("preset", "flags"),
    [
        ("Q4_K_M", ["--pure"]),
        ("q5_k", ["--pure"]),
        ("2", ["--leave-output-tensor"]),
        ("Q4_0", ["--token-embedding-type", "Q5_K", "--output-tensor-type", "f16"]),
        ("Q4_0", ["--tensor-type", r"blk\.[12]\.ATTN_Q=nvfp4", "--tensor-type", "attn_q=mxfp4"]),
        (
            "Q4_0",
            ["--imatrix", GOLDEN / "moe.imatrix.gguf", "--include-weights", "ffn", "--include-weights", "_q"],
        ),
        ("Q4_0", ["--imatrix", GOLDEN / "moe.imatrix.gguf", "--exclude-weights", "ffn_down"]),
        ("Q6_K", ["--imatrix", GOLDEN / "moe.imatrix.gguf", "--prune-layers", "5,4"]),
        ("Q8_0", ["--prune-layers", "5", "--override-kv", "a=int:-3"]),
        ("Q8_0", ["--override-kv", "llama.context_length=int:9", "--override-kv", "b=str:x=y:z"]),
        ("Q8_0", ["--override-kv", "c=float:0.1", "--override-kv", "d=bool:true"]),
        ("Q8_0", ["--tensor-type", r"^blk\.[[:digit:]]+\.(?!attn)[[:alpha:]_]+_exps=q5_0"]),
        ("Q8_0", ["--keep-split"]),
    ],
)
def test_flags_give_llama_quantizes_whole_file(tmp_path, preset, flags):
    assert_same_files(tmp_path, GOLDEN / "moe.gguf", preset, *flags)


def test_pruning_keeps_each_layers_own_weights_and_importance(tmp_path):
    """llama-quantize cannot judge this: it renames the later layers, then reads them by their new names."""
    flags, source = ("--imatrix", GOLDEN / "moe.imatrix.gguf"), GOLDEN / "moe.gguf"
    run_llama("llama-quantize", *flags, source, tmp_path / "whole.gguf", "Q6_K", 1)
    assert (
        exit_code("llama-quantize", *flags, "--prune-layers", "1,4", source, tmp_path / "cut.gguf", "Q6_K")
        == 0
    )
    whole, cut = stored(tmp_path / "whole.gguf"), stored(tmp_path / "cut.gguf")
    kept = [name for name in whole if not name.startswith(("blk.1.", "blk.4."))]
    assert all(np.array_equal(whole[old], cut[new]) for old, new in zip(kept, cut, strict=True))
    assert list(cut) == list(whole)[: len(cut)]


@pytest.mark.parametrize("flags", [[], ["--keep-split"]])
def test_shards_are_merged_or_kept_as_llama_quantize_does(tmp_path, flags):
    run_llama("llama-gguf-split", "--split-max-tensors", 20, GOLDEN / "moe.gguf", tmp_path / "in")
    assert_same_files(tmp_path, tmp_path / "in-00001-of-00003.gguf", "Q5_0", *flags)


@pytest.mark.parametrize("first", ["Q8_0", "IQ4_XS", "TQ2_0"])
def test_requantizing_gives_llama_quantizes_whole_file(tmp_path, first):
    run_llama("llama-quantize", GOLDEN / "moe.gguf", tmp_path / "in.gguf", first, 1)
    assert_same_files(tmp_path, tmp_path / "in.gguf", "Q5_1", "--allow-requantize")


def test_eight_experts_give_llama_quantizes_whole_file(tmp_path):
    assert_same_files(tmp_path, runnable_model(tmp_path / "in.gguf", experts=8, layers=1), "Q4_0")
    assert types(tmp_path / "ours/out.gguf")["blk.0.attn_k.weight"] == "q8_0"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return runnable_model(tmp_path_factory.mktemp("llama") / "llama.gguf")


# An unrelated model diverges by about 1.
@pytest.mark.parametrize(
    ("preset", "bound"),
    [("F32", 1e-4), ("F16", 1e-4), ("BF16", 1e-3), ("Q8_0", 3e-3), ("MXFP4", 0.2), ("NVFP4", 0.15)],
)
def test_llama_cpp_runs_our_files_whole_and_split(llama, tmp_path, preset, bound):
    whole = quantize_model(llama, tmp_path / "whole.gguf", preset)
    split = quantize_model(llama, tmp_path / "split.gguf", preset, split_max_size="300kB")
    assert len(split.files) > 1
    assert all(path.stat().st_size <= 300_000 for path in split.files)
    assert divergence(llama, split.files[0]) == divergence(llama, whole.files[0]) < bound
    assert gguf.GGUFReader(split.files[0]).fields["tokenizer.chat_template"].contents() == CHAT_TEMPLATE


def test_llama_cpp_chats_with_a_converted_checkpoint(smollm, tmp_path):
    first = quantize_model(smollm, tmp_path, "NVFP4", split_max_size="50MB").files[0]
    prompt = "What is the capital of France?"
    options = ("--jinja", "--single-turn", "--no-warmup", "--temp", 0, "-n", 12, "-c", 256, "-t", 1)
    reply = run_llama("llama-completion", "-m", first, "-p", prompt, *options).stdout
    assert "named SmolLM" in reply  # the chat template's default system message
    assert "Paris" in reply


def scale_fidelity(tmp_path, architecture, **options):
    """Our NVFP4 file against an F32 one with the weights that we mean it to have."""
    source = runnable_model(tmp_path / "source.gguf", architecture, **options)
    quantize_model(source, tmp_path / "nvfp4.gguf", "NVFP4")
    keys, _ = runnable_parts(architecture, **options)
    meant = true_weights(tmp_path / "nvfp4.gguf")
    write_model(tmp_path / "meant.gguf", meant, architecture, keys, add_byte_tokenizer)
    scaled = {name.split(".")[2] for name in types(tmp_path / "nvfp4.gguf") if name.endswith(".scale")}
    return scaled, divergence(tmp_path / "meant.gguf", tmp_path / "nvfp4.gguf")


SAME_FUNCTION = 2e-3  # rounding the activations costs about 2e-4


@pytest.mark.parametrize("architecture", APPLIED_SCALES)
def test_llama_cpp_applies_every_tensor_scale_that_we_write(tmp_path, architecture):
    seen = set()
    for experts in (0, 2) if architecture == "llama" else (2 * architecture.endswith("moe"),):
        (tmp_path / str(experts)).mkdir()
        scaled, kld = scale_fidelity(tmp_path / str(experts), architecture, experts=experts)
        assert kld < SAME_FUNCTION
        seen |= scaled
    assert seen == APPLIED_SCALES[architecture]


def test_a_scale_that_llama_cpp_ignores_would_be_noticed(tmp_path, monkeypatch):
    monkeypatch.setitem(APPLIED_SCALES, "qwen2", {"ffn_down"})
    assert scale_fidelity(tmp_path, "qwen2")[1] > 10 * SAME_FUNCTION


def test_biases_are_not_scaled(tmp_path):
    biases = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down")
    scaled, kld = scale_fidelity(tmp_path, "llama", biases=biases)
    assert scaled == {"attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate"}
    assert kld < SAME_FUNCTION


def test_the_search_beats_llama_quantizes_rounding(tmp_path):
    weight = gaussian(64, 256)
    source = write_model(tmp_path / "in.gguf", {"blk.0.attn_q.weight": weight})
    assert exit_code("quantize", source, "-o", tmp_path / "searched.gguf", "-t", "MXFP4") == 0
    assert exit_code("llama-quantize", source, tmp_path / "plain.gguf", "MXFP4") == 0
    searched, plain = (
        stored(tmp_path / f"{name}.gguf")["blk.0.attn_q.weight"] for name in ("searched", "plain")
    )
    kind = gguf.GGMLQuantizationType.MXFP4
    assert np.array_equal(plain, gguf.quantize(weight, kind))
    errors = [np.linalg.norm(gguf.dequantize(data, kind) - weight) for data in (searched, plain)]
    assert errors[0] < errors[1]
