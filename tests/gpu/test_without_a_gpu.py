"""What any machine can check of the Triton kernels: their bytes in the interpreter, and that they compile."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from mx_data import E5M2

from blockscale import arrays, mx
from blockscale.mx import operations
from blockscale.torch import MXLinear, gemm

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="needs Triton's compiler")

TARGETS = {
    "sm_90": ("cuda", 90, 32),
    "sm_120": ("cuda", 120, 32),
    "sm_121": ("cuda", 121, 32),
    "gfx1151": ("hip", "gfx1151", 32),
}


def test_kernels_in_the_interpreter():
    """In a process of its own, as Triton chooses between interpreting and compiling when it is imported."""
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("test_kernels.py")]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout


@pytest.mark.parametrize("name", TARGETS)
def test_kernels_compile(name, monkeypatch):
    """Real calls, on a driver that compiles each launch for the target and runs nothing."""
    target, binaries = triton.backends.compiler.GPUTarget(*TARGETS[name]), {}

    def compile_only(kernel, grid):
        def launch(*arguments):
            assembly = kernel.warmup(*arguments, grid=grid).asm
            binaries[kernel.__name__] = assembly["cubin" if target.backend == "cuda" else "hsaco"]
            assert ".ftz" not in assembly.get("ptx", ""), "flushing subnormals would change bytes"

        return launch

    driver = SimpleNamespace(
        get_current_device=lambda: name, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "__getitem__", compile_only)
    for module in (arrays, operations, gemm):
        monkeypatch.setattr(module, "on_gpu", arrays.is_tensor)

    x, quantizer = torch.zeros(32, 128, dtype=torch.bfloat16), mx.MXFP8Quantizer(E5M2)
    quantizer.optimize_for_gemm = True
    quantizer(x.half()).dequantize()
    MXLinear(128, 128, dtype=x.dtype)(x)
    assert binaries.keys() == {"quantize", "cast_transpose", "move_scales", "dequantize", "matmul"}
    assert all(binary.startswith(b"\x7fELF") for binary in binaries.values())
