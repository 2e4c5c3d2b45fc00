"""`--for`, and the runtimes that a summary names."""

import json
import re

import gguf
import pytest
from calibrating import calibrate, prose, tiny_gguf
from peers import GOLDEN
from quantizing import divergence, exit_code, gaussian, runnable_model, write_model

from blockscale import BlockscaleError, quantize_model

DENSE = GOLDEN / "dense.gguf"
STOCK, FORKS = "llama.cpp, Ollama, LM Studio", "the ROCmFPX forks of llama.cpp"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    source = runnable_model(folder / "llama.gguf", layers=1)
    (folder / "text").write_text(prose(1500), "utf-8")

    def calibrated(output, **options):
        shared = {"calibration_tokens": 256, "statistics": folder / "statistics.json"}
        return calibrate(source, output, folder / "text", **shared | options)

    calibrated.source = source
    return calibrated


def label_of(path):
    return gguf.LlamaFileType(gguf.GGUFReader(path).fields["general.file_type"].contents()).name


def test_with_no_preset_it_takes_q4_k_m(tmp_path):
    assert exit_code("quantize", DENSE, "--for", "stock", "-o", tmp_path) == 0
    expected = quantize_model(DENSE, tmp_path / "expected.gguf", "Q4_K_M").files[0]
    assert (tmp_path / "dense-Q4_K_M.gguf").read_bytes() == expected.read_bytes()
    assert quantize_model(DENSE, for_="fork", dry_run=True).files[0].name == "dense-Q4_0_ROCMFP4.gguf"


# An unrelated model diverges by about 1.
@pytest.mark.parametrize(("bits", "names", "bound"), [(3.3, "Q2_K|IQ3_XS", 0.4), (5.7, "Q5_K_[SM]", 0.03)])
def test_a_target_gives_a_file_that_llama_cpp_runs_under_the_name_of_its_size(
    run, tmp_path, bits, names, bound
):
    result = run(tmp_path, for_="stock", target_bpw=bits)
    [path] = result.files
    name = re.fullmatch(rf"llama-({names})\.gguf", path.name)[1]
    assert label_of(path) == f"MOSTLY_{name}"
    assert 0.97 * bits < result.bits_per_weight <= bits
    assert divergence(run.source, path) < bound
    assert result.calibration.kld.mean < result.calibration.plain_kld.mean
    with pytest.raises(BlockscaleError, match=rf"--force.* such as -o .*{name}-{bits}bpw\.gguf"):
        run(tmp_path, for_="stock", target_bpw=bits)


def test_a_file_of_the_default_name_is_not_in_the_way_of_another_size(run, tmp_path):
    (tmp_path / "llama-Q4_K_M.gguf").write_text("kept")
    assert run(tmp_path, for_="stock", target_bpw=8.5).files[0].name == "llama-Q8_0.gguf"
    assert (tmp_path / "llama-Q4_K_M.gguf").read_text() == "kept"


@pytest.mark.parametrize(("types", "bits", "name"), [("q4_0,q8_0", 4.6, "Q4_0"), ("f16,q8_0", 16.1, "F16")])
def test_the_label_is_of_a_listed_type(run, tmp_path, types, bits, name):
    [path] = run(tmp_path, for_="stock", target_bpw=bits, types=types).files
    assert (path.name, label_of(path)) == (f"llama-{name}.gguf", f"MOSTLY_{name}")


def test_a_types_cost_does_not_depend_on_the_others_in_the_survey(run, tmp_path):
    costs = []
    for types in ("q4_k", "q4_k,iq3_s"):
        path = tmp_path / f"{types}.json"
        run(tmp_path, target_bpw=5, types=types, statistics=path, dry_run=True)
        costs.append([own["q4_k"] for own in json.loads(path.read_text())["costs"].values()])
    assert costs[0] == costs[1]


@pytest.mark.parametrize(
    ("name", "bits", "advises"), [("llama", 3.9, True), ("llama", 3, False), (None, 2.5, False)]
)
def test_an_impossible_target_is_pointed_to_a_fork_only_if_that_helps(run, tmp_path, name, bits, advises):
    source = tiny_gguf(name, tmp_path) if name else run.source  # whose rows alone fit blocks of 256
    with pytest.raises(BlockscaleError, match="cannot be met") as refused:
        quantize_model(source, tmp_path, for_="stock", target_bpw=bits)
    assert ("--for fork" in str(refused.value)) == advises


def test_iq3_xxs_by_an_override_is_warned_of_without_an_imatrix():
    for imatrix in (None, GOLDEN / "dense.imatrix.gguf"):
        result = quantize_model(
            DENSE, None, "IQ3_S", tensor_type="blk=iq3_xxs", imatrix=imatrix, dry_run=True
        )
        assert ("IQ3_XXS loses" in " ".join(result.warnings)) == (imatrix is None)


