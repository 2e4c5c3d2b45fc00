"""--device, as far as a machine without a GPU can show it."""

import json
import subprocess
import sys

import pytest
import torch
from quantizing import exit_code
from tiny_ggufs import save_text, save_tiny_gguf

from blockscale import quantize_model

TEXT = "--text", "text", "-c", "64"
COMMANDS = {
    "quantize": ("-o", "out.gguf", "--calibration-text", "text", "--calibration-tokens", "128"),
    "eval": (*TEXT, "--json"),
    "imatrix": (*TEXT, "-o", "out.gguf"),
}
each_command = pytest.mark.parametrize("command", COMMANDS)
without_a_gpu = pytest.mark.skipif(torch.accelerator.is_available(), reason="this machine has a GPU")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny_gguf("llama", tmp_path)
    save_text(tmp_path / "text")


def run_apart(command, *arguments, before="pass", after="pass"):
    program = f"import sys; {before}\nfrom blockscale.cli import main\ntry: main()\nfinally: {after}"
    line = [sys.executable, "-c", program, command, "model.gguf", *COMMANDS[command], *arguments]
    return subprocess.run(line, capture_output=True, text=True)


@each_command
def test_the_default_does_not_import_torch(command):
    done = run_apart(command, after="assert 'torch' not in sys.modules")
    assert done.returncode == 0, done.stderr


@without_a_gpu
@each_command
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("cuda", "leave out --device"),
        ("cuda:1", "NVIDIA or AMD"),
        ("mps", "Apple silicon"),
        ("xpu", "Intel GPU"),
        ("rocm", "cuda:N (AMD's too)"),
        ("cuda:-1", "unknown --device"),
        ("", "unknown --device"),
    ],
)
def test_an_absent_device_is_refused_before_a_download(command, name, words, monkeypatch, capsys):
    monkeypatch.setattr("blockscale.models.source.resolve_source", lambda *_, **__: pytest.fail("downloads"))
    capsys.readouterr()
    assert exit_code(command, "some/model", *COMMANDS[command], "--device", name) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert words in line


def test_a_number_past_the_last_gpu_is_refused(monkeypatch, capsys):
    monkeypatch.setattr("blockscale.backends.torch.finding._count", lambda kind: 2)
    assert exit_code("eval", "model.gguf", *TEXT, "--device", "cuda:2") == 1
    assert "choose from cuda:0, cuda:1" in capsys.readouterr().err


def test_without_torch_a_gpu_is_refused_and_auto_takes_the_cpu():
    refused, auto = (
        run_apart("eval", "--device", name, before="sys.modules['torch'] = None") for name in ("cuda", "auto")
    )
    [line] = refused.stderr.splitlines()
    assert refused.returncode == 1 and "needs torch" in line and "pytorch.org" in line
    assert auto.returncode == 0 and "takes the CPU" in auto.stderr


@without_a_gpu
def test_auto_without_a_gpu_gives_the_bytes_of_the_cpu(tmp_path, capsys):
    assert exit_code("quantize", "model.gguf", *COMMANDS["quantize"], "--device", "auto") == 0
    assert "takes the CPU" in capsys.readouterr().err
    quantize_model("model.gguf", "cpu.gguf", calibration_text="text", calibration_tokens=128)
    assert (tmp_path / "out.gguf").read_bytes() == (tmp_path / "cpu.gguf").read_bytes()


def test_eval_in_torch_gives_the_perplexity_of_the_cpu(capsys):
    for name in ("cpu", "TORCH"):
        assert exit_code("eval", "model.gguf", *COMMANDS["eval"], "--device", name) == 0
    ours, in_torch = (json.loads(line)["ppl"] for line in capsys.readouterr().out.splitlines())
    assert in_torch != ours and in_torch == pytest.approx(ours, rel=1e-3)  # the CPU caches in fp16


@each_command
def test_a_long_run_on_the_cpu_mentions_the_flag(command, monkeypatch, capsys):
    def mentions(*arguments):
        forced = ["--force"] * (command != "eval")
        assert exit_code(command, "model.gguf", *COMMANDS[command], *forced, *arguments) == 0
        return "--device auto" in capsys.readouterr().err

    assert not mentions()
    monkeypatch.setattr("blockscale.evaluation.layerwise._LONG_RUN", 1)
    monkeypatch.setattr("blockscale.calibration.estimate._LONG_SECONDS", 0)
    assert mentions() and not mentions("--device", "torch")


@each_command
@pytest.mark.parametrize(("size", "words"), [("1kB", "needs about"), ("lots", "BLOCKSCALE_DEVICE_MEMORY")])
def test_too_little_memory_is_one_message(command, size, words, monkeypatch, capsys):
    monkeypatch.setenv("BLOCKSCALE_DEVICE_MEMORY", size)
    assert exit_code(command, "model.gguf", *COMMANDS[command], "--device", "torch") == 1
    assert words in capsys.readouterr().err.splitlines()[-1]
