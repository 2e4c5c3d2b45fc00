"""--container safetensors, judged by transformers, compressed-tensors, safetensors and torchao."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from calibrating import reported_divergence
from quantizing import exit_code
from safetensors.torch import load_file, save_file
from tiny_models import MODELS, edit_json, edit_weights, reference_logits, tiny_model
from tiny_tokenizers import byte_level_tokenizer
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

from blockscale import BlockscaleError, quantize_model
from blockscale.backends.cpu.device import Cpu
from blockscale.backends.runner import Runner
from blockscale.calibration.fitting.folding import run_and_fold
from blockscale.evaluation.layerwise import Streams
from blockscale.files.safetensors.checkpoint import open_checkpoint
from blockscale.files.safetensors.quantized import dequantize
from blockscale.models.source import open_model
from blockscale.planning.job import Destination
from blockscale.planning.safetensors.planner import FolderPlanner
from blockscale.planning.safetensors.source import LinearCheckpoint
from blockscale.planning.schemes import scheme_named
from blockscale.progress import Observer

TEXT = "".join(np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz    "), 6000))
TYPES = ("MXFP4", "MXFP8", "NVFP4")
# Rows that split into NVFP4's blocks. The other models keep a down_proj that does not.
WIDER = {"llama": {"intermediate_size": 128}, "llama-biased-tied": {"intermediate_size": 128}}
WIDER["qwen35"] = {"linear_num_value_heads": 4, "num_hidden_layers": 2}
WIDER["qwen35"]["layer_types"] = ["linear_attention", "full_attention"]
WIDER["qwen3moe"] = {"moe_intermediate_size": 64}
WIDER["qwen35moe"] = WIDER["qwen35"] | WIDER["qwen3moe"] | {"shared_expert_intermediate_size": 128}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")

    def folder_of(name):
        if not (folder := root / name).exists():
            tiny_model(name, **WIDER.get(name, {})).to(torch.bfloat16).save_pretrained(folder)
            byte_level_tokenizer().save(str(folder / "tokenizer.json"))
        return folder

    return folder_of


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def calibration(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return {"calibration_text": tmp_path / "text.txt", "calibration_tokens": 1024}


def write(source, out, kind="NVFP4", **options):
    return quantize_model(source, out, kind, container="safetensors", threads=1, **options)


def decoded(folder):
    arrays, _ = dequantize(str(folder), open_checkpoint(folder).arrays, {})
    return {name: torch.from_numpy(array.read_all().astype(np.float32)) for name, array in arrays.items()}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def logits(name, folder):
    has_tower = "vision_config" in MODELS[name][1]
    auto = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    model, report = auto.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not any(report.values()), report
    return reference_logits(model, byte_level_tokenizer().encode(TEXT[-100:]).ids)


def checked_logits(name, source, out):
    """Those of the output, which must be those of a 16-bit model with the weights that we decode."""
    dense = shutil.copytree(source, out.with_name("dense"))
    edit_weights(dense, {key: weight.bfloat16() for key, weight in decoded(out).items()})
    found = logits(name, out)
    np.testing.assert_array_equal(found, logits(name, dense))
    return found


def assert_groups_share_scales(out):
    tensors = load_file(out / "model.safetensors")
    for group in (("self_attn.q", "self_attn.k", "self_attn.v"), ("mlp.gate", "mlp.up")):
        assert len({tensors[f"model.layers.1.{m}_proj.weight_global_scale"].item() for m in group}) == 1


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *(("llama", kind) for kind in TYPES),
        ("llama-biased-tied", "MXFP4"),
        ("qwen2", "NVFP4"),
        ("qwen3", "MXFP8"),
        ("qwen35", "NVFP4"),
        ("qwen35-vision", "NVFP4"),
        ("gemma3-vision", "NVFP4"),
        ("mixtral", "MXFP4"),
        ("qwen3moe", "NVFP4"),
        ("qwen35moe", "NVFP4"),
        ("qwen35moe-vision", "MXFP4"),
    ],
)
def test_transformers_loads_the_weights_that_we_decode(saved, out, name, kind):
    result = write(saved(name), out, kind)
    checked_logits(name, saved(name), out)
    before, after = decoded(saved(name)), decoded(out)
    assert before.keys() == after.keys()
    for tensor in result.tensors:
        error = (after[tensor.name] - before[tensor.name]).norm() / before[tensor.name].norm()
        assert tensor.error == pytest.approx(error.item(), rel=1e-3)
        assert (0 < tensor.error < 0.13) == (tensor.type == kind)
    assert result.files == (out,)
    assert result.size == sum(map(len, contents(out).values()))
    assert {tensor.quantized_as for tensor in open_model(out).tensors} == {None, kind}


@pytest.mark.parametrize("kind", TYPES)
def test_the_search_beats_torchao(saved, out, kind):
    write(saved("llama"), out, kind)
    name = "model.layers.0.mlp.down_proj.weight"
    weight = decoded(saved("llama"))[name]
    if kind == "NVFP4":
        theirs = NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=per_tensor_amax_to_scale(weight.abs().max()))
        assert_groups_share_scales(out)
    else:
        theirs = MXTensor.to_mx(weight, torch.float4_e2m1fn_x2 if kind == "MXFP4" else torch.float8_e4m3fn)
    assert (decoded(out)[name] - weight).norm() < (theirs.dequantize(torch.float32) - weight).norm()


@pytest.mark.parametrize(
    ("name", "kind"),
    [("llama-biased-tied", "NVFP4"), ("qwen35", "NVFP4"), ("qwen35", "MXFP4"), ("gemma3-unusual", "MXFP4")],
)
def test_calibration_survives_the_way_back(saved, out, calibration, name, kind):
    result = write(saved(name), out, kind, **calibration)
    write(saved(name), out.with_name("plain"), kind)
    exact = logits(name, saved(name))
    error = np.linalg.norm(checked_logits(name, saved(name), out) - exact)
    assert error < 0.9 * np.linalg.norm(logits(name, out.with_name("plain")) - exact)
    assert result.calibration.tokens == 1024
    assert {tensor.name for tensor in result.tensors} == decoded(saved(name)).keys()
    assert not list(out.parent.glob("out.*"))
    if kind == "NVFP4":
        assert_groups_share_scales(out)


@pytest.mark.parametrize("name", ["gemma3", "qwen35"])
def test_norms_stored_as_one_plus_w_lose_nothing_to_folding(saved, out, calibration, name, tmp_path):
    """Weights of a real model's size draw a large gain, which leaves a folded 1 + w near 0."""
    source, kept = shutil.copytree(saved(name), tmp_path / "source"), tmp_path / "statistics.json"
    before = decoded(source)
    norms = {
        key: weight / 8 - 0.9 for key, weight in before.items() if key.endswith("input_layernorm.weight")
    }
    small = {key: weight / 4 for key, weight in before.items() if "attn" in key and "proj" in key}
    edit_weights(source, {key: weight.bfloat16() for key, weight in (norms | small).items()})
    reported = write(source, out, statistics=kept, **calibration).calibration
    write(source, tmp_path / "plain")

    def exact(folder):
        dense = shutil.copytree(source, tmp_path / f"dense-{folder.name}")
        edit_weights(dense, decoded(folder))
        return transformers.AutoModelForCausalLM.from_pretrained(dense, dtype=torch.float32)

    base = exact(source)
    for folder, kld in ((out, reported.kld), (tmp_path / "plain", reported.plain_kld)):
        # Our kernels round the activations to eight bits.
        assert kld.mean == pytest.approx(
            reported_divergence(reference_logits, base, exact(folder), kept), rel=0.05
        )
    assert reported.kld.mean < 0.8 * reported.plain_kld.mean


