"""TransformerEngine's MXFP8 quantizer."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np

from blockscale.arrays import (
    Array,
    DTypeLike,
    as_operand,
    check_bytes,
    check_float,
    device_of,
    is_contiguous,
    is_torch_dtype,
    matrix_shape,
    new_array,
    refuse_gradient,
)
from blockscale.formats.microscaling import scale_shape
from blockscale.mx.dtypes import FP8_RULES, DType, fp8_format
from blockscale.mx.operations import cast_transpose_into, check_storage, quantize_into
from blockscale.mx.tensor import MXFP8Tensor

_BLOCK = 32
_remembered = functools.lru_cache(maxsize=1024)  # on a GPU, a small call's time is all Python's


class MXFP8Quantizer:
    """Makes MXFP8 tensors: blocks of 32 FP8 values under a power of two, along rows, columns or both.

    Set `optimize_for_gemm` for swizzled scales, and `internal` to accept tensors that need a gradient
    (the result never has one).
    """

    def __init__(self, fp8_dtype: DType, *, rowwise: bool = True, columnwise: bool = True) -> None:
        self.dtype = fp8_dtype
        self.rowwise_usage = rowwise
        self.columnwise_usage = columnwise
        self.optimize_for_gemm = False
        self.internal = False

    def copy(self) -> MXFP8Quantizer:
        twin = object.__new__(type(self))  # copy.copy takes microseconds
        twin.__dict__.update(self.__dict__)
        return twin

    def set_usage(self, *, rowwise: bool | None = None, columnwise: bool | None = None) -> None:
        """None leaves a direction as it is."""
        if rowwise is not None:
            self.rowwise_usage = rowwise
        if columnwise is not None:
            self.columnwise_usage = columnwise

    def is_quantizable(self, inp: Array) -> bool:
        return _splits_into_blocks(inp.shape)

    def get_scale_shape(self, shape: Sequence[int], columnwise: bool) -> tuple[int, int]:
        return scale_shape(*matrix_shape(shape), columnwise)

    def quantize(self, tensor: Array, *, out: MXFP8Tensor | None = None) -> MXFP8Tensor:
        if out is not None:
            return self.update_quantized(tensor, out)
        if not self.internal:
            refuse_gradient(tensor, "tensor", ", or train with blockscale.torch.MXLinear")
        tensor = _checked_source(tensor)
        result = self._allocate(tensor.shape, tensor.dtype, tensor)
        rowwise = result._rowwise_data, result._rowwise_scale_inv
        columnwise = result._columnwise_data, result._columnwise_scale_inv
        self._fill(tensor, self.optimize_for_gemm, rowwise, columnwise)
        return result

    __call__ = quantize

    def update_quantized(self, src: Array, dst: MXFP8Tensor) -> MXFP8Tensor:
        """Quantize into `dst`, which takes on this quantizer's type, directions and scale layout."""
        if not isinstance(dst, MXFP8Tensor):
            raise TypeError(f"the destination is a {type(dst).__name__}; make one with make_empty")
        src = _checked_source(src)
        if (src.shape, device_of(src)) != (dst.shape, device_of(dst._payload)):
            raise RuntimeError(
                f"cannot quantize shape {tuple(src.shape)} on {device_of(src)} into shape {dst.shape} on "
                f"{dst.device}; make a destination that matches"
            )
        rowwise, columnwise = self._buffers(dst, src)
        self._fill(src, self.optimize_for_gemm, rowwise, columnwise)
        dst._rowwise_data, dst._rowwise_scale_inv = rowwise
        dst._columnwise_data, dst._columnwise_scale_inv = columnwise
        dst._fp8_dtype, dst._with_gemm_swizzled_scales = self.dtype, self.optimize_for_gemm
        dst._quantizer = self.copy()
        return dst

    def make_empty(
        self, shape: Sequence[int], *, dtype: DTypeLike = np.float32, device: Any = None
    ) -> MXFP8Tensor:
        """Uninitialised storage: in torch if `dtype` is torch's or a device is given, else in NumPy."""
        check_float(dtype, "dtype")
        _check_shape(shape, RuntimeError)
        in_torch = device is not None or is_torch_dtype(dtype)
        return self._allocate(
            shape, dtype, import_module("torch").empty(0, device=device) if in_torch else None
        )

    def create_tensor_from_data(
        self, data: Array, scale_inv: Array, fake_dtype: DTypeLike, fp8_dtype: DType = DType.kFloat8E4M3
    ) -> MXFP8Tensor:
        """Wrap a row-wise payload and its padded, compact scales."""
        fp8_format(fp8_dtype)
        check_float(fake_dtype, "fake_dtype")
        check_storage(data, scale_inv, data.shape, False, _BLOCK)
        return self._rowwise_tensor(data, scale_inv, fake_dtype, fp8_dtype, swizzled=False)

    def columnwise_scales(self, tensor: Array) -> Array:
        """The column-wise scales with no payload, always compact: what `quantize_rowwise_transpose` takes."""
        tensor = _checked_source(tensor)
        scales = new_array(self.get_scale_shape(tensor.shape, columnwise=True), tensor)
        self._fill(tensor, False, (None, None), (None, scales))
        return scales

    def quantize_rowwise_transpose(
        self,
        tensor: Array,
        columnwise_scale_inv: Array,
        *,
        fake_dtype: DTypeLike = None,
        with_gemm_swizzled_scales: bool | None = None,
    ) -> MXFP8Tensor:
        """The row-wise form of the transpose, in one pass over `tensor`.

        `columnwise_scale_inv` must be compact. Swizzled scales have the same shape and give wrong bytes.
        """
        tensor, scales = (
            as_operand(tensor, "tensor"),
            as_operand(columnwise_scale_inv, "columnwise_scale_inv"),
        )
        if tensor.ndim < 2:
            raise ValueError(f"tensor has shape {tuple(tensor.shape)}; pass at least 2 dimensions")
        if device_of(tensor) != device_of(scales):
            raise ValueError(
                f"tensor is on {device_of(tensor)} and its scales on {device_of(scales)}; move one"
            )
        fmt, dtype = fp8_format(self.dtype), tensor.dtype if fake_dtype is None else fake_dtype
        shapes = _transposed_shapes(tensor.shape, tensor.dtype, dtype, scales.shape, scales.dtype)
        swizzled = self.optimize_for_gemm if with_gemm_swizzled_scales is None else with_gemm_swizzled_scales
        data, out_scales = new_array(shapes[0], tensor), new_array(shapes[1], tensor)
        cast_transpose_into(tensor, scales, fmt, swizzled, data, out_scales)
        return self._rowwise_tensor(data, out_scales, dtype, self.dtype, bool(swizzled))

    def _fill(
        self, x: Array, swizzled: bool, rowwise: tuple[Array, Array], columnwise: tuple[Array, Array]
    ) -> None:
        quantize_into(x, fp8_format(self.dtype), FP8_RULES[self.dtype], swizzled, rowwise, columnwise)

    def _allocate(self, shape: Sequence[int], dtype: DTypeLike, like: Array) -> MXFP8Tensor:
        result = MXFP8Tensor(
            shape,
            dtype,
            fp8_dtype=self.dtype,
            quantizer=self,
            with_gemm_swizzled_scales=self.optimize_for_gemm,
        )
        rowwise, columnwise = self._buffers(result, like)
        result._rowwise_data, result._rowwise_scale_inv = rowwise
        result._columnwise_data, result._columnwise_scale_inv = columnwise
        return result

    def _buffers(self, dst: MXFP8Tensor, like: Array) -> list[tuple[Array, Array]]:
        """A payload and scales for each direction in use: those of `dst` where it has them."""
        if not (self.rowwise_usage or self.columnwise_usage):
            raise RuntimeError("this quantizer has no direction; call set_usage(rowwise=True)")
        buffers = []
        for columnwise, in_use, data, scales in (
            (False, self.rowwise_usage, dst._rowwise_data, dst._rowwise_scale_inv),
            (True, self.columnwise_usage, dst._columnwise_data, dst._columnwise_scale_inv),
        ):
            if not in_use:
                data = scales = None
            elif (
                data is None
                or tuple(data.shape) != dst.shape
                or not (is_contiguous(data) and is_contiguous(scales))
            ):
                data, scales = (
                    new_array(dst.shape, like),
                    new_array(self.get_scale_shape(dst.shape, columnwise), like),
                )
            else:
                check_storage(data, scales, dst.shape, columnwise, _BLOCK)
            buffers.append((data, scales))
        return buffers

    def _rowwise_tensor(
        self, data: Array, scales: Array, dtype: DTypeLike, fp8_dtype: DType, swizzled: bool
    ) -> MXFP8Tensor:
        result = MXFP8Tensor(
            data.shape,
            dtype,
            fp8_dtype=fp8_dtype,
            quantizer=self,
            rowwise_data=data,
            rowwise_scale_inv=scales,
            with_gemm_swizzled_scales=swizzled,
        )
        quantizer = result._quantizer  # its own copy
        quantizer.dtype, quantizer.optimize_for_gemm = fp8_dtype, swizzled
        quantizer.set_usage(rowwise=True, columnwise=False)
        return result


