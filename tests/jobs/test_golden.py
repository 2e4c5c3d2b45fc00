"""Whole files against the reference fork's digests."""

import json
import struct

import gguf
import numpy as np
import pytest
from peers import GOLDEN
from quantizing import digests, exit_code

import blockscale
from blockscale.files.gguf.reader import read_gguf

EXPECTED = {
    name: json.loads((GOLDEN / f"{name}.json").read_text()) for name in ("dense", "moe", "smollm2-135m")
}


def preset_and_flags(model, case):
    preset, _, weighted = case.partition("+")
    return preset, ["--imatrix", GOLDEN / f"{model}.imatrix.gguf"] if weighted else []


@pytest.mark.parametrize(("model", "case"), [(m, case) for m in ("dense", "moe") for case in EXPECTED[m]])
def test_both_command_lines_give_the_forks_tensors_in_its_order(tmp_path, capsys, model, case):
    source, ours, theirs = GOLDEN / f"{model}.gguf", tmp_path / "a.gguf", tmp_path / "b.gguf"
    preset, flags = preset_and_flags(model, case)
    assert exit_code("quantize", source, "-o", ours, "-t", preset, *flags) == 0
    assert exit_code("llama-quantize", *flags, source, theirs, preset) == 0
    assert list(digests(ours).items()) == list(EXPECTED[model][case].items())
    assert theirs.read_bytes() == ours.read_bytes()
    assert "has an error of" not in capsys.readouterr().err


def test_a_legacy_imatrix_gives_the_same_tensors(tmp_path):
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(GOLDEN / "moe.imatrix.gguf").tensors}
    names = [name.removesuffix(".counts") for name in tensors if name.endswith(".counts")]
    legacy = struct.pack("<i", len(names))
    for name in names:
        counts = tensors[f"{name}.counts"].reshape(-1, 1)
        means = np.where(counts > 0, tensors[f"{name}.in_sum2"] / np.maximum(counts, 1), np.float32(1))
        legacy += (
            struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 4, means.size) + (4 * means).tobytes()
        )
    (tmp_path / "imatrix.dat").write_bytes(legacy)
    result = blockscale.quantize_model(GOLDEN / "moe.gguf", tmp_path, imatrix=tmp_path / "imatrix.dat")
    assert digests(result.files[0]) == EXPECTED["moe"]["Q4_0_ROCMFP4+imatrix"]


@pytest.mark.parametrize("case", [case for case in EXPECTED["smollm2-135m"] if case != "metadata"])
def test_a_real_model_from_its_hub_id(smollm, tmp_path, monkeypatch, capsys, case):
    monkeypatch.chdir(tmp_path)
    preset, flags = preset_and_flags("smollm2-135m", case)
    assert exit_code("quantize", smollm, "-t", preset, *flags) == 0
    (output,) = tmp_path.iterdir()
    assert output.name == f"SmolLM2-135M-Instruct-{preset}.gguf"
    assert digests(output) == EXPECTED["smollm2-135m"][case]
    assert "warning" not in capsys.readouterr().err
    if preset == "BF16":
        metadata = read_gguf(output).metadata
        for key in ("general.file_type", "general.quantization_version", "tokenizer.chat_template"):
            assert metadata[key].value == EXPECTED["smollm2-135m"]["metadata"][key]
    output.unlink()