@pytest.mark.parametrize(
    ("architecture", "keys", "tower", "expected"),
    [
        ("deepseek2", {"nextn_predict_layers": 1, "block_count": 2}, {}, STOCK),
        ("gemma3", {}, {"v.x": gaussian(4)}, "Ollama"),
    ],
)
def test_a_runtime_that_is_known_to_refuse_the_model_is_left_out(
    architecture, keys, tower, expected, tmp_path
):
    tensors = {name: gaussian(2, 256) for name in ("token_embd.weight", "blk.1.attn_q.weight")} | tower
    source = write_model(tmp_path / "in.gguf", tensors, architecture, keys)
    assert ", ".join(quantize_model(source, for_="stock", dry_run=True).runtimes) == expected


def test_a_preset_that_is_given_names_the_file_and_sets_the_default(run, tmp_path):
    result = run(tmp_path, preset="Q4_K_M", target_bpw=3, dry_run=True)
    assert (result.files[0].name, result.runtimes[0]) == ("llama-Q4_K_M.gguf", "llama.cpp")
    result = run(tmp_path, preset="Q4_K_M", for_="fork", target_bpw=4, dry_run=True, statistics=None)
    assert (result.files[0].name, result.runtimes) == ("llama-ROCMFPX.gguf", (FORKS,))
    assert "refuses" not in " ".join(result.warnings)


def test_calibration_stands_for_an_imatrix_in_the_mixes(tmp_path):
    source = runnable_model(tmp_path / "in.gguf", layers=8)
    for calibrates, expected in ((False, "Q5_K"), (True, "IQ4_XS")):
        tensors = quantize_model(source, None, "IQ4_XS", calibrate=calibrates, dry_run=True).tensors
        assert next(t.type for t in tensors if t.name == "blk.0.ffn_down.weight") == expected
        warnings = quantize_model(source, None, "Q2_K_S", calibrate=calibrates, dry_run=True).warnings
        assert ("--imatrix" in " ".join(warnings)) != calibrates


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-t Q4_0_ROCMFP4", "does not load Q4_0_ROCMFP4; .*Q4_K_M"),
        ("--tensor-type attn_k=q6_0_rocmfpx", r"attn_k\.weight would be Q6_0_ROCMFPX \(--tensor-type"),
        ("--target-bpw 5 --types q4_0,q4_0_rocmfp4", "out of --types"),
        ("-t NVFP4 --container safetensors", "only a GGUF has a use for --for;"),
    ],
)
def test_what_stock_llama_cpp_would_refuse_is_refused(flags, message, tmp_path, capsys):
    assert exit_code("quantize", DENSE, "-o", tmp_path, "--for", "stock", *flags.split()) == 1
    assert re.search(message, " ".join(capsys.readouterr().err.split()))
    assert not list(tmp_path.iterdir())


def test_a_copy_of_a_rocm_file_is_pointed_to_export(tmp_path):
    [rocm] = quantize_model(DENSE, tmp_path).files
    with pytest.raises(BlockscaleError, match="blockscale export"):
        quantize_model(rocm, tmp_path, "COPY", for_="stock")
    with pytest.raises(BlockscaleError, match="fork or stock"):
        quantize_model(DENSE, tmp_path, for_="ollama")


@pytest.mark.parametrize(
    ("architecture", "flags", "expected"),
    [
        ("llama", "", FORKS),
        ("llama", "-t IQ4_XS", f"{STOCK}, {FORKS}"),
        ("llama", "-t Q4_0 --tensor-type attn=q4_0_rocmfp4", FORKS),
        ("llama", "--ids turboquant", "the TurboQuant forks of llama.cpp that have ROCmFP4"),
        ("llama", "-t Q2_0_ROCMFPX", "ciru-ai/ROCmFPX"),
        ("llama", "-t Q2_0_ROCMFPX --ids rocmfpx111", "ROCmFPX/ROCmFPX"),
        ("laguna", "--for stock", STOCK),
        ("laguna", "", "no runtime that blockscale knows of"),
    ],
)
def test_the_summary_says_which_runtimes_load_the_file(architecture, flags, expected, tmp_path, capsys):
    source = write_model(tmp_path / "in.gguf", {"blk.0.attn_q.weight": gaussian(2, 256)}, architecture)
    assert exit_code("quantize", source, "--dry-run", *flags.split()) == 0
    assert f"Loads in: {expected}." in " ".join(capsys.readouterr().out.split())


def test_so_do_the_other_commands_and_json(tmp_path, capsys):
    assert exit_code("llama-quantize", DENSE, tmp_path / "rocm.gguf", 103) == 0
    assert f"Loads in: {FORKS}." in capsys.readouterr().out
    assert exit_code("export", tmp_path / "rocm.gguf", "-o", tmp_path, "--json") == 0
    assert json.loads(capsys.readouterr().out)["runtimes"] == [*STOCK.split(", "), FORKS]