def _splits_into_blocks(shape: Sequence[int]) -> bool:
    return len(shape) >= 2 and math.gcd(*matrix_shape(shape)) % _BLOCK == 0


def _check_shape(shape: Sequence[int], error: type[Exception]) -> None:
    if not _splits_into_blocks(shape):
        raise error(
            f"MXFP8 cannot hold shape {tuple(shape)}: the last dimension and the product of the others "
            f"must be multiples of {_BLOCK}; pad with zeros"
        )


def _checked_source(tensor: Array) -> Array:
    tensor = as_operand(tensor, "tensor")
    _check_source(tensor.shape, tensor.dtype)
    return tensor


@_remembered
def _check_source(shape: tuple[int, ...], dtype: DTypeLike) -> None:
    check_float(dtype, "tensor")
    _check_shape(shape, RuntimeError)


@_remembered
def _transposed_shapes(
    shape: tuple[int, ...],
    dtype: DTypeLike,
    fake_dtype: DTypeLike,
    scales_shape: tuple[int, ...],
    scales_dtype: DTypeLike,
) -> tuple[tuple[int, int], tuple[int, int]]:
    """Those of the payload and scales that cast-and-transpose makes, if it accepts these arguments."""
    check_float(dtype, "tensor")
    check_float(fake_dtype, "fake_dtype")
    check_bytes(scales_dtype, "columnwise_scale_inv")
    _check_shape(shape, ValueError)
    rows, columns = matrix_shape(shape)
    if scales_shape != (expected := scale_shape(rows, columns, columnwise=True)):
        raise ValueError(
            f"columnwise_scale_inv has shape {tuple(scales_shape)}; "
            f"pass the tensor's compact column-wise scales, of shape {expected}"
        )
    return (columns, rows), scale_shape(columns, rows)
