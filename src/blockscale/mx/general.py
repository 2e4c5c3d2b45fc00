"""Row-wise quantization to any microscaling format, under any scale rule, on the CPU."""

from dataclasses import dataclass

import numpy as np

from blockscale.arrays import (
    Array,
    DTypeLike,
    as_array,
    as_operand,
    check_float,
    matrix_shape,
    new_array,
    on_gpu,
)
from blockscale.errors import BlockscaleError
from blockscale.formats.microscaling import (
    FLOAT32_MAX,
    MICRO_FORMATS,
    SCALE_RULES,
    MicroFormat,
    e8m0_rule,
    nvfp4_rule,
    scale_shape,
)
from blockscale.kernels.codec import largest_magnitude
from blockscale.mx.operations import dequantized, quantize_into


@dataclass(frozen=True, eq=False)
class MXTensor:
    data: Array  # uint8; FP6 takes a byte per code, and FP4 two codes per byte, low nibble first
    scales: Array  # uint8, padded to multiples of (128, 4)
    format: str
    dtype: DTypeLike  # of the source
    swizzled: bool = False
    amax: float | None = None  # NVFP4's tensor scale: the largest magnitude

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-1], self.data.shape[-1] * _format_named(self.format).codes_per_byte)

    def dequantize(self, *, dtype: DTypeLike = None) -> Array:
        fmt, dtype = _format_named(self.format), self.dtype if dtype is None else dtype
        if fmt.tensor_scale and self.amax is None:
            raise BlockscaleError(f"an {fmt.name} tensor needs its amax; give the one it was quantized with")
        if on_gpu(self.data) and fmt.element.bits != 8:
            raise RuntimeError(f"{fmt.name} has no kernel for a GPU; move data and scales to the CPU")
        return dequantized(self.data, self.scales, fmt, dtype, self.swizzled, amax=self.amax)


def quantize(
    x: Array, format: str, *, scale_rule: str | None = None, swizzled: bool = False, amax: float | None = None
) -> MXTensor:
    """Quantize along the last axis.

    `format` is mxfp8_e4m3, mxfp8_e5m2, mxfp6_e2m3, mxfp6_e3m2, mxfp4 or nvfp4. The MX formats take a
    `scale_rule`: rceil (the default), floor, ceil or even. nvfp4 takes `amax`, for tensors that share one.
    """
    fmt, x = _format_named(format), as_operand(x, "x")
    check_float(x.dtype, "x")
    if x.ndim == 0 or x.shape[-1] % fmt.block_size:
        raise BlockscaleError(
            f"x of shape {tuple(x.shape)} does not split into {fmt.name} blocks of {fmt.block_size}; "
            "pad its last axis with zeros"
        )
    values = np.ascontiguousarray(as_array(x))
    if fmt.tensor_scale:
        if scale_rule is not None:
            raise BlockscaleError(f"{fmt.name} has one way to choose scales; leave out scale_rule")
        amax = _largest_number(values) if amax is None else _checked_amax(float(amax))
        rule = nvfp4_rule(amax)
    elif amax is not None:
        raise BlockscaleError(f"{fmt.name} has no tensor scale; leave out amax")
    elif scale_rule not in (None, *SCALE_RULES):
        raise BlockscaleError(f"unknown scale_rule {scale_rule!r}; choose one of {', '.join(SCALE_RULES)}")
    else:
        rule = e8m0_rule(scale_rule or "rceil", fmt.element)
    data = new_array((*x.shape[:-1], x.shape[-1] // fmt.codes_per_byte), x)
    scales = new_array(scale_shape(*matrix_shape(x.shape), block_size=fmt.block_size), x)
    quantize_into(values, fmt, rule, swizzled, rowwise=(data, scales))
    return MXTensor(data, scales, fmt.name, x.dtype, swizzled, amax)


def _format_named(name: str) -> MicroFormat:
    if fmt := MICRO_FORMATS.get(str(name).lower()):
        return fmt
    raise BlockscaleError(f"unknown format {name!r}; choose one of {', '.join(MICRO_FORMATS)}")


def _largest_number(values: np.ndarray) -> float:
    largest = largest_magnitude(values)
    return largest_magnitude(values[values == values]) if np.isnan(largest) else largest


def _checked_amax(amax: float) -> float:
    if not 0 <= amax <= FLOAT32_MAX:
        raise BlockscaleError(f"amax is {amax}; give a finite magnitude")
    return float(np.float32(amax))
