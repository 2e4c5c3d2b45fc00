"""Paths that this CPU cannot run must still compile, and need nothing of a runtime library."""

import re
from functools import partial

import pytest

from blockscale import formats
from blockscale.kernels.codecs.decode import decoder
from blockscale.kernels.codecs.encode import encoder
from blockscale.kernels.codecs.rocm_lookup import encoder_by_table
from blockscale.kernels.layers import convolution, elementwise, placement, routing, scans, selection
from blockscale.kernels.layers.attention import attention
from blockscale.kernels.linear import activations, packing
from blockscale.kernels.linear.product import product
from blockscale.kernels.matmul.kernel import multiplication
from blockscale.kernels.matmul.problem import Operand, Types
from blockscale.kernels.reduce.kernel import row_reduction
from blockscale.simd.compiler import optimized_module
from blockscale.simd.dispatch import helper
from blockscale.simd.isa import AVX512, isas_with, target_machine

ARM = isas_with("aarch64-unknown-linux-gnu", {"neon", "dotprod"})
SKYLAKE, ZEN4 = (
    isas_with("x86_64-unknown-linux-gnu", {*AVX512, *extras})["avx512"]
    for extras in ((), ("avx512vnni", "avx512bf16", "avx512vbmi"))
)
HALVES = Types(Operand("bfloat16", False), Operand("float16", True), "float16")
MATVEC = partial(product, formats.Q4_0_ROCMFP4, 1, "float32", False)


def assembly(build, isa):
    return target_machine(isa).emit_assembly(optimized_module(build, isa)[1])


@pytest.mark.parametrize(
    "build",
    [
        partial(encoder, formats.Q4_0_ROCMFP4, True, False),
        partial(encoder, formats.Q5_K, False, False),
        partial(decoder, formats.IQ3_XXS),
        partial(decoder, formats.Q6_0_ROCMFPX),
        partial(multiplication, HALVES, (6, 8), (False, False), ()),
        partial(row_reduction, "log_softmax", "bfloat16"),
        partial(attention, 64, 64, 3, True),
        MATVEC,
        partial(product, formats.Q4_K, 2, "float32", False),
        partial(encoder_by_table, formats.Q4_0_ROCMFP4),
    ],
    ids=lambda build: build.func.__name__,
)
def test_the_portable_path_compiles_for_arm(build):
    code = assembly(build, ARM["portable"])
    assert ".4s" in code
    assert "bl\t__" not in code


def test_neon_uses_its_table_lookup_and_dot_product():
    code = assembly(MATVEC, ARM["neon"])
    assert "tbl\t" in code
    assert "sdot\t" in code
    assert "isb" in assembly(helper, ARM["portable"])


@pytest.mark.parametrize(
    "build",
    [
        partial(product, formats.Q4_0_ROCMFP4, 2, "float32", True),
        partial(product, formats.BF16, 1, "float32", False),
        partial(encoder, formats.Q2_K, True, False),
        partial(encoder_by_table, formats.Q4_0_ROCMFP4_FAST),
        partial(encoder, formats.IQ4_NL, True, False),
        partial(packing.block_packer, formats.Q4_0_ROCMFP4),
        partial(activations.activation_packer, "float32", True),
        partial(row_reduction, "rms_norm", "float32"),
        partial(placement.placement, 64, 64, 32, False),
        partial(attention, 64, 64, 3, True),
        partial(convolution.convolution, 4, 1, "silu"),
        partial(scans.delta_rule, 16, 16, 16),
        partial(scans.accumulation, 16, 16),
        partial(selection.selector, 32, 2, 16, False),
        partial(elementwise.combination, "multiply", "silu"),
        partial(routing.chooser, False, True),
        partial(routing.mixer),
    ],
    ids=lambda build: build.func.__name__,
)
def test_the_runtime_compiles_for_avx512(build):
    code = assembly(build, ZEN4)
    assert "%zmm" in code or build.func in (packing.block_packer, routing.chooser)  # these are scalar
    assert not re.search(r"\bcallq?\s+__", code)


@pytest.mark.parametrize("isa", [SKYLAKE, ZEN4], ids=["skylake", "zen4"])
def test_avx512_uses_the_byte_dot_product_where_there_is_one(isa):
    code = assembly(MATVEC, isa)
    assert "%zmm" in code and ("vpdpbusd" in code) == (isa is ZEN4)
