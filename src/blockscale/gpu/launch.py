"""Runs the Triton kernels on the current stream of the tensors' device.

The functions follow kernels/mx/launch.py: contiguous matrices that are checked. MXFP8 only.
Whatever depends on shapes alone is worked out once, since a small call's time is all Python's.
torch.compile is kept out, as it fails when it traces Triton's launcher.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from triton import cdiv
from triton.runtime import driver

from blockscale.formats.microscaling import MicroFormat, ScaleLayout, ScaleRule, scale_layout, scale_shape
from blockscale.gpu import casts, gemm
from blockscale.gpu.tuning import Tile, tuning_for

_planned = functools.lru_cache(maxsize=1024)


class _Launch:
    """A kernel with all its arguments but the tensors. Its tiles cover `extent`."""

    def __init__(self, kernel: Any, tile: Tile, extent: tuple[int, ...], *numbers: Any) -> None:
        self._kernel, self._options = kernel, {"num_warps": tile.warps, "num_stages": tile.stages}
        self._grid = cdiv(extent[0], tile.height) * cdiv(extent[1], tile.width), 1, 1
        self._numbers = *numbers, tile.height, tile.width, tile.group
        self._binaries: dict[tuple, Any] = {}

    def __call__(self, first: Tensor, *others: Tensor | None) -> None:
        # With the numbers fixed, these choose the binary. Triton's own search costs more than a launch.
        key = tuple([x if x is None else (x.dtype, x.data_ptr() % 16) for x in (first, *others)])
        arguments, device = (first, *others, *self._numbers), first.get_device()
        with torch.cuda.device(device):
            if binary := self._binaries.get(key):
                binary(*arguments, stream=driver.active.get_current_stream(device))
            elif compiled := self._kernel[self._grid](*arguments, **self._options):  # None if interpreted
                self._binaries[key] = compiled[self._grid]


@torch.compiler.disable
def quantize(
    x: Tensor,
    fmt: MicroFormat,
    rule: ScaleRule,
    swizzled: bool,
    row_data: Tensor | None,
    row_scales: Tensor | None,
    column_data: Tensor | None,
    column_scales: Tensor | None,
    transposed: bool = False,
) -> None:
    """Writes the scales' padding too. If `transposed`, the column-wise outputs are row-wise, of xᵀ."""
    launch = _cast(x.device, x.shape, None, fmt, rule, swizzled, column_scales is not None, transposed)
    launch(x, None, row_data, row_scales, column_data, column_scales)


@torch.compiler.disable
def cast_transpose(
    x: Tensor, fmt: MicroFormat, scales: Tensor, swizzled: bool, out: Tensor, out_scales: Tensor
) -> None:
    """Moves the scales too. `x` may have any shape."""
    launch = _cast(x.device, tuple(out.shape)[::-1], scales.shape, fmt, ScaleRule(), swizzled, True, True)
    launch(x, scales, None, None, out, out_scales)


@torch.compiler.disable
def move_scales(
    source: Tensor, old: ScaleLayout, target: Tensor, new: ScaleLayout, lines: int, blocks: int
) -> None:
    _move(source.device, lines, blocks, old, new)(source, target)


@torch.compiler.disable
def dequantize(
    data: Tensor, scales: Tensor, fmt: MicroFormat, columnwise: bool, _amax: None, out: Tensor
) -> None:
    _dequantize(out.device, out.shape, fmt, columnwise)(data, scales, out)


@torch.compiler.disable
def matmul(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """`out = a @ b.T + bias`, for bf16 rows of whole blocks."""
    _matmul(out.device, out.shape, a.shape[1])(a, b, bias, out)


@_planned
def _cast(
    device: torch.device,
    shape: tuple[int, int],
    given_shape: tuple[int, int] | None,
    fmt: MicroFormat,
    rule: ScaleRule,
    swizzled: bool,
    columnwise: bool,
    transposed: bool,
) -> _Launch:
    tuning, (blocks, lines) = tuning_for(device), given_shape or scale_shape(*shape, columnwise=True)
    tile = tuning.transposed if transposed else tuning.columnwise if columnwise else tuning.rowwise
    padded = 32 * blocks, lines
    layouts = (
        scale_layout(scale_shape(*shape), False, swizzled),
        scale_layout((lines, blocks) if transposed else (blocks, lines), not transposed, swizzled),
    )
    constants = rule[:3], _element(fmt, tuning.native), bool(swizzled), transposed
    return _Launch(casts.cast, tile, padded, *shape, *padded, *map(tuple, layouts), *constants)


@_planned
def _move(device: torch.device, lines: int, blocks: int, old: ScaleLayout, new: ScaleLayout) -> _Launch:
    return _Launch(
        casts.move_scales, Tile(128, 16, 4), (lines, blocks), lines, blocks, tuple(old), tuple(new)
    )


@_planned
def _dequantize(device: torch.device, shape: tuple[int, int], fmt: MicroFormat, columnwise: bool) -> _Launch:
    tuning, layout = tuning_for(device), scale_layout(scale_shape(*shape, columnwise), columnwise, False)
    constants = columnwise, _element(fmt, tuning.native)
    return _Launch(casts.dequantize, tuning.dequantize, shape, *shape, tuple(layout), *constants)


@_planned
def _matmul(device: torch.device, shape: tuple[int, int], length: int) -> _Launch:
    tuning = tuning_for(device)
    depth = math.gcd(tuning.depth, length)
    return _Launch(gemm.matmul, tuning.matmul, shape, *shape, length, tuning.native, depth)


def _element(fmt: MicroFormat, native: bool) -> tuple[int, ...]:
    element = fmt.element
    return element.mantissa_bits, element.bias, element.largest_code, element.has_infinity, native
