"""What any machine can check of the rounding kernel: its codes in the interpreter, and that it compiles."""

from pathlib import Path

import pytest
import torch
from triton_runs import TARGETS, assert_passes_in_the_interpreter, needs_the_compiler

from blockscale.formats import BLOCK_FORMATS
from blockscale.formats.search import search_for

pytest.importorskip("triton")
pytestmark = needs_the_compiler


def test_the_kernel_in_the_interpreter():
    assert_passes_in_the_interpreter(Path(__file__).with_name("test_rounding_kernel.py"))


@pytest.mark.parametrize("name", TARGETS)
def test_the_kernel_compiles_for_every_type(name, compile_for):
    from blockscale.gpu.rounding import panel_rounder

    kernels, floats = compile_for(name), torch.zeros(256, 16)
    for fmt in BLOCK_FORMATS:
        panel_rounder(fmt)(*[floats] * 5, floats.to(torch.int8), floats, floats)
    assert len(set(kernels)) >= len(set(map(search_for, BLOCK_FORMATS)))
