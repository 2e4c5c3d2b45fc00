"""Vectors while a kernel is being built: each operation on them emits LLVM IR."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from blockscale.simd.isa import Isa


class Building:
    """The compilation in progress. Numba's compiler lock allows one at a time."""

    isa: Isa
    builder: ir.IRBuilder


building = Building()


@dataclass(frozen=True)
class Element:
    kind: str  # "f" float, "i" signed, "u" unsigned, or "h" and "b": fp16 and bf16, in memory only
    bits: int

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def llvm(self) -> ir.Type:
        if self.is_float:
            return ir.FloatType() if self.bits == 32 else ir.DoubleType()
        return ir.IntType(self.bits)


F16, BF16, F32, F64 = Element("h", 16), Element("b", 16), Element("f", 32), Element("f", 64)
I8, I16, I32, I64 = (Element("i", bits) for bits in (8, 16, 32, 64))
BOOL, U8, U16, U32 = (Element("u", bits) for bits in (1, 8, 16, 32))
# By NumPy's name for the type.
ELEMENTS = {"float16": F16, "bfloat16": BF16, "float32": F32, "float64": F64, "int8": I8, "uint8": U8}


def llvm_type(element: Element, lanes: int) -> ir.Type:
    return ir.VectorType(element.llvm, lanes) if lanes else element.llvm


