"""Teaches Numba the vector layer.

Kernel code is of two kinds. A `@compiled` function, like a kernel itself, goes through Numba: it has
loops and branches that run at run time. A `@traced` function is straight-line code that Python runs
while compiling, on Vec and Ptr operands: its own loops unroll, its branches choose between variants,
and it may use any Python object. Compiled code calls both kinds; traced code calls only its own.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, compiler, types
from numba.core.codegen import CodeLibrary
from numba.core.imputils import lower_builtin, lower_constant
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import models, register_model, typeof_impl

from blockscale.simd.isa import Isa
from blockscale.simd.vector.values import (
    BOOL,
    F32,
    F64,
    I64,
    Element,
    KernelValue,
    Vec,
    building,
    coerce,
    convert,
    llvm_type,
)


class KernelType(types.Type):
    def __init__(self, kind: type[KernelValue], element: Element, lanes: int) -> None:
        self.kind, self.element, self.lanes = kind, element, lanes
        super().__init__(f"{kind.__name__}({element.kind}{element.bits}x{lanes})")


class StaticType(types.Dummy):
    """A Python object that compiled code only hands on to traced code."""

    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__(f"Static({value!r})")


@register_model(KernelType)
class _ValueModel(models.PrimitiveModel):
    def __init__(self, manager: Any, type_: KernelType) -> None:
        held = llvm_type(type_.element, type_.lanes) if type_.kind is Vec else cgutils.voidptr_t
        super().__init__(manager, type_, held)


register_model(StaticType)(models.OpaqueModel)
typeof_impl.register(Element)(lambda value, _: StaticType(value))
lower_constant(StaticType)(lambda context, *_: context.get_dummy_value())

_SCALARS = {BOOL: types.boolean, F32: types.float32, F64: types.float64, I64: types.int64}


def _from_numba(type_: types.Type, value: ir.Value) -> Any:
    if isinstance(type_, KernelType):
        return type_.kind(type_.element, type_.lanes, value)
    if isinstance(type_, StaticType):
        return type_.value
    if isinstance(type_, types.Literal):
        return type_.literal_value
    if isinstance(type_, types.BaseTuple):
        return tuple(map(_from_numba, type_, cgutils.unpack_tuple(building.builder, value, len(type_))))
    if isinstance(type_, types.Integer):
        return Vec(Element("i" if type_.signed else "u", type_.bitwidth), 0, value)
    if type_ == types.none:
        return None
    return Vec({numba: ours for ours, numba in _SCALARS.items()}[type_], 0, value)


def _to_numba(result: Any) -> tuple[types.Type, ir.Value]:
    context = cpu_target.target_context
    if result is None:
        return types.none, context.get_dummy_value()
    if isinstance(result, tuple | list):
        members, values = zip(*map(_to_numba, result), strict=True)
        type_ = types.BaseTuple.from_types(members)
        return type_, context.make_tuple(building.builder, type_, values)
    if isinstance(result, int):
        result = coerce(result, BOOL if isinstance(result, bool) else I64, 0)
    if not isinstance(result, Vec) or result.lanes:
        return KernelType(type(result), result.element, result.lanes), result.value
    if result.element not in _SCALARS:  # Numba's narrow integers promote in surprising ways
        result = convert(result, I64)
    return _SCALARS[result.element], result.value


def _trace(function: Callable[..., Any], builder: ir.IRBuilder, types_: Any, values: Any) -> Any:
    building.builder = builder
    return _to_numba(function(*map(_from_numba, types_, values)))


@functools.cache
def _result_type(function: Callable[..., Any], isa: Isa, arguments: tuple[types.Type, ...]) -> types.Type:
    """Found by tracing into a function that is thrown away."""
    value_types = [cpu_target.target_context.get_value_type(argument) for argument in arguments]
    scratch = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), value_types), "scratch")
    return _trace(function, ir.IRBuilder(scratch.append_basic_block()), arguments, scratch.args)[0]


def _register(
    key: Callable[..., Any],
    resolve: Callable[[tuple[types.Type, ...]], types.Type | None],
    lower: Callable[..., ir.Value],
    literals: bool,
) -> None:
    class Template(AbstractTemplate):
        prefer_literal = literals

        def generic(self, arguments: tuple[types.Type, ...], keywords: Any) -> Any:
            result = None if keywords else resolve(arguments)
            return None if result is None else signature(result, *arguments)

        def get_impl_key(self, _: Any) -> Any:
            return lower

    Template.key = key
    infer_global(key, types.Function(Template))
    lower_builtin(lower, types.VarArg(types.Any))(lower)


def _register_traced(key: Callable[..., Any], function: Callable[..., Any], only_ours: bool = False) -> None:
    def resolve(arguments: tuple[types.Type, ...]) -> types.Type | None:
        if only_ours and not any(isinstance(argument, KernelType) for argument in arguments):
            return None
        return _result_type(function, building.isa, arguments)

    def lower(context: Any, builder: ir.IRBuilder, call: Any, values: Any) -> ir.Value:
        return _trace(function, builder, call.args, values)[1]

    _register(key, resolve, lower, literals=not only_ours)


def traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make straight-line code callable from compiled code. Integer constants arrive as Python ints."""
    _register_traced(function, function)
    return function


