"""The package as a stranger gets it: in a clean environment, outside the checkout, without torch."""

import functools
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

from peers import GOLDEN, missing

from blockscale.files.gguf.reader import read_gguf

ROOT = Path(__file__).parent.parent


def digest(tensor):
    return f"{tensor.format.ggml_id}:{hashlib.sha256(tensor.read(0, tensor.rows)).hexdigest()[:16]}"


def test_a_wheel_and_a_git_url_each_run_the_main_job(tmp_path, smollm):
    if not (ROOT / ".git").exists():
        missing("this is not a git checkout")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command, said=""):
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
        done = subprocess.run(list(map(str, command)), input=said, **options)
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout

    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
    run(sys.executable, "-m", "venv", "venv")
    tools = tmp_path / "venv" / "bin"
    blockscale = functools.partial(run, tools / "blockscale")
    expected = json.loads((GOLDEN / "smollm2-135m.json").read_text())["Q4_0_ROCMFP4"]
    for source in (next(tmp_path.glob("*.whl")), f"git+{ROOT.as_uri()}"):
        run(tools / "pip", "install", "--no-compile", source)
        assert "torch" not in run(tools / "pip", "freeze")
        blockscale("quantize", smollm)
        output = tmp_path / "SmolLM2-135M-Instruct-Q4_0_ROCMFP4.gguf"
        digests = {tensor.name: digest(tensor) for tensor in read_gguf(output).tensors}
        assert digests == expected
        assert "Thursday" in blockscale(
            "run", output, "-p", "Monday, Tuesday, Wednesday,", "-n", 4, "--top-k", 1
        )
        assert "Paris" in blockscale(
            "chat", output, "-n", 12, "--top-k", 1, said="What is France's capital?\n"
        )
        assert "Q4_0_ROCMFP4" in blockscale("inspect", output)
        judged = blockscale("eval", output, "--text", ROOT / "LICENSE", "-c", 64, "--chunks", 2, "--json")
        assert 1 < json.loads(judged)["ppl"] < 100
        blockscale("export", output, "-o", "stock.gguf", "--force")
        assert max(tensor.format.ggml_id for tensor in read_gguf(tmp_path / "stock.gguf").tensors) < 100
        assert list(tmp_path.glob("venv/lib/*/site-packages/blockscale/capi/blockscale.h"))
        output.unlink()
        run(tools / "pip", "uninstall", "--yes", "blockscale")