def call_llvm(name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic by its full name."""
    module = building.builder.module
    function = module.globals.get(name) or ir.Function(
        module, ir.FunctionType(result, [argument.type for argument in arguments]), name
    )
    return building.builder.call(function, arguments)


class KernelValue:
    """What kernel code computes with: a Vec, or memory.py's Ptr."""

    def __init__(self, element: Element, lanes: int, value: ir.Value) -> None:
        self.element = element
        self.lanes = lanes
        self.value = value


class Vec(KernelValue):
    """`lanes` numbers of one type, or a run-time scalar if `lanes` is 0.

    A scalar or a Python number beside a vector takes the vector's type. Float operations are rounded
    one by one and never reordered. Comparisons give masks, which combine with &, | and ~.
    """

    @property
    def suffix(self) -> str:
        """How LLVM's intrinsics spell this type."""
        scalar = f"{'f' if self.element.is_float else 'i'}{self.element.bits}"
        return f"v{self.lanes}{scalar}" if self.lanes else scalar

    def like(self, value: ir.Value) -> Vec:
        return Vec(self.element, self.lanes, value)

    def _arithmetic(self, other: VecLike, instructions: str, reflected: bool = False) -> Vec:
        if isinstance(other, KernelValue) and not isinstance(other, Vec):
            return NotImplemented
        left, right = alike(other, self) if reflected else alike(self, other)
        instruction = instructions.split()["fiu".index(left.element.kind)]
        if instruction == "-":
            raise TypeError(f"none of {instructions!r} applies to {left.element}")
        return left.like(getattr(building.builder, instruction)(left.value, right.value))

    def _compare(self, other: VecLike, relation: str) -> Vec:
        left, right = alike(self, other)
        on_floats = "fcmp_unordered" if relation == "!=" else "fcmp_ordered"
        instruction = {"f": on_floats, "i": "icmp_signed", "u": "icmp_unsigned"}[left.element.kind]
        return Vec(
            BOOL, left.lanes, getattr(building.builder, instruction)(relation, left.value, right.value)
        )

    def __add__(self, other: VecLike) -> Vec:
        return self._arithmetic(other, "fadd add add")

    def __sub__(self, other: VecLike) -> Vec:
        return self._arithmetic(other, "fsub sub sub")

    def __rsub__(self, other: VecLike) -> Vec:
        return self._arithmetic(other, "fsub sub sub", reflected=True)

    def __mul__(self, other: VecLike) -> Vec:
        return self._arithmetic(other, "fmul mul mul")

    def __truediv__(self, other: VecLike) -> Vec:
        return self._arithmetic(other, "fdiv - -")

    def __rtruediv__(self, other: VecLike) -> Vec:
        return self._arithmetic(other, "fdiv - -", reflected=True)

    def __floordiv__(self, other: VecLike) -> Vec:
        """For integers that are not negative, as is %."""
        return self._arithmetic(other, "- udiv udiv")

    def __mod__(self, other: VecLike) -> Vec:
        return self._arithmetic(other, "- urem urem")

    def __and__(self, other: VecLike) -> Vec:
        return self._arithmetic(other, "- and_ and_")

    def __or__(self, other: VecLike) -> Vec:
        return self._arithmetic(other, "- or_ or_")

    def __xor__(self, other: VecLike) -> Vec:
        return self._arithmetic(other, "- xor xor")

    def __lshift__(self, other: VecLike) -> Vec:
        return self._arithmetic(other, "- shl shl")

    def __rshift__(self, other: VecLike) -> Vec:
        return self._arithmetic(other, "- ashr lshr")

    __radd__, __rmul__, __rand__, __ror__, __rxor__ = __add__, __mul__, __and__, __or__, __xor__

    def __lt__(self, other: VecLike) -> Vec:
        return self._compare(other, "<")

    def __le__(self, other: VecLike) -> Vec:
        return self._compare(other, "<=")

    def __gt__(self, other: VecLike) -> Vec:
        return self._compare(other, ">")

    def __ge__(self, other: VecLike) -> Vec:
        return self._compare(other, ">=")

    def __eq__(self, other: VecLike) -> Vec:  # type: ignore[override]
        return self._compare(other, "==")

    def __ne__(self, other: VecLike) -> Vec:  # type: ignore[override]
        return self._compare(other, "!=")

    def __neg__(self) -> Vec:
        return self.like(building.builder.fneg(self.value)) if self.element.is_float else 0 - self

    def __invert__(self) -> Vec:
        return self ^ -1

    def __abs__(self) -> Vec:
        if self.element.is_float:
            return self.like(call_llvm(f"llvm.fabs.{self.suffix}", self.value.type, self.value))
        return self.like(building.builder.select((self < 0).value, (-self).value, self.value))

    def __bool__(self) -> bool:
        raise TypeError("a run-time value cannot steer traced code; use where(), or branch in compiled code")


VecLike = Vec | int | float


def constant(number: Any, element: Element, lanes: int) -> Vec:
    """One number in every lane, or a list with one for each."""
    numbers = number if isinstance(number, list) else [number] * max(lanes, 1)
    if element.is_float:
        numbers = [float(n) for n in numbers]
    elif any(isinstance(n, float) for n in numbers):
        raise TypeError(f"{number} is no {element}")
    else:
        numbers = [int(n) % 2**element.bits for n in numbers]
    return Vec(element, lanes, ir.Constant(llvm_type(element, lanes), numbers if lanes else numbers[0]))


def convert(v: Vec, element: Element) -> Vec:
    """Convert by value. A float becomes an integer by truncation, and must be within its range."""
    source, builder, target = v.element, building.builder, llvm_type(element, v.lanes)
    if source.is_float != element.is_float:
        signed = (element if source.is_float else source).kind == "i"
        to_float, to_integer = (
            (builder.sitofp, builder.fptosi) if signed else (builder.uitofp, builder.fptoui)
        )
        convert = to_integer if source.is_float else to_float
    elif source.bits == element.bits:
        return Vec(element, v.lanes, v.value)
    elif source.bits > element.bits:
        convert = builder.fptrunc if source.is_float else builder.trunc
    else:
        convert = {"f": builder.fpext, "i": builder.sext, "u": builder.zext}[source.kind]
    return Vec(element, v.lanes, convert(v.value, target))


def coerce(operand: VecLike, element: Element, lanes: int) -> Vec:
    """A number or a scalar as a vector of this type. A vector must be of it already."""
    if not isinstance(operand, Vec):
        return constant(operand, element, lanes)
    if operand.lanes:
        if (operand.element, operand.lanes) != (element, lanes):
            raise TypeError(f"{operand.lanes} of {operand.element} where {lanes} of {element} are needed")
        return operand
    scalar = convert(operand, element)
    if not lanes:
        return scalar
    blank = ir.Constant(llvm_type(element, lanes), ir.Undefined)
    first = building.builder.insert_element(blank, scalar.value, constant(0, I32, 0).value)
    return Vec(element, lanes, building.builder.shuffle_vector(first, blank, constant(0, I32, lanes).value))


def alike(*operands: VecLike) -> list[Vec]:
    """The operands in one type: that of the first vector, or else of the first float or scalar."""
    typed = [operand for operand in operands if isinstance(operand, Vec)] or [constant(0, I64, 0)]
    model = max(typed, key=lambda v: (v.lanes > 0, v.lanes == 0 and v.element.is_float))
    return [coerce(operand, model.element, model.lanes) for operand in operands]
