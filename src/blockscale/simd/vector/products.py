"""Dot products within a 32-bit lane: of four bytes, and of two bf16 values."""

import functools
from collections.abc import Sequence

from llvmlite import ir

from blockscale.simd.vector.arithmetic import bitcast, splat
from blockscale.simd.vector.values import I8, I16, I32, U8, U16, Vec, building, call_llvm, llvm_type

_MULTIPLY_BYTES = {"avx2": "llvm.x86.avx2.pmadd.ub.sw", "avx512": "llvm.x86.avx512.pmaddubs.w.512"}
_MULTIPLY_WORDS = {"avx2": "llvm.x86.avx2.pmadd.wd", "avx512": "llvm.x86.avx512.pmaddw.d.512"}


def dot_bytes(total: Vec, weights: Sequence[Vec], inputs: Sequence[Vec], largest: int) -> Vec:
    """`total` plus the products of all bytes in each lane. Exact on every path.

    The weights' bytes are 0..largest, and the inputs' are -127..127.
    """
    isa = building.isa
    pairs = [(bitcast(w, U8), bitcast(x, I8)) for w, x in zip(weights, inputs, strict=True)]
    if isa.has_byte_dot:
        for w, x in pairs:
            total = _dot_on_arm(total, w, x, largest) if isa.is_arm else _dot_on_x86(total, w, x)
        return total

    if largest > 128 and isa.name in _MULTIPLY_BYTES:  # a pair of products would saturate
        high = _sum_in_16_bits(
            splat(0, I32), [(bitcast(bitcast(w, U16) >> 4, U8) & 15, x) for w, x in pairs], 15
        )
        return _sum_in_16_bits(total, [(w & 15, x) for w, x in pairs], 15) + (high << 4)
    return _sum_in_16_bits(total, pairs, largest)


def prefers_signed_bytes() -> bool:
    """For weights that fill their bytes: is `dot_signed_bytes` there, and faster than `dot_bytes`?"""
    return building.isa.name == "avx2" and not building.isa.has_byte_dot


def dot_signed_bytes(total: Vec, weights: Sequence[Vec], inputs: Sequence[Vec]) -> Vec:
    """As `dot_bytes`, for weights of -128..127. Their signs move to the inputs."""
    pairs = []
    for w, x in ((bitcast(w, I8), bitcast(x, I8)) for w, x in zip(weights, inputs, strict=True)):
        pairs.append((abs(w), x.like(call_llvm("llvm.x86.avx2.psign.b", x.value.type, x.value, w.value))))
    return _sum_in_16_bits(total, pairs, 128)


def _sum_in_16_bits(total: Vec, pairs: Sequence[tuple[Vec, Vec]], largest: int) -> Vec:
    """The products are summed there for as long as they cannot overflow."""
    if instruction := _MULTIPLY_BYTES.get(building.isa.name):
        result = llvm_type(I16, 2 * total.lanes)
        terms = [
            Vec(I16, 2 * total.lanes, call_llvm(instruction, result, w.value, x.value)) for w, x in pairs
        ]
        bound = 2 * 127 * largest
    else:
        terms, bound = [], 127 * largest
        for w, x in ((bitcast(w, U16), bitcast(x, I16)) for w, x in pairs):
            terms += [bitcast(w & 0xFF, I16) * (x << 8 >> 8), bitcast(w >> 8, I16) * (x >> 8)]
    run = 32767 // bound
    for start in range(0, len(terms), run):
        total += _sum_pairs(functools.reduce(Vec.__add__, terms[start : start + run]))
    return total


def _dot_on_x86(total: Vec, w: Vec, x: Vec) -> Vec:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}"
    return total.like(call_llvm(name, total.value.type, total.value, w.value, x.value))


def _dot_on_arm(total: Vec, w: Vec, x: Vec, largest: int) -> Vec:
    def signed_dot(start: Vec, signed: Vec) -> Vec:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return start.like(call_llvm(name, start.value.type, start.value, signed.value, x.value))

    if largest < 128:
        return signed_dot(total, w)
    return signed_dot(total, w & 127) - signed_dot(splat(0, I32), w & 128)  # that bit reads as -128


def _sum_pairs(v: Vec) -> Vec:
    words = bitcast(v, I32)
    if instruction := _MULTIPLY_WORDS.get(building.isa.name):
        return words.like(call_llvm(instruction, words.value.type, v.value, splat(1, I16, v.lanes).value))
    return (words << 16 >> 16) + (words >> 16)


class _Bfloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _Bfloat()


def narrow_to_bf16_pair(low: Vec, high: Vec) -> Vec:
    """Two vectors as one of bf16 patterns. Needs avx512bf16, which makes subnormal numbers 0."""
    kind, lanes = ir.VectorType(_BFLOAT, 2 * low.lanes), 2 * low.lanes
    both = call_llvm("llvm.x86.avx512bf16.cvtne2ps2bf16.512", kind, high.value, low.value)
    return Vec(U16, lanes, building.builder.bitcast(both, llvm_type(U16, lanes)))


def dot_bf16_pairs(total: Vec, a: Vec, b: Vec) -> Vec:
    """`total` plus both products in each lane. Needs avx512bf16, which treats subnormal numbers as 0."""
    pairs = [building.builder.bitcast(v.value, ir.VectorType(_BFLOAT, 2 * total.lanes)) for v in (a, b)]
    return total.like(call_llvm("llvm.x86.avx512bf16.dpbf16ps.512", total.value.type, total.value, *pairs))
