"""Where the tests of Triton kernels run: on a GPU, in Triton's interpreter, or only as far as a binary."""

import os
import re
import subprocess
import sys

import pytest
import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
needs_a_gpu = pytest.mark.skipif(not (INTERPRETED or torch.cuda.is_available()), reason="needs a GPU")
needs_the_compiler = pytest.mark.skipif(INTERPRETED, reason="needs Triton's compiler")

# Triton's name for each, and the KiB of shared memory that a program may have.
TARGETS = {
    "sm_90": (("cuda", 90, 32), 227),
    "sm_120": (("cuda", 120, 32), 99),
    "sm_121": (("cuda", 121, 32), 99),
    "gfx942": (("hip", "gfx942", 64), 64),
    "gfx1151": (("hip", "gfx1151", 32), 64),
}


def assert_passes_in_the_interpreter(*arguments):
    """In a process of its own, as Triton chooses between interpreting and compiling when it is imported."""
    command = [sys.executable, "-m", "pytest", "-q", *arguments]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout


def assembly(kernel):
    return kernel.asm.get("ptx") or kernel.asm["amdgcn"]


def spills(kernel, folder):
    import triton

    if "amdgcn" in kernel.asm:
        return int(re.search(r"\.vgpr_spill_count: +(\d+)", assembly(kernel))[1])
    (path := folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])
