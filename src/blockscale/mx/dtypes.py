"""TransformerEngine's type numbers, and checks of NumPy and torch dtypes."""

import functools
from enum import IntEnum

import numpy as np

from blockscale.formats.microscaling import MXFP8_E4M3, MXFP8_E5M2, MicroFormat
from blockscale.ops.arrays import DTypeLike


class DType(IntEnum):
    kByte = 0
    kFloat32 = 4
    kFloat16 = 5
    kBFloat16 = 6
    kFloat8E4M3 = 7
    kFloat8E5M2 = 8
    kFloat8E8M0 = 9
    kFloat4E2M1 = 10


FP8_FORMATS: dict[int, MicroFormat] = {DType.kFloat8E4M3: MXFP8_E4M3, DType.kFloat8E5M2: MXFP8_E5M2}
FLOAT_NAMES = ("float32", "float16", "bfloat16")


def is_torch_dtype(dtype: DTypeLike) -> bool:
    return type(dtype).__module__ == "torch"


@functools.cache  # NumPy takes microseconds to spell a name
def dtype_name(dtype: DTypeLike) -> str:
    return str(dtype).removeprefix("torch.") if is_torch_dtype(dtype) else np.dtype(dtype).name


def fp8_format(fp8_dtype: int) -> MicroFormat:
    if fp8_dtype not in FP8_FORMATS:
        raise TypeError(f"fp8_dtype is {fp8_dtype!r}; use DType.kFloat8E4M3 or DType.kFloat8E5M2")
    return FP8_FORMATS[fp8_dtype]


def check_float(dtype: DTypeLike, name: str) -> None:
    if dtype_name(dtype) not in FLOAT_NAMES:
        raise TypeError(f"{name} is {dtype_name(dtype)}; use float32, float16 or bfloat16")


def check_bytes(dtype: DTypeLike, name: str) -> None:
    if dtype_name(dtype) != "uint8":
        raise TypeError(f"{name} is {dtype_name(dtype)}; pass the bytes as uint8")