def test_a_folded_norm_has_values_that_the_checkpoint_holds(saved, out):
    source = LinearCheckpoint(saved("gemma3"), None)
    planner = FolderPlanner(source, scheme_named("NVFP4"), Destination(out), True, None)
    runner = Runner(replace(planner.model, tensors=list(planner.to_fit(planner.job())[1].values())), Cpu(1))
    _, changed = run_and_fold(runner.structure.body[0], Streams.embedded(runner, np.arange(64)[None]))
    assert "blk.0.attn_norm.weight" in changed
    stored = torch.from_numpy(runner.weights.tensors["blk.0.attn_norm.weight"].read(0, 1)) - 1
    torch.testing.assert_close(stored.bfloat16().float(), stored, rtol=0, atol=1e-6)  # float32's rounding


@pytest.mark.parametrize("calibrated", [False, True])
def test_experts_for_vllm_have_real_global_scales(saved, out, calibration, calibrated):
    result = write(saved("qwen3moe"), out, "NVFP4_VLLM", **calibration if calibrated else {})
    assert (
        sum("transformers ignores" in warning and "-t NVFP4" in warning for warning in result.warnings) == 1
    )
    tensors, before, after = load_file(out / "model.safetensors"), decoded(saved("qwen3moe")), decoded(out)
    experts = [name for name in before if ".experts." in name]
    for name in experts:
        # In float16, Marlin takes any block scale under 2**-6 for 0.
        assert tensors[f"{name}_scale"].float().min() >= 2**-6
        assert tensors[f"{name}_global_scale"] == tensors[f"{name}_global_scale".replace("up_", "gate_")]
        if not calibrated:
            assert (after[name] - before[name]).norm() < 0.1 * before[name].norm()
    assert len({tensors[f"{name}_global_scale"].item() for name in experts}) > len(experts) / 3
    if calibrated:
        exact = logits("qwen3moe", saved("qwen3moe"))
        write(saved("qwen3moe"), plain := out.with_name("plain"))
        dense = shutil.copytree(saved("qwen3moe"), out.with_name("dense"))
        edit_weights(dense, after)
        assert np.linalg.norm(logits("qwen3moe", dense) - exact) < np.linalg.norm(
            logits("qwen3moe", plain) - exact
        )