class IrLibrary(CodeLibrary):
    """Collects a function's IR and its callees', where Numba's own library would build for the host."""

    def __init__(self) -> None:
        super().__init__(cpu_target.target_context.codegen(), "kernel")
        self.modules: list[str] = []

    def add_ir_module(self, module: ir.Module) -> None:
        self.modules.append(str(module))

    def add_linking_library(self, library: CodeLibrary) -> None:
        theirs = library.modules if isinstance(library, IrLibrary) else [library.get_llvm_str()]
        self.modules += [module for module in theirs if module not in self.modules]

    def finalize(self) -> None:
        self._finalized = True

    get_function = get_llvm_str = get_asm_str = None


@functools.cache
def lower_function(function: Callable[..., Any], isa: Isa, arguments: tuple[types.Type, ...]) -> Any:
    """Numba's result for `function`, with unoptimised IR in `.library.modules`."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.error_model = "numpy"  # division by zero raises nothing
    flags.forceinline = True
    contexts = cpu_target.typing_context, cpu_target.target_context
    return compiler.compile_extra(*contexts, function, arguments, None, flags, {}, library=IrLibrary())


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function with run-time loops or branches callable from compiled code. It is inlined."""

    def lowered(arguments: tuple[types.Type, ...]) -> Any:
        return lower_function(function, building.isa, tuple(map(types.unliteral, arguments)))

    def lower(context: Any, builder: ir.IRBuilder, call: Any, values: Any) -> ir.Value:
        callee = lowered(call.args)
        context.add_linking_libs([callee.library])
        return context.call_internal_no_propagate(builder, callee.fndesc, callee.signature, values)[1]

    _register(function, lambda arguments: lowered(arguments).signature.return_type, lower, literals=False)
    return function


def unroll_loops(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Let LLVM unroll this kernel's loops as it sees fit, which costs compile time."""
    vars(kernel)["unroll_loops"] = True
    return kernel


for _name in ("add", "sub", "mul", "truediv", "and_", "or_", "xor", "lshift", "rshift"):
    _binary = getattr(operator, _name)
    _register_traced(_binary, _binary, only_ours=True)
    _register_traced(getattr(operator, "i" + _name.rstrip("_")), _binary, only_ours=True)
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "invert", "getitem", "setitem"):
    _register_traced(getattr(operator, _name), getattr(operator, _name), only_ours=True)
_register_traced(abs, abs, only_ours=True)
traced(convert)  # values.py lies below this module, and cannot say so itself
