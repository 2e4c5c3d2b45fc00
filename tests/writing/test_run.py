"""Slabs, threads, bad weights and tensor scales."""

import subprocess
import sys

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from quantizing import gaussian, stored, true_weights, types, write_imatrix, write_model

from blockscale import BlockscaleError, quantize_model
from blockscale.formats import BLOCK_FORMATS, NVFP4, Q4_0_ROCMFP4
from blockscale.planning import reading

Q = "blk.0.attn_q.weight"
EXPERTS = "blk.0.ffn_up_exps.weight"


def relative_error(values, exact):
    return np.linalg.norm(values - exact) / np.linalg.norm(exact)


def test_bytes_depend_on_neither_threads_nor_slabs(tmp_path, monkeypatch, many_cpus):
    weights, importance = gaussian(3, 37, 256), np.abs(gaussian(3, 256, seed=1))
    source = write_model(tmp_path / "in.gguf", {EXPERTS: weights, Q: gaussian(101, 256)})
    imatrix = write_imatrix(tmp_path / "imatrix.gguf", {EXPERTS: importance})
    whole = quantize_model(source, tmp_path / "whole.gguf", imatrix=imatrix, threads=1)
    monkeypatch.setattr(reading, "_SLAB_VALUES", 5 * 256)
    sliced = [quantize_model(source, tmp_path / str(n), imatrix=imatrix, threads=n) for n in (1, 2, 7)]
    assert {result.files[0].read_bytes() for result in sliced} == {whole.files[0].read_bytes()}
    assert len({result.tensors for result in sliced}) == 1

    expected = [
        Q4_0_ROCMFP4.encode(matrix, vector) for matrix, vector in zip(weights, importance, strict=True)
    ]
    assert np.array_equal(stored(whole.files[0])[EXPERTS], np.concatenate(expected))
    error = relative_error(true_weights(whole.files[0])[EXPERTS], weights)
    assert sliced[0].tensors[-1].error == pytest.approx(error, rel=1e-4)


@pytest.mark.parametrize("fmt", [f for f in BLOCK_FORMATS if f.uses_importance(True)], ids=lambda f: f.name)
def test_blocks_of_zero_importance_are_encoded_unweighted(tmp_path, fmt):
    weights, importance = gaussian(4, 512), np.abs(gaussian(512, seed=1))
    importance[256 : 256 + fmt.group_size] = 0
    importance[3] = 0  # one dead column harms nothing
    source = write_model(tmp_path / "in.gguf", {Q: weights}, "other")
    imatrix = write_imatrix(tmp_path / "imatrix.gguf", {Q: importance})
    result = quantize_model(source, tmp_path, imatrix=imatrix, tensor_type=f"attn={fmt.name}")

    expected = fmt.encode(weights, importance, search=True)
    block = slice(fmt.row_bytes(256), fmt.row_bytes(256) + fmt.block_bytes)
    expected[:, block] = fmt.encode(weights, search=True)[:, block]
    assert np.array_equal(stored(result.files[0])[Q], expected)
    assert "zero importance" in result.warnings[0] and Q in result.warnings[0]
    assert result.tensors[0].error == pytest.approx(relative_error(fmt.decode(expected), weights), rel=1e-4)


def test_a_tensor_below_the_smallest_scale_is_named(tmp_path):
    tensors = {Q: gaussian(4, 256, sigma=1e-4), "blk.0.attn_k.weight": gaussian(4, 256)}
    tensors["blk.0.ffn_up.weight"] = np.zeros((4, 256), np.float32)
    (warning,) = quantize_model(write_model(tmp_path / "in.gguf", tensors), tmp_path).warnings
    assert warning.startswith(f"{Q} has an error of 100%")


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
@pytest.mark.parametrize("preset", ["Q4_0_ROCMFP4", "Q8_0_ROCMFPX", "NVFP4", "Q6_K", "BF16", "F16", "COPY"])
@pytest.mark.parametrize("name", [Q, "blk.0.ffn_gate_inp.weight"])
def test_a_nan_or_inf_ends_the_run_and_leaves_nothing(tmp_path, name, preset, bad):
    weights = gaussian(20, 256).astype(np.float16)
    weights[17, 200] = bad
    source = write_model(tmp_path / "in.gguf", {name: weights})
    with pytest.raises(BlockscaleError, match=f"{name} has a NaN or Inf in row 17"):
        quantize_model(source, tmp_path, preset)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("preset", ["COPY", "Q4_0"])