def test_experts_for_transformers_come_with_a_warning_about_vllm(saved, out):
    for name, kind, warns in (("qwen3moe", "NVFP4", 1), ("qwen3moe", "MXFP4", 0), ("llama", "NVFP4", 0)):
        result = write(saved(name), out, kind, dry_run=True)
        assert sum("NVFP4_VLLM" in warning for warning in result.warnings) == warns


def test_fused_experts_are_written_a_matrix_each(saved, out, tmp_path):
    source = shutil.copytree(saved("qwen3moe"), tmp_path / "fused")
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    save_file(model.state_dict(), source / "model.safetensors")
    assert "model.layers.0.mlp.experts.gate_up_proj" in decoded(source)
    write(source, out)
    write(saved("qwen3moe"), tmp_path / "apart")
    torch.testing.assert_close(decoded(out), decoded(tmp_path / "apart"), rtol=0, atol=0)


def test_calibrated_experts_keep_their_places(saved, out, calibration):
    write(saved("qwen35moe"), out, **calibration)
    checked_logits("qwen35moe", saved("qwen35moe"), out)
    before, after = decoded(saved("qwen35moe")), decoded(out)
    for name in (name for name in before if ".experts." in name):
        assert torch.cosine_similarity(before[name].flatten(), after[name].flatten(), 0) > 0.7, name


def test_shards_and_side_files_but_no_code(saved, out, tmp_path):
    source = shutil.copytree(saved("llama"), tmp_path / "source")
    (source / "modeling.py").write_text("raise SystemExit")
    edit_json(source / "config.json", auto_map={"AutoModel": "modeling.Model"})
    out.mkdir()
    write(source, out, split_max_size="20KB")
    shards = sorted(out.glob("*.safetensors"))
    sizes = sorted(shard.stat().st_size for shard in shards)
    assert len(sizes) > 4
    assert sizes[-3] <= 20_000  # the embedding and the head are larger by themselves
    others = {"config.json", "generation_config.json", "tokenizer.json", "model.safetensors.index.json"}
    assert contents(out).keys() == others | {shard.name for shard in shards}
    assert "auto_map" not in json.loads((out / "config.json").read_text())
    checked_logits("llama", saved("llama"), out)


