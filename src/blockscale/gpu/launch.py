"""Runs the Triton kernels on the current stream of the tensors' device. Not yet run on a GPU.

The functions match kernels/mx/launch.py: contiguous matrices that are checked and not empty. MXFP8 only.
"""

from typing import Any

import torch
from triton import cdiv

from blockscale.formats.microscaling import MicroFormat, ScaleLayout, ScaleRule, scale_layout
from blockscale.gpu import casts, gemm

_WIDTH = 128
_GEMM_TILE = 64


def quantize(
    x: torch.Tensor,
    fmt: MicroFormat,
    rule: ScaleRule,
    swizzled: bool,
    row_data: torch.Tensor | None,
    row_scales: torch.Tensor | None,
    column_data: torch.Tensor | None,
    column_scales: torch.Tensor | None,
) -> None:
    row_layout, column_layout = (
        None if scales is None else tuple(scale_layout(scales.shape, columnwise, swizzled))
        for scales, columnwise in ((row_scales, False), (column_scales, True))
    )
    outputs = row_data, row_scales, row_layout, column_data, column_scales, column_layout
    _launch(casts.quantize, _tiles(x), x, x.shape[1], *rule[:3], *outputs, _element(fmt), _WIDTH)


def cast_transpose(x: torch.Tensor, fmt: MicroFormat, scales: torch.Tensor, out: torch.Tensor) -> None:
    _launch(casts.cast_transpose, _tiles(x), x, *x.shape, scales, scales.shape[1], out, _element(fmt), _WIDTH)


def move_scales(
    source: torch.Tensor, old: ScaleLayout, target: torch.Tensor, new: ScaleLayout, lines: int, blocks: int
) -> None:
    programs = cdiv(lines, 128) * cdiv(blocks, 16)
    _launch(casts.move_scales, programs, source, tuple(old), target, tuple(new), lines, blocks)


def dequantize(
    data: torch.Tensor,
    scales: torch.Tensor,
    fmt: MicroFormat,
    columnwise: bool,
    _amax: None,
    out: torch.Tensor,
) -> None:
    layout = tuple(scale_layout(scales.shape, columnwise, False))
    _launch(
        casts.dequantize,
        _tiles(out),
        data,
        *out.shape,
        scales,
        layout,
        out,
        columnwise,
        _element(fmt),
        _WIDTH,
    )


def matmul(
    a: tuple[torch.Tensor, torch.Tensor, MicroFormat],
    b: tuple[torch.Tensor, torch.Tensor, MicroFormat],
    bias: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    """An operand is a row-wise payload, its compact scales and its format. `bias` is float32."""
    programs = cdiv(out.shape[0], _GEMM_TILE) * cdiv(out.shape[1], _GEMM_TILE)
    sizes, elements = (*out.shape, a[0].shape[1]), (_element(a[2]), _element(b[2]))
    _launch(gemm.matmul, programs, *a[:2], *b[:2], bias, out, *sizes, *elements, _GEMM_TILE)


def _element(fmt: MicroFormat) -> tuple[int, ...]:
    element = fmt.element
    return element.mantissa_bits, element.bias, element.largest_code, element.has_infinity


def _tiles(x: torch.Tensor) -> int:
    return cdiv(x.shape[0], 32) * cdiv(x.shape[1], _WIDTH)


def _launch(kernel: Any, programs: int, first: torch.Tensor, *others: Any) -> None:
    arguments = (
        argument.view(torch.int16) if getattr(argument, "dtype", None) == torch.bfloat16 else argument
        for argument in (first, *others)
    )
    with torch.cuda.device_of(first):
        kernel[(programs,)](*arguments)
