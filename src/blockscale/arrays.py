"""The one place that knows NumPy arrays from torch tensors, on any device. It never imports torch first."""

import functools
import math
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from blockscale.array_api import Array as Array
from blockscale.simd.buffers import aligned_bytes

DTypeLike = Any  # a NumPy or torch dtype, or its name

FLOAT_NAMES = ("float32", "float16", "bfloat16")

# Types that torch will not hand to NumPy, with an integer type of the same size to carry them.
_CARRIERS = {"bfloat16": "int16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8", "float8_e8m0fnu": "uint8"}
_ML_DTYPES = {np.dtype(getattr(ml_dtypes, name)): name for name in _CARRIERS}


def is_tensor(x: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def on_gpu(x: Array) -> bool:
    """ROCm builds of torch call their devices CUDA too."""
    return getattr(x, "is_cuda", False)


def device_of(x: Array) -> Any:
    """Equal for arrays on one device, whichever their kind."""
    return "cpu" if getattr(x, "is_cpu", True) else x.device


def is_contiguous(x: Array) -> bool:
    return x.is_contiguous() if is_tensor(x) else x.flags.c_contiguous


def is_torch_dtype(dtype: DTypeLike) -> bool:
    return type(dtype).__module__ == "torch"


@functools.cache  # NumPy takes microseconds to spell a name
def dtype_name(dtype: DTypeLike) -> str:
    return str(dtype).removeprefix("torch.") if is_torch_dtype(dtype) else np.dtype(dtype).name


def as_dtype(dtype: DTypeLike) -> np.dtype:
    return np.dtype(dtype_name(dtype) if is_torch_dtype(dtype) else dtype)


def check_float(dtype: DTypeLike, name: str) -> None:
    if dtype_name(dtype) not in FLOAT_NAMES:
        raise TypeError(f"{name} is {dtype_name(dtype)}; use float32, float16 or bfloat16")


def check_bytes(dtype: DTypeLike, name: str) -> None:
    if dtype_name(dtype) != "uint8":
        raise TypeError(f"{name} is {dtype_name(dtype)}; pass the bytes as uint8")


def refuse_gradient(x: Array, name: str, alternative: str = "") -> None:
    if is_tensor(x) and x.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise RuntimeError(
            f"{name} needs a gradient, and this function has no autograd; pass {name}.detach(){alternative}"
        )


def as_operand(x: Array, name: str) -> Array:
    return x if is_tensor(x) else as_array(x, name)


def as_bytes(x: Array) -> Array:
    if dtype_name(x.dtype) == "uint8":
        return x
    return x.view(sys.modules["torch"].uint8 if is_tensor(x) else np.uint8)


def as_array(x: Array, name: str = "x") -> np.ndarray:
    """`x` for reading: a view where possible, in native byte order, with strides of whole elements."""
    array = _view(x, name)
    if not (array.dtype.isnative and array.flags.aligned):
        return array.astype(array.dtype.newbyteorder("="))
    return array


def as_reals(x: Array, name: str) -> np.ndarray:
    """For values that will be converted, which would drop imaginary parts and parse strings."""
    array = as_array(x, name)
    if array.dtype.kind != "f" and not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise TypeError(f"{name} has dtype {array.dtype}; pass real numbers")
    return array


def as_output(out: Array, name: str = "out") -> np.ndarray:
    """A view through which `out` is written."""
    if not is_tensor(out) and not isinstance(out, np.ndarray):
        raise TypeError(f"{name} must be a NumPy array or a torch tensor, not {type(out).__name__}")
    array = _view(out, name)
    if not array.flags.writeable:
        raise ValueError(f"{name} is read-only; pass a writable array")
    if array.size and any(
        stride == 0 and size > 1 for stride, size in zip(array.strides, array.shape, strict=True)
    ):
        raise ValueError(f"{name} is broadcast, so its elements share memory; pass an array of its own")
    if is_tensor(out):
        sys.modules["torch"].autograd.graph.increment_version(out)
    return array


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """All but the last dimension count as rows."""
    *leading, columns = shape  # slicing a torch.Size is slow
    return math.prod(leading), columns


def readable(x: Array, name: str = "tensor") -> Array:
    """`x` as the contiguous matrix that its device's kernels take."""
    if on_gpu(x):
        return _as_matrix((x.resolve_neg() if x.is_neg() else x).contiguous())
    return _as_matrix(np.ascontiguousarray(as_array(x.detach() if is_tensor(x) else x, name)))


def writable(x: Array, name: str = "out") -> Array:
    """The same as a view, of an array that is contiguous already."""
    if on_gpu(x):
        sys.modules["torch"].autograd.graph.increment_version(x)
        return _as_matrix(x)
    return _as_matrix(as_output(x, name))


def new_array(shape: Sequence[int], like: Array, dtype: DTypeLike = np.uint8) -> Array:
    """Uninitialised. It starts on a cache line, as stores that bypass the cache need."""
    if is_tensor(like):
        torch = sys.modules["torch"]
        return torch.empty(*shape, dtype=getattr(torch, dtype_name(dtype)), device=like.device)
    dtype = np.dtype(dtype_name(dtype))
    return aligned_bytes(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


def same_kind(result: np.ndarray, model: Array) -> Array:
    """`result` as a torch tensor if `model` is one, sharing its memory."""
    if not is_tensor(model):
        return result
    torch = sys.modules["torch"]
    if name := _ML_DTYPES.get(result.dtype):
        return torch.from_numpy(result.view(_CARRIERS[name])).view(getattr(torch, name))
    return torch.from_numpy(result)


def result_buffer(
    shape: tuple[int, ...], dtype: np.dtype, out: Array | None, *inputs: np.ndarray
) -> np.ndarray:
    """Contiguous room for a result: `out` itself where a kernel can write it safely. See `deliver`."""
    if out is None:
        return np.empty(shape, dtype)
    target = as_output(out)
    if target.dtype != dtype:
        raise RuntimeError(f"out has dtype {target.dtype}, but the result has {dtype}")
    if target.shape != shape:
        if not is_tensor(out):
            raise RuntimeError(f"out has shape {target.shape}, but the result has {shape}")
        if target.size:
            warnings.warn(f"out was resized from {target.shape} to {shape}, as PyTorch would", stacklevel=4)
        return np.empty(shape, dtype)
    overlaps = any(np.may_share_memory(target, array) for array in inputs)
    return (
        target
        if target.flags.c_contiguous and target.flags.aligned and not overlaps
        else np.empty(shape, dtype)
    )


def deliver(result: np.ndarray, out: Array | None, model: Array) -> Array:
    """Return what `result_buffer` gave: in `out`, or as an array of the same kind as `model`."""
    if out is None:
        return same_kind(result, model)
    if tuple(out.shape) != result.shape:
        out.resize_(result.shape)
    if not np.may_share_memory(target := _view(out, "out"), result):
        target[...] = result
    return out


def _as_matrix(x: Array) -> Array:
    return x if x.ndim == 2 else x.reshape(matrix_shape(x.shape))


def _view(x: Array, name: str) -> np.ndarray:
    if type(x) is np.ndarray:
        return x
    if not is_tensor(x):
        if isinstance(x, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array, whose mask would be ignored; pass {name}.filled(...)")
        if hasattr(x, "dequantize"):
            raise TypeError(
                f"{name} is quantized; pass {name}.dequantize(), or multiply with blockscale.linear"
            )
        return np.asarray(x)
    refuse_gradient(x, name)
    if not x.is_cpu:
        raise RuntimeError(
            f"{name} is on {x.device}, and this function has no kernel there; pass {name}.cpu()"
        )
    if x.layout != sys.modules["torch"].strided:
        raise TypeError(f"{name} has layout {x.layout}; pass {name}.to_dense()")
    x, type_name = x.detach().resolve_neg(), dtype_name(x.dtype)
    # Tensor.numpy() would forbid resizing the caller's tensor ever after.
    if type_name in _CARRIERS:
        return np.from_dlpack(x.view(getattr(sys.modules["torch"], _CARRIERS[type_name]))).view(type_name)
    return np.from_dlpack(x)
