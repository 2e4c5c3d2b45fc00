import json
from pathlib import Path

import gguf
import numpy as np
import pytest
from peers import GOLDEN, run_llama
from quantizing import exit_code
from tiny_ggufs import save_text, save_tiny_gguf

from blockscale.files.imatrix import read_imatrix

MOE = GOLDEN / "moe.imatrix.gguf"


@pytest.fixture(autouse=True)
def in_folder_with_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_text(tmp_path / "text")


def collect(output, *args):
    return exit_code("imatrix", "model.gguf", "--text", "text", "-c", 64, "-o", output, *args)


def tensors(path):
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}


def assert_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert actual[name].shape == values.shape
        assert np.linalg.norm(actual[name] - values) <= tolerance * np.linalg.norm(values), name


@pytest.mark.parametrize(
    ("name", "flags"), [("llama", ["--process-output"]), ("gpt2", []), ("qwen3moe", []), ("qwen35moe", [])]
)
def test_sums_and_counts_are_llama_imatrixs(name, flags, tmp_path):
    save_tiny_gguf(name, tmp_path)
    assert collect("ours.gguf", "--chunks", 8, *flags) == 0
    run_llama(
        "llama-imatrix", "-m", "model.gguf", "-f", "text", "-c", 64, "-b", 64, "-t", 1, "--chunks", 8, *flags
    )
    assert_close(tensors("ours.gguf"), tensors("imatrix.gguf"), 0.02)


@pytest.mark.parametrize("output", ["ours.gguf", "ours.dat"])
def test_llama_quantize_accepts_both_formats(output, tmp_path):
    save_tiny_gguf("qwen3moe", tmp_path)
    assert collect(output, "--chunks", 2) == 0
    assert Path(output).read_bytes().startswith(b"GGUF") == output.endswith(".gguf")
    run_llama("llama-quantize", "--imatrix", output, "model.gguf", "q.gguf", "Q4_0")
    fields = gguf.GGUFReader("q.gguf").fields
    assert fields["quantize.imatrix.entries_count"].contents() == len(read_imatrix(output).entries)
    assert fields["quantize.imatrix.chunks_count"].contents() == 2


def test_two_halves_add_up_to_the_whole(tmp_path):
    save_tiny_gguf("qwen3moe", tmp_path)
    assert collect("whole", "--chunks", 4) == collect("first", "--chunks", 2) == 0
    assert collect("both", "--chunks", 2, "--from-chunk", 2, "--in-file", "first") == 0
    assert_close(tensors("both"), tensors("whole"), 1e-5)
    assert read_imatrix("both").chunk_count == 4


def test_merged_files_are_llama_imatrixs():
    assert exit_code("imatrix", "--in-file", MOE, "--in-file", MOE, "-o", "ours.gguf") == 0
    run_llama("llama-imatrix", "-m", "unused", "--in-file", f"{MOE},{MOE}", "-o", "theirs.gguf")
    assert_close(tensors("ours.gguf"), tensors("theirs.gguf"), 0)


def test_the_legacy_format_holds_the_same_means_and_merges_with_the_new():
    assert exit_code("imatrix", "--in-file", MOE, "-o", "old.dat") == 0
    assert exit_code("imatrix", "--in-file", "old.dat", "--in-file", MOE, "-o", "mixed.gguf") == 0
    for path in "old.dat", "mixed.gguf":
        assert_close(read_imatrix(path).entries, read_imatrix(MOE).entries, 1e-6)


def test_an_unseen_expert_is_reported(capsys):
    counts = {
        name: data.ravel().tolist()
        for name, data in tensors(MOE).items()
        if name.endswith("exps.weight.counts")
    }
    assert exit_code("imatrix", "--in-file", MOE) == 0
    out, err = capsys.readouterr()
    experts = len(next(iter(counts.values())))
    assert f"{experts - 1} of {experts}" in out and "no token reached" in err
    assert exit_code("imatrix", "--in-file", MOE, "--json", "--force") == 0
    assert json.loads(capsys.readouterr().out)["expert_counts"] == {
        name.removesuffix(".counts"): values for name, values in counts.items()
    }


def test_nothing_is_lost(tmp_path, capsys):
    save_tiny_gguf("llama", tmp_path)
    Path("old").write_text("precious")
    before = {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
    for args, message in [
        (["old"], "--force"),
        (["text", "--force"], "also an input"),
        (["model.gguf", "--force"], "also an input"),
        (["old", "--force", "--in-file", GOLDEN / "smollm2-135m.imatrix.gguf"], "one model"),
    ]:
        assert collect(*args) == 1
        assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir() if path.name != "source"} == before
