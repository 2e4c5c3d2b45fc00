"""Arrays wherever they live: in NumPy, in torch on the CPU, or in torch on a GPU."""

import math
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

import numpy as np

from blockscale.mx.dtypes import dtype_name
from blockscale.ops.arrays import Array, DTypeLike, as_array, as_output, is_tensor
from blockscale.simd.buffers import aligned_bytes


def on_gpu(x: Array) -> bool:
    """ROCm builds of torch call their devices CUDA too."""
    return is_tensor(x) and x.is_cuda


def device_of(x: Array) -> str:
    return str(x.device) if is_tensor(x) else "cpu"


def kernels_for(x: Array) -> ModuleType:
    if not on_gpu(x):
        return import_module("blockscale.kernels.mx.launch")
    try:
        import_module("triton")
    except ModuleNotFoundError:
        raise RuntimeError("tensors on a GPU need Triton; run `pip install triton`") from None
    return import_module("blockscale.gpu.launch")


def as_operand(x: Array, name: str) -> Array:
    return x if is_tensor(x) else as_array(x, name)


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """All but the last dimension count as rows."""
    return math.prod(shape[:-1]), shape[-1]


def is_contiguous(x: Array) -> bool:
    return x.is_contiguous() if is_tensor(x) else x.flags.c_contiguous


def as_bytes(x: Array) -> Array:
    return x.view(sys.modules["torch"].uint8 if is_tensor(x) else np.uint8)


def readable(x: Array, name: str = "tensor") -> Array:
    """`x` as the contiguous matrix that its device's kernels take."""
    x = x.detach() if is_tensor(x) else x
    x = x.resolve_neg().contiguous() if on_gpu(x) else np.ascontiguousarray(as_array(x, name))
    return x.reshape(matrix_shape(x.shape))


def writable(x: Array, name: str = "out") -> Array:
    """The same as a view, of an array that is contiguous already."""
    if on_gpu(x):
        sys.modules["torch"].autograd.graph.increment_version(x)
    return (x if on_gpu(x) else as_output(x, name)).reshape(matrix_shape(x.shape))


def new_array(shape: Sequence[int], like: Array, dtype: DTypeLike = np.uint8) -> Array:
    """Uninitialised. It starts on a cache line, as stores that bypass the cache need."""
    if is_tensor(like):
        torch = sys.modules["torch"]
        return torch.empty(tuple(shape), dtype=getattr(torch, dtype_name(dtype)), device=like.device)
    dtype = np.dtype(dtype_name(dtype))
    return aligned_bytes(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


def refuse_gradient(x: Array, name: str) -> None:
    if is_tensor(x) and x.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise RuntimeError(
            f"{name} needs a gradient, and quantizing has no autograd; "
            f"pass {name}.detach(), or train with blockscale.torch.MXLinear"
        )
