"""Pointers, loads, stores and scratch space. Nothing need be aligned; fp16 and bf16 load as float32."""

import hashlib
from typing import Any

import numpy as np
from llvmlite import ir

from blockscale.simd.vector.arithmetic import lane_numbers, minimum, native_lanes
from blockscale.simd.vector.bridge import traced
from blockscale.simd.vector.halves import narrow, widen
from blockscale.simd.vector.values import (
    BF16,
    F16,
    F32,
    I32,
    I64,
    U8,
    U16,
    Element,
    KernelValue,
    Vec,
    VecLike,
    building,
    call_llvm,
    coerce,
    constant,
    convert,
    llvm_type,
)

_BYTES = ir.IntType(8).as_pointer()
# By name, since for a generic x86 LLVM would load the lanes one by one.
_GATHERS = {"avx2": "llvm.x86.avx2.gather.d.d.256", "avx512": "llvm.x86.avx512.mask.gather.dpi.512"}


class Ptr(KernelValue):
    """The address of scalars, or of vectors if `lanes` is not 0. Indexing and + count in those.

    Its `value` always points to bytes.
    """

    def __add__(self, count: Vec | int) -> "Ptr":
        offset = coerce(count, I64, 0) * (self.element.bits // 8 * max(self.lanes, 1))
        return Ptr(self.element, self.lanes, building.builder.gep(self.value, [offset.value]))

    def __getitem__(self, index: Vec | int) -> Any:
        return read(self + index, self.lanes)

    def __setitem__(self, index: Vec | int, value: VecLike) -> None:
        write(self + index, value, self.lanes)


def _typed(p: Ptr, lanes: int) -> ir.Value:
    return building.builder.bitcast(p.value, llvm_type(p.element, lanes).as_pointer())


def _first(count: VecLike, lanes: int) -> ir.Value:
    return (lane_numbers(lanes) < minimum(count, lanes)).value


def read(p: Ptr, lanes: int, count: VecLike | None = None) -> Vec:
    zeros = constant(0, U16 if p.element in (F16, BF16) else p.element, lanes)
    if count is None:
        v = zeros.like(building.builder.load(_typed(p, lanes), align=1))
    else:
        arguments = _typed(p, lanes), _first(count, lanes), zeros.value
        v = zeros.like(call_llvm(f"llvm.masked.load.{zeros.suffix}.p0", zeros.value.type, *arguments))
    return widen(v, p.element) if p.element in (F16, BF16) else v


def _in_memory_form(value: VecLike, element: Element, lanes: int) -> Vec:
    computed = F32 if element in (F16, BF16) else element
    v = coerce(convert(value, computed) if isinstance(value, Vec) else value, computed, lanes)
    return v if computed == element else narrow(v, element)


def write(p: Ptr, value: VecLike, lanes: int, count: VecLike | None = None) -> None:
    v, builder = _in_memory_form(value, p.element, lanes), building.builder
    if count is None:
        builder.store(v.value, _typed(p, lanes), align=1)
    elif building.isa.name == "avx512":
        _write_masked(p, v, count)
    else:  # a masked store is slow on AMD's AVX2 cores, and elsewhere it is no instruction at all
        with builder.if_else((coerce(count, I64, 0) >= lanes).value, likely=True) as (whole, part):
            with whole:
                builder.store(v.value, _typed(p, lanes), align=1)
            with part:
                _write_masked(p, v, count)


def _write_masked(p: Ptr, v: Vec, count: VecLike) -> None:
    if not v.element.is_float:
        # LLVM 22 turns a truncating store of one known lane into a store of the untruncated width.
        # An empty piece of assembly hides the count from it.
        kind = ir.FunctionType(I64.llvm, [I64.llvm])
        count = Vec(I64, 0, building.builder.asm(kind, "", "=r,0", [coerce(count, I64, 0).value], False))
    arguments = v.value, _typed(p, v.lanes), _first(count, v.lanes)
    call_llvm(f"llvm.masked.store.{v.suffix}.p0", ir.VoidType(), *arguments)


@traced
def load(p: Ptr, lanes: int | None = None) -> Vec:
    return read(p, lanes or native_lanes())


@traced
def load_first(p: Ptr, count: VecLike | None, lanes: int | None = None) -> Vec:
    """Only the first `count` lanes touch memory; the others are 0. A `count` of None is a whole vector."""
    return read(p, lanes or native_lanes(), count)


@traced
def store(p: Ptr, v: Vec) -> None:
    """Converts to the pointer's type."""
    write(p, v, v.lanes)


@traced
def store_first(p: Ptr, v: Vec, count: VecLike | None) -> None:
    write(p, v, v.lanes, count)


def _addresses(p: Ptr, stride: VecLike, lanes: int) -> ir.Value:
    offsets = convert(lane_numbers(lanes), I64) * (coerce(stride, I64, 0) * (p.element.bits // 8))
    return building.builder.inttoptr((offsets + address(p)).value, ir.VectorType(_BYTES, lanes))


@traced
def gather(p: Ptr, stride: VecLike, count: VecLike) -> Vec:
    """`load_first` for elements that lie `stride` apart."""
    lanes = native_lanes()
    zeros = constant(0, U16 if p.element in (F16, BF16) else p.element, lanes)
    arguments = _addresses(p, stride, lanes), _first(count, lanes), zeros.value
    v = zeros.like(call_llvm(f"llvm.masked.gather.{zeros.suffix}.v{lanes}p0", zeros.value.type, *arguments))
    return widen(v, p.element) if p.element in (F16, BF16) else v


def embedded(table: np.ndarray) -> Ptr:
    """A table that becomes part of the kernel."""
    content, module = table.tobytes(), building.builder.module
    name = f"table.{hashlib.sha256(content).hexdigest()[:16]}"
    if (held := module.globals.get(name)) is None:
        held = ir.GlobalVariable(module, ir.ArrayType(U8.llvm, len(content)), name)
        held.initializer, held.global_constant = ir.Constant(held.value_type, bytearray(content)), True
        held.linkage, held.align = "linkonce_odr", 64
    return Ptr(Element(table.dtype.kind, 8 * table.itemsize), 0, building.builder.bitcast(held, _BYTES))


def take(table: np.ndarray, index: Vec) -> Vec:
    """From a table of int32. Each index must be within it."""
    builder, result = building.builder, constant(0, I32, index.lanes).value
    start = builder.bitcast(embedded(table.astype("<i4", casting="equiv")).value, I32.llvm.as_pointer())
    if instruction := _GATHERS.get(building.isa.name):
        wanted = (lane_numbers(index.lanes) >= 0) if index.lanes == 16 else constant(-1, I32, index.lanes)
        size = constant(4, I32 if index.lanes == 16 else U8, 0)
        operands = result, builder.bitcast(start, _BYTES), index.value, wanted.value, size.value
        return Vec(I32, index.lanes, call_llvm(instruction, result.type, *operands))
    for lane in (constant(number, I32, 0).value for number in range(index.lanes)):
        place = builder.zext(builder.extract_element(index.value, lane), I64.llvm)
        result = builder.insert_element(result, builder.load(builder.gep(start, [place])), lane)
    return Vec(I32, index.lanes, result)


@traced
def scatter(p: Ptr, stride: VecLike, v: Vec, count: VecLike) -> None:
    v = _in_memory_form(v, p.element, v.lanes)
    arguments = v.value, _addresses(p, stride, v.lanes), _first(count, v.lanes)
    call_llvm(f"llvm.masked.scatter.{v.suffix}.v{v.lanes}p0", ir.VoidType(), *arguments)


@traced
def store_past_cache(p: Ptr, v: Vec) -> None:
    """A store to an address aligned to the vector's size. End a run of them with `fence`."""
    v = _in_memory_form(v, p.element, v.lanes)
    instruction = building.builder.store(v.value, _typed(p, v.lanes), align=v.lanes * v.element.bits // 8)
    instruction.set_metadata("nontemporal", building.builder.module.add_metadata([constant(1, I32, 0).value]))


@traced
def fetch_and_add(p: Ptr, amount: VecLike) -> Vec:
    """Atomically, on an int64. Gives the old value."""
    return Vec(
        I64, 0, building.builder.atomic_rmw("add", _typed(p, 0), coerce(amount, I64, 0).value, "acq_rel")
    )


@traced
def fence() -> None:
    if building.isa.triple.startswith("x86_64"):
        call_llvm("llvm.x86.sse.sfence", ir.VoidType())
    else:
        building.builder.fence("seq_cst")


@traced
def prefetch(p: Ptr) -> None:
    options = (constant(option, I32, 0).value for option in (0, 3, 1))  # read, keep, data
    call_llvm("llvm.prefetch.p0", ir.VoidType(), p.value, *options)


@traced
def pointer(p: Ptr | Vec, element: Element) -> Ptr:
    """A pointer or an integer address, as a pointer to scalars of `element`."""
    return Ptr(element, 0, p.value if isinstance(p, Ptr) else building.builder.inttoptr(p.value, _BYTES))


@traced
def vectors(p: Ptr, element: Element = F32, lanes: int | None = None) -> Ptr:
    """The same address, indexed in whole vectors."""
    return Ptr(element, lanes or native_lanes(), p.value)


@traced
def address(p: Ptr) -> Vec:
    return Vec(I64, 0, building.builder.ptrtoint(p.value, I64.llvm))


@traced
def stack(count: int, element: Element = F32, lanes: int | None = None) -> Ptr:
    """Uninitialised room for `count` vectors (scalars if `lanes` is 0).

    It becomes registers if only constants index it.
    """
    lanes = native_lanes() if lanes is None else lanes
    builder = building.builder
    with builder.goto_entry_block():
        room = builder.alloca(ir.ArrayType(U8.llvm, count * max(lanes, 1) * element.bits // 8))
        room.align = 64
    return Ptr(element, lanes, builder.bitcast(room, _BYTES))
