"""What any machine can check of the Triton kernels: their bytes in the interpreter, and that they compile."""

import re
from pathlib import Path

import pytest
import torch
from mx_data import E5M2
from triton_runs import TARGETS, assert_passes_in_the_interpreter, needs_the_compiler

from blockscale import mx
from blockscale.gpu.tuning import HOPPER, PORTABLE
from blockscale.torch import MXLinear

pytest.importorskip("triton")
pytestmark = needs_the_compiler


def test_kernels_in_the_interpreter():
    """There the tunings differ in the product alone."""
    assert_passes_in_the_interpreter(Path(__file__).with_name("test_kernels.py"), "-k", "tuned or linear")


@pytest.mark.parametrize("name", TARGETS)
def test_kernels_compile(name, compile_for, use_tuning):
    """Real calls, on a driver that compiles each launch for the target and runs nothing."""
    kernels, tuning = compile_for(name), HOPPER if name == "sm_90" else PORTABLE
    use_tuning(tuning, all_tensors=True)

    x, quantizer = torch.zeros(128, 128, dtype=torch.bfloat16), mx.MXFP8Quantizer(E5M2)
    quantizer.optimize_for_gemm = True
    both = quantizer(x.half())
    both.update_usage(rowwise_usage=False)
    both.dequantize()
    quantizer.quantize_rowwise_transpose(x, torch.zeros(4, 128, dtype=torch.uint8))
    MXLinear(128, 128, dtype=x.dtype)(x)
    assert {kernel.name for kernel in kernels} == {"cast", "move_scales", "dequantize", "matmul"}
    ptx = [kernel.asm.get("ptx", "") for kernel in kernels]
    assert ".ftz" not in "".join(ptx), "flushing subnormals would change bytes"
    # Only these give the CPU's bytes. A conversion by way of float16 would round twice.
    narrowings = {"cvt.rn.satfinite.e4m3x2.f32", "cvt.rn.satfinite.e5m2x2.f32"} if tuning.native else set()
    assert set(re.findall(r"cvt\S*\.e\dm\dx2\.\w+", "".join(ptx))) == narrowings
