"""Lane-by-lane operations beyond Python's operators."""

from llvmlite import ir

from blockscale.simd.vector.bridge import traced
from blockscale.simd.vector.values import (
    F32,
    I32,
    I64,
    Element,
    Vec,
    VecLike,
    alike,
    building,
    call_llvm,
    coerce,
    constant,
    llvm_type,
)

INFINITY = float("inf")
# Adding this to a float32 below 2^22 leaves the nearest integer in the low bits of the mantissa.
ROUNDER = 1.5 * 2**23


def native_lanes() -> int:
    """Float32 values per register, for builders and traced code."""
    return building.isa.lanes


@traced
def splat(value: VecLike, element: Element = F32, lanes: int | None = None) -> Vec:
    return coerce(value, element, native_lanes() if lanes is None else lanes)


@traced
def lane_numbers(lanes: int | None = None) -> Vec:
    lanes = lanes or native_lanes()
    return constant(list(range(lanes)), I32, lanes)


@traced
def bitcast(v: Vec, element: Element) -> Vec:
    """The same bits as another type; the lane count follows from the sizes."""
    lanes = max(v.lanes, 1) * v.element.bits // element.bits
    lanes = 0 if lanes == 1 and not v.lanes else lanes
    return Vec(element, lanes, building.builder.bitcast(v.value, llvm_type(element, lanes)))


@traced
def pinned(v: Vec) -> Vec:
    """One register's worth, computed here. LLVM would reorder a tile's sums, and then spill them."""
    if not (building.isa.is_arm or building.isa.triple.startswith("x86_64")):
        return v
    constraint = "=w,0" if building.isa.is_arm else "=v,0"
    kind = ir.FunctionType(v.value.type, [v.value.type])
    return v.like(building.builder.asm(kind, "", constraint, [v.value], True))


@traced
def where(mask: Vec, a: VecLike, b: VecLike) -> Vec:
    """Two bare numbers give int32 or float32 lanes."""
    if mask.lanes and not any(isinstance(v, Vec) and v.lanes for v in (a, b)):
        is_float = any(v.element.is_float if isinstance(v, Vec) else isinstance(v, float) for v in (a, b))
        a = coerce(a, F32 if is_float else I32, mask.lanes)
    a, b = alike(a, b)
    return a.like(building.builder.select(mask.value, a.value, b.value))


@traced
def minimum(a: VecLike, b: VecLike) -> Vec:
    """`b` if either is NaN."""
    a, b = alike(a, b)
    return where(a < b, a, b)


@traced
def maximum(a: VecLike, b: VecLike) -> Vec:
    """`b` if either is NaN."""
    a, b = alike(a, b)
    return where(a > b, a, b)


@traced
def clamp(v: Vec, low: VecLike, high: VecLike) -> Vec:
    """`low` for NaN."""
    return minimum(maximum(v, low), high)


@traced
def sqrt(v: Vec) -> Vec:
    return v.like(call_llvm(f"llvm.sqrt.{v.suffix}", v.value.type, v.value))


@traced
def multiply_add(a: VecLike, b: VecLike, c: VecLike) -> Vec:
    """`a * b + c`, rounded once where the CPU can. All paths agree only if the product is exact."""
    a, b, c = alike(a, b, c)
    if not building.isa.has_fma:
        return a * b + c
    return a.like(call_llvm(f"llvm.fma.{a.suffix}", a.value.type, a.value, b.value, c.value))


@traced
def reciprocal(v: Vec) -> Vec:
    """0 for 0."""
    return where(v == 0, 0.0, 1.0 / v)


@traced
def is_finite(v: Vec) -> Vec:
    return abs(v) < INFINITY


@traced
def any_lane(mask: Vec) -> Vec:
    return Vec(mask.element, 0, call_llvm(f"llvm.vector.reduce.or.{mask.suffix}", ir.IntType(1), mask.value))


def lane_bits(mask: Vec) -> Vec:
    """An int64 with a bit for each lane."""
    bits = building.builder.bitcast(mask.value, ir.IntType(mask.lanes))
    return Vec(I64, 0, building.builder.zext(bits, I64.llvm))


def trailing_zeros(v: Vec) -> Vec:
    """Of a number that is not 0."""
    return v.like(call_llvm(f"llvm.cttz.{v.suffix}", v.value.type, v.value, ir.IntType(1)(1)))


def add_saturating(a: VecLike, b: VecLike) -> Vec:
    """Of unsigned integers."""
    a, b = alike(a, b)
    return a.like(call_llvm(f"llvm.uadd.sat.{a.suffix}", a.value.type, a.value, b.value))


@traced
def round_away(v: Vec) -> Vec:
    """To the nearest integer, ties away from zero, for float32 below 2^21. A set last bit is no tie."""
    return bitcast(bitcast(v, I32) | 1, F32) + ROUNDER - ROUNDER
