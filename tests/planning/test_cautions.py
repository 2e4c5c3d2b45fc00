"""What a plain run says of its output, and how it labels it."""

import gguf
import pytest
from peers import GOLDEN
from quantizing import exit_code, gaussian, runnable_model, types, write_model

from blockscale import quantize_model
from blockscale.planning.presets import PRESETS

DENSE = GOLDEN / "dense.gguf"


def warnings(source, preset, **options):
    return " ".join(quantize_model(source, None, preset, dry_run=True, **options).warnings)


def field(path, key):
    found = gguf.GGUFReader(path).fields.get(key)
    return found and found.contents()


@pytest.mark.parametrize("preset", PRESETS)
def test_presets_warn_of_their_own_faults_alone(preset):
    result = quantize_model(DENSE, None, preset, dry_run=True)
    said = " ".join(result.warnings)
    assert ("code 32" in said) == any(tensor.type == "Q6_0_ROCMFPX" for tensor in result.tensors)
    mostly_8_bits = ("Q8_0_ROCMFPX", "Q8_0_ROCMFPX_AGENT", "Q6_0_ROCMFPX_AGENT", "Q6_0_ROCMFPX_STRIX_QUALITY")
    assert ("Q8_0 is" in said) == (preset in mostly_8_bits)
    assert ("--imatrix" in said) == (preset in ("Q2_K_S", "IQ3_XS"))
    assert not said or "ROCMFPX" in preset or "--imatrix" in said


@pytest.mark.parametrize(
    ("head", "options", "warns"),
    [(["output"], {}, True), ([], {}, False), (["output"], {"tensor_type": "per_layer=q4_0"}, False)],
)
def test_a_lookup_table_that_the_preset_leaves_at_four_bits(tmp_path, head, options, warns):
    names = ["token_embd", "per_layer_token_embd", *head]
    source = write_model(tmp_path / "in.gguf", {f"{name}.weight": gaussian(2, 256) for name in names})
    assert ("per_layer_token_embd=q8_0" in warnings(source, "Q4_0_ROCMFP4", **options)) == warns


@pytest.mark.parametrize(
    ("architecture", "name", "kept"),
    [
        ("llama", "blk.0.engram_gate", True),
        ("llama", "blk.0.indexer.k_proj", True),
        ("clip", "a.conv1d.1", True),
        ("clip", "mm.a.conv1d.1", False),
        ("limite", "blk.0.attn_gate", True),
        ("qwen35", "blk.0.attn_gate", False),
        ("glm5-next", "blk.0.ssm_f_b", True),
        ("kimi-k31", "blk.0.indexer.attn_k", True),
        ("deepseek32", "blk.0.indexer.attn_k", False),
    ],
)
def test_what_llama_cpp_never_quantizes(tmp_path, architecture, name, kept):
    source = write_model(tmp_path / "in.gguf", {f"{name}.weight": gaussian(2, 256)}, architecture)
    assert (quantize_model(source, None, "Q8_0", dry_run=True).tensors[0].type == "F32") == kept


@pytest.mark.parametrize(
    ("preset", "override", "label"),
    [
        ("Q4_0", "attn_q=q8_0", 2),
        ("Q4_0", "attn_q=q4_0_rocmfp4_fast", 103),
        ("Q4_0_ROCMFP4_STRIX", "ffn=q8_0", 105),
        ("Q4_0_ROCMFP4_STRIX", ".=q8_0", 7),
    ],
)
def test_the_file_type_follows_the_contents(tmp_path, capsys, preset, override, label):
    assert exit_code("quantize", DENSE, "-t", preset, "--tensor-type", override, "-o", tmp_path / "a") == 0
    assert ("stock llama.cpp refuses" in capsys.readouterr().err) == (label == 103)
    assert label.to_bytes(4, "little") == (tmp_path / "a").read_bytes().split(b"general.file_type")[1][4:8]


def four_bit_inputs(path):
    names, allowed = (field(path, f"general.tensor_extra.{key}") or [] for key in ("name", "prec_a4"))
    return dict(zip(names, allowed, strict=True))


@pytest.mark.parametrize("preset", ["NVFP4", "MXFP4", "Q4_0", "Q3_0_ROCMFPX"])
def test_fp4_weights_ask_for_wider_activations(tmp_path, preset):
    path = quantize_model(runnable_model(tmp_path / "in.gguf"), tmp_path, preset).files[0]
    assert exit_code("export", path, "-o", tmp_path / "stock.gguf") == 0
    assert (
        exit_code("llama-quantize", "--prune-layers", 0, tmp_path / "stock.gguf", tmp_path / "cut", "COPY")
        == 0
    )
    for path in (tmp_path / "stock.gguf", tmp_path / "cut"):
        fp4 = [name for name, kind in types(path).items() if kind in ("mxfp4", "nvfp4")]
        assert four_bit_inputs(path) == dict.fromkeys(fp4, False)
        assert bool(fp4) == (preset != "Q4_0")