@pytest.mark.parametrize("kind", [Type.Q8_0, Type.IQ2_S, Type.MXFP4])
def test_an_invalid_quantized_row_ends_the_run(tmp_path, kind, preset):
    data = np.zeros((4, 2 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    data[2, :2] = 0xFF
    source = write_model(tmp_path / "in.gguf", {Q: (data, kind)})
    with pytest.raises(BlockscaleError, match=f"{Q} has .* in row 2"):
        quantize_model(source, tmp_path, preset, allow_requantize=True)


@pytest.mark.parametrize(("preset", "columns", "peak"), [("F16", 32, 7e4), (100, 48, 7e4), ("Q8_0", 32, 1e8)])
def test_overflow_is_an_error(tmp_path, preset, columns, peak):
    weights = gaussian(2, columns)
    weights[1, 5] = peak
    with pytest.raises(BlockscaleError, match=f"{Q} holds weights up to .* overflow"):
        quantize_model(write_model(tmp_path / "in.gguf", {Q: weights}), tmp_path, preset)


def test_huge_finite_weights_are_not_taken_for_damage(tmp_path):
    source = write_model(tmp_path / "in.gguf", {Q: gaussian(2, 32, sigma=1e30)})
    assert 0 < quantize_model(source, tmp_path, "BF16").tensors[0].error < 2**-8


def test_requantizing_must_be_asked_for(tmp_path):
    data = gguf.quantize(gaussian(4, 256), Type.Q8_0)
    source = write_model(tmp_path / "in.gguf", {Q: (data, Type.Q8_0)})
    with pytest.raises(BlockscaleError, match="--allow-requantize"):
        quantize_model(source, tmp_path)
    assert np.array_equal(stored(quantize_model(source, tmp_path, "Q8_0").files[0])[Q], data)
    result = quantize_model(source, tmp_path, allow_requantize=True)
    assert np.array_equal(stored(result.files[0])[Q], Q4_0_ROCMFP4.encode(gguf.dequantize(data, Type.Q8_0)))


def test_each_expert_gets_its_own_tensor_scale(tmp_path):
    weights = gaussian(3, 8, 256) * np.float32([1e-4, 0, 50])[:, None, None]
    result = quantize_model(write_model(tmp_path / "in.gguf", {EXPERTS: weights}), tmp_path, "NVFP4")
    values = true_weights(result.files[0])[EXPERTS]
    assert max(relative_error(values[k], weights[k]) for k in (0, 2)) < 0.1
    assert not values[1].any()
    assert result.tensors[-1].error == pytest.approx(relative_error(values, weights), rel=1e-3)


@pytest.mark.parametrize("source_type", ["nvfp4", "f32"])
@pytest.mark.parametrize(
    ("preset", "bound"), [("COPY", 0), ("F32", 0), ("NVFP4", 0.1), ("Q4_0_ROCMFP4", 0.1)]
)
def test_scales_in_the_source_stay_correct(tmp_path, source_type, preset, bound):
    if source_type == "nvfp4":  # as in real files, the values reach the top of the type's range
        weight, scales = (
            (NVFP4.encode(gaussian(16, 256, sigma=900)).reshape(2, 8, -1), Type.NVFP4),
            [5e-5, 2e-4],
        )
    else:
        weight, scales = gaussian(2, 8, 256), [0.5, 3]
    tensors = {EXPERTS: weight, "blk.0.ffn_up_exps.scale": np.float32(scales)}
    source = write_model(tmp_path / "in.gguf", tensors)
    (output,) = quantize_model(source, tmp_path, preset, allow_requantize=True).files
    assert relative_error(true_weights(output)[EXPERTS], true_weights(source)[EXPERTS]) <= bound
    folded = source_type == "nvfp4" and types(output)[EXPERTS] != "nvfp4"
    assert len(types(output)) == (1 if folded else 2)


@pytest.mark.parametrize("alignment", [8, 4096])
def test_the_sources_alignment_is_obeyed(tmp_path, alignment):
    tensors = {f"blk.{i}.attn_q.weight": gaussian(3, 32, seed=i) for i in range(3)}
    source = write_model(tmp_path / "in.gguf", tensors, prepare=lambda w: w.add_custom_alignment(alignment))
    for tensor in gguf.GGUFReader(quantize_model(source, tmp_path, "Q8_0").files[0]).tensors:
        assert tensor.data_offset % alignment == 0
        assert np.array_equal(tensor.data, gguf.quantize(tensors[tensor.name], Type.Q8_0))


def test_a_tensor_over_the_split_size_gets_its_own_shard(tmp_path):
    tensors = {f"blk.{i}.attn_q.weight": gaussian(rows, 256) for i, rows in enumerate([64, 2, 2, 2])}
    result = quantize_model(write_model(tmp_path / "in.gguf", tensors), tmp_path, "F32", split_max_size=5000)
    assert [len(gguf.GGUFReader(path).tensors) for path in result.files] == [0, 1, 2, 1]
    assert result.warnings[0].endswith("in-F32-00002-of-00004.gguf")
    assert all(
        np.array_equal(values, tensors[name]) for name, values in true_weights(result.files[0]).items()
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_a_tensor(tmp_path):
    script = (
        "import sys, blockscale; blockscale.quantize_model(*sys.argv[1:], 'Q8_0', threads=2);"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    rows = gaussian(1024, 1024).astype(np.float16)
    peaks = []
    for repeats in (8, 128):  # 17 and 268 MB
        source = write_model(tmp_path / "in.gguf", {"token_embd.weight": np.tile(rows, (repeats, 1))})
        if not peaks:
            quantize_model(source, tmp_path / "warm.gguf", "Q8_0")  # so that neither child compiles
        output = tmp_path / f"{repeats}.gguf"
        peaks.append(1024 * int(subprocess.check_output([sys.executable, "-c", script, source, output])))
        written = gguf.GGUFReader(output).tensors[0].data.reshape(repeats, len(rows), -1)
        assert (written == gguf.quantize(rows, Type.Q8_0)).all()
        source.unlink()
        output.unlink()
    assert peaks[1] - peaks[0] < 40e6
