"""The package as a stranger gets it: in a clean environment, outside the checkout, without torch."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

from peers import GOLDEN, missing

from blockscale.files.gguf_reader import read_gguf

ROOT = Path(__file__).parent.parent


def digest(tensor):
    return f"{tensor.format.ggml_id}:{hashlib.sha256(tensor.read(0, tensor.rows)).hexdigest()[:16]}"


def test_a_wheel_and_a_git_url_each_run_the_main_job(tmp_path):
    if not (ROOT / ".git").exists():
        missing("this is not a git checkout")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout

    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
    run(sys.executable, "-m", "venv", "venv")
    tools = tmp_path / "venv" / "bin"
    expected = json.loads((GOLDEN / "smollm2-135m.json").read_text())["Q4_0_ROCMFP4"]
    for source in (next(tmp_path.glob("*.whl")), f"git+{ROOT.as_uri()}"):
        run(tools / "pip", "install", "--no-compile", source)
        assert "torch" not in run(tools / "pip", "freeze")
        run(tools / "blockscale", "quantize", "HuggingFaceTB/SmolLM2-135M-Instruct")
        output = tmp_path / "SmolLM2-135M-Instruct-Q4_0_ROCMFP4.gguf"
        digests = {tensor.name: digest(tensor) for tensor in read_gguf(output).tensors}
        assert digests == expected
        assert "Paris" in run(
            tools / "blockscale",
            "run",
            output,
            "-p",
            "The capital of France is",
            "-n",
            "4",
            "--temperature",
            "0",
        )
        assert list(tmp_path.glob("venv/lib/*/site-packages/blockscale/capi/blockscale.h"))
        output.unlink()
        run(tools / "pip", "uninstall", "--yes", "blockscale")
