"""What any machine can check of the Triton kernels: their bytes in the interpreter, and that they compile."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from mx_data import E5M2

from blockscale import mx
from blockscale.gpu.tuning import HOPPER, PORTABLE
from blockscale.torch import MXLinear

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="needs Triton's compiler")

# Triton's name for each, its tuning, and the KiB of shared memory that a program may have.
TARGETS = {
    "sm_90": (("cuda", 90, 32), HOPPER, 227),
    "sm_120": (("cuda", 120, 32), PORTABLE, 99),
    "sm_121": (("cuda", 121, 32), PORTABLE, 99),
    "gfx942": (("hip", "gfx942", 64), PORTABLE, 64),
    "gfx1151": (("hip", "gfx1151", 32), PORTABLE, 64),
}


def test_kernels_in_the_interpreter():
    """In a process of its own, as Triton chooses between interpreting and compiling when it is imported."""
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("test_kernels.py")]
    command += ["-k", "tuned or linear"]  # here the tunings differ in the product alone
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout


@pytest.mark.parametrize("name", TARGETS)
def test_kernels_compile(name, monkeypatch, use_tuning):
    """Real calls, on a driver that compiles each launch for the target and runs nothing."""
    triple, tuning, shared_kib = TARGETS[name]
    target, binaries, ptx = triton.backends.compiler.GPUTarget(*triple), {}, []

    def compile_only(kernel, grid):
        def launch(*arguments, **options):
            compiled = kernel.warmup(*arguments, grid=grid, **options)
            binaries[kernel.__name__] = compiled.asm["cubin" if target.backend == "cuda" else "hsaco"]
            assert compiled.metadata.shared <= shared_kib * 1024
            ptx.append(compiled.asm.get("ptx", ""))

        return launch

    driver = SimpleNamespace(
        get_current_device=lambda: name, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "__getitem__", compile_only)
    use_tuning(tuning, all_tensors=True)

    x, quantizer = torch.zeros(128, 128, dtype=torch.bfloat16), mx.MXFP8Quantizer(E5M2)
    quantizer.optimize_for_gemm = True
    both = quantizer(x.half())
    both.update_usage(rowwise_usage=False)
    both.dequantize()
    quantizer.quantize_rowwise_transpose(x, torch.zeros(4, 128, dtype=torch.uint8))
    MXLinear(128, 128, dtype=x.dtype)(x)
    assert binaries.keys() == {"cast", "move_scales", "dequantize", "matmul"}
    assert all(binary.startswith(b"\x7fELF") for binary in binaries.values())
    assert ".ftz" not in "".join(ptx), "flushing subnormals would change bytes"
    # Only these give the CPU's bytes. A conversion by way of float16 would round twice.
    narrowings = {"cvt.rn.satfinite.e4m3x2.f32", "cvt.rn.satfinite.e5m2x2.f32"} if tuning.native else set()
    assert set(re.findall(r"cvt\S*\.e\dm\dx2\.\w+", "".join(ptx))) == narrowings