def test_an_interrupted_run_leaves_no_folder_and_resumes(saved, out, monkeypatch):
    class Interrupting(Observer):
        def __init__(self):
            self.done, self.steps = None, 0

        def started(self, stage, done, total):
            self.done = done

        def advanced(self, weights):
            self.steps += 1
            if self.steps == 9 and not self.done:
                raise KeyboardInterrupt

    write(saved("llama"), whole := out.with_name("whole"), "MXFP8")
    monkeypatch.setattr("blockscale.planning.reading._SLAB_VALUES", 2048)
    with pytest.raises(KeyboardInterrupt):
        write(saved("llama"), out, "MXFP8", observer=Interrupting())
    assert not out.exists()
    write(saved("llama"), out, "MXFP8", observer=(observer := Interrupting()))
    assert observer.done
    assert contents(out) == contents(whole)


def test_the_source_s_warnings_are_shown(saved, out):
    source = LinearCheckpoint(saved("llama"), None)
    source.warnings = ["it may differ"]
    planner = FolderPlanner(source, scheme_named("MXFP4"), Destination(out), False, None)
    assert planner.job().plan.warnings == ("it may differ",)


def test_a_file_s_name_is_refused(saved, tmp_path):
    with pytest.raises(BlockscaleError, match="writes a folder"):
        write(saved("llama"), tmp_path / "model.gguf")


def test_no_folder_is_replaced(saved, out):
    source = saved("llama")
    before = contents(source)
    for output in (source, source / "config.json"):
        with pytest.raises(BlockscaleError, match="already exists"):
            write(source, output, force=True)
    assert contents(source) == before

    class Rival(Observer):
        def started(self, stage, done, total):
            out.mkdir(exist_ok=True)
            (out / "config.json").write_text("mine")

    with pytest.raises(BlockscaleError, match="already exists"):
        write(source, out, observer=Rival())
    assert contents(out) == {"config.json": b"mine"}
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.1.mlp.up_proj.weight"])
def test_a_nan_leaves_nothing(saved, out, tmp_path, name):
    source = shutil.copytree(saved("llama"), tmp_path / "source")
    edit_weights(source, {name: decoded(source)[name] * torch.nan})
    with pytest.raises(BlockscaleError, match=f"{name} has a NaN"):
        write(source, out, "MXFP8")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gpt2", {}, "Conv1D"),
        ("qwen3moe", {"kind": "MXFP8"}, "mixture of experts"),
        ("mixtral", {}, "do not split into NVFP4 blocks"),
        ("llama", {"kind": "Q4_0"}, "one of MXFP4, MXFP8, NVFP4"),
        ("llama", {"kind": "MXFP8", "calibrate": True}, "MXFP8 cannot be calibrated"),
        ("llama", {"tensor_type": "up=q8_0", "target_bpw": 4}, "--tensor-type, --target-bpw"),
        ("llama", {"seed": 1}, "belongs to calibration"),
    ],
)
def test_refusals(saved, out, name, options, message):
    with pytest.raises(BlockscaleError, match=message):
        write(saved(name), out, **options)
    assert not list(out.parent.iterdir())


def test_command_line(saved, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = "--container", "safetensors", "-t", "nvfp4"
    assert exit_code("quantize", saved("llama"), *flags, "--dry-run") == 0
    assert exit_code("quantize", saved("llama"), *flags, "--dry-run", "--calibrate") == 0
    assert not list(tmp_path.iterdir())
    assert exit_code("quantize", saved("llama"), *flags) == 0
    assert "Wrote llama-NVFP4\n" in capsys.readouterr().out
    assert exit_code("quantize", "llama-NVFP4", "-t", "BF16", "-o", "back.gguf") == 0
    assert exit_code("quantize", "back.gguf", *flags) == 1
    assert "config and tokenizer" in capsys.readouterr().err
