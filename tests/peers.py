"""Stock llama.cpp, the independent judge of our files."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

GOLDEN = Path(__file__).parent / "golden"


def llama_cpp_prefix():
    """The folder with llama.cpp's bin, lib and include. Without it a test is skipped, or fails in CI."""
    on_path = shutil.which("llama-quantize")
    candidates = [
        os.environ.get("LLAMA_CPP_PREFIX"),
        Path(__file__).parent.parent / ".peers" / "llama.cpp",
        on_path and Path(on_path).resolve().parent.parent,
    ]
    for prefix in candidates:
        if prefix and (Path(prefix) / "bin" / "llama-quantize").exists():
            return Path(prefix)
    missing("llama.cpp is not installed; set LLAMA_CPP_PREFIX")


def missing(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def run_llama(tool, *args):
    command = [llama_cpp_prefix() / "bin" / tool, *map(str, args)]
    result = subprocess.run(
        command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result
