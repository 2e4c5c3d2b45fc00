"""What any machine can check of calibration's kernels: results in the interpreter, and that they compile."""

import itertools
import re
from pathlib import Path

import pytest
import torch
from triton_runs import TARGETS, assembly, assert_passes_in_the_interpreter, needs_the_compiler, spills

from blockscale.formats import BLOCK_FORMATS, Q4_0, Q8_0
from blockscale.formats.search import search_for

pytest.importorskip("triton")
pytestmark = needs_the_compiler


def test_the_kernels_in_the_interpreter():
    assert_passes_in_the_interpreter(Path(__file__).with_name("test_calibration_kernels.py"))


@pytest.mark.parametrize("name", TARGETS)
def test_the_kernels_compile_for_every_type(name, compile_for, tmp_path):
    from blockscale.gpu.rough import rough_product
    from blockscale.gpu.rounding import panel_rounder

    kernels, floats = compile_for(name), torch.zeros(256, 16)
    for fmt in BLOCK_FORMATS:
        panel_rounder(fmt)(*[floats] * 6, floats.to(torch.int8), floats, floats)
    assert len(set(kernels)) >= len(set(map(search_for, BLOCK_FORMATS)))
    for fmt, chosen in itertools.product((Q4_0, Q8_0), (None, torch.zeros(1, dtype=torch.int64))):
        rough_product(
            torch.zeros(1, 1, 64), torch.zeros(1, 1, fmt.row_bytes(64), dtype=torch.uint8), fmt, chosen
        )
        assert re.search(r"mma|mfma", assembly(kernels[-1]))
    assert not any(spills(kernel, tmp_path) for kernel in kernels)
