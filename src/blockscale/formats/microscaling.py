"""Microscaling as TransformerEngine stores it: a payload of tiny floats, and a separate array of scales.

The functions here are the reference that the kernels must match. They work along the last axis.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from blockscale.formats.arithmetic import F

FLOAT32_MAX = float(np.finfo(F).max)


@dataclass(frozen=True)
class Minifloat:
    """A sign bit, then the exponent, then the mantissa. Zero is signed."""

    name: str
    exponent_bits: int
    mantissa_bits: int
    largest_code: int  # magnitudes above it are NaN, except that the first may be Inf
    has_infinity: bool = False

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def bias(self) -> int:
        return 2 ** (self.exponent_bits - 1) - 1

    @property
    def largest_exponent(self) -> int:
        return (self.largest_code >> self.mantissa_bits) - self.bias

    @property
    def largest(self) -> float:
        return float(self.values[self.largest_code])

    @property
    def values(self) -> np.ndarray:
        """What each code means."""
        exponent, mantissa = np.divmod(np.arange(2 ** (self.bits - 1)), 2**self.mantissa_bits)
        significand = mantissa / 2**self.mantissa_bits + (exponent > 0)
        magnitudes = np.ldexp(significand, np.maximum(exponent, 1) - self.bias).astype(F)
        magnitudes[self.largest_code + 1 :] = np.nan
        if self.has_infinity:
            magnitudes[self.largest_code + 1] = np.inf
        return np.concatenate([magnitudes, -magnitudes])

    def encode(self, v: np.ndarray) -> np.ndarray:
        """The nearest code, ties to the even one, saturating. NaN is the caller's business."""
        levels = self.values[: self.largest_code + 1]
        midpoints = (levels[:-1] + levels[1:]) / 2
        down, up = (np.searchsorted(midpoints, np.abs(v), side) for side in ("left", "right"))
        return (np.where(down % 2 == 0, down, up) | np.signbit(v) << (self.bits - 1)).astype(np.uint8)


E4M3 = Minifloat("e4m3", 4, 3, 0x7E)
E5M2 = Minifloat("e5m2", 5, 2, 0x7B, has_infinity=True)
E2M3 = Minifloat("e2m3", 2, 3, 0x1F)
E3M2 = Minifloat("e3m2", 3, 2, 0x1F)
E2M1 = Minifloat("e2m1", 2, 1, 0x7)

E8M0_NAN = 255
E8M0_VALUES = np.append(np.ldexp(F(1), np.arange(E8M0_NAN) - 127), F("nan"))


@dataclass(frozen=True)
class MicroFormat:
    name: str
    element: Minifloat
    nan_code: int  # what a NaN is stored as
    block_size: int = 32
    tensor_scale: bool = False  # E4M3 scales under one number for the tensor, in place of E8M0 scales

    @property
    def codes_per_byte(self) -> int:
        """Two codes in a byte go low nibble first."""
        return 8 // self.element.bits

    @property
    def nan_spoils_block(self) -> bool:
        """Where no code means NaN, the E8M0 scale says it."""
        return self.element.bits < 8 and not self.tensor_scale


MXFP8_E4M3 = MicroFormat("mxfp8_e4m3", E4M3, 0x7F)
MXFP8_E5M2 = MicroFormat("mxfp8_e5m2", E5M2, 0x7F)
MXFP6_E2M3 = MicroFormat("mxfp6_e2m3", E2M3, 0)
MXFP6_E3M2 = MicroFormat("mxfp6_e3m2", E3M2, 0)
MXFP4 = MicroFormat("mxfp4", E2M1, 0)
NVFP4 = MicroFormat("nvfp4", E2M1, E2M1.largest_code, block_size=16, tensor_scale=True)

MICRO_FORMATS = {fmt.name: fmt for fmt in (MXFP8_E4M3, MXFP8_E5M2, MXFP6_E2M3, MXFP6_E3M2, MXFP4, NVFP4)}
SCALE_RULES = ("rceil", "floor", "ceil", "even")
NVFP4_RANGE = F(E4M3.largest * E2M1.largest)


class ScaleRule(NamedTuple):
    """How a block's largest magnitude becomes its scale byte.

    E8M0: multiply by `factor`, add `carry` to the bits, and take `headroom` from the exponent field.
    E4M3: multiply by `factor` and round. `unit` is what a scale of 1 is then worth.
    """

    factor: float = 1.0
    carry: int = 0
    headroom: int = 0
    unit: float = 1.0


def e8m0_rule(name: str, element: Minifloat) -> ScaleRule:
    if name == "rceil":
        return ScaleRule(factor=float(F(1) / F(element.largest)), carry=0x7FFFFF)
    carries = {"floor": 0, "ceil": 0x7FFFFF, "even": 1 << (22 - element.mantissa_bits)}
    return ScaleRule(carry=carries[name], headroom=element.largest_exponent)


@np.errstate(all="ignore")
def nvfp4_rule(amax: float) -> ScaleRule:
    """`amax` is the tensor's largest magnitude."""
    gain = F(1) if amax in (0, np.inf) else min(NVFP4_RANGE / F(amax), F(FLOAT32_MAX))
    return ScaleRule(factor=float(gain * (F(1) / F(E2M1.largest))), unit=float(F(1) / gain))


def e8m0_scales(largest: np.ndarray, rule: ScaleRule) -> np.ndarray:
    target = largest * F(rule.factor)
    exponent = ((target.view(np.uint32).astype(np.int64) + rule.carry) >> 23) - rule.headroom
    exponent = np.where(target <= 2.0**-127, 0, exponent.clip(0, E8M0_NAN - 1))
    return np.where(np.isinf(largest), E8M0_NAN - 1, exponent).astype(np.uint8)


@np.errstate(all="ignore")
def quantize(x: np.ndarray, fmt: MicroFormat, rule: ScaleRule) -> tuple[np.ndarray, np.ndarray]:
    """The payload and the unpadded scales of a matrix."""
    blocks = x.astype(F).reshape(len(x), -1, fmt.block_size)
    is_nan = np.isnan(blocks)
    largest = np.where(is_nan, F(0), np.abs(blocks)).max(axis=-1)
    if fmt.tensor_scale:
        scales = E4M3.encode(largest * F(rule.factor))
    else:
        scales = e8m0_scales(largest, rule)
        scales[is_nan.any(axis=-1) & fmt.nan_spoils_block] = E8M0_NAN
    return cast(x, scales, fmt, rule), scales


@np.errstate(all="ignore")
def cast(x: np.ndarray, scales: np.ndarray, fmt: MicroFormat, rule: ScaleRule) -> np.ndarray:
    """The payload of a matrix under scales that are given."""
    steps = E4M3.values[scales] * F(rule.unit) if fmt.tensor_scale else E8M0_VALUES[scales]
    v = x.astype(F) * np.minimum(F(1) / steps, F(FLOAT32_MAX)).repeat(fmt.block_size, axis=-1)
    codes = np.where(np.isnan(v), np.uint8(fmt.nan_code), fmt.element.encode(v))
    return codes if fmt.codes_per_byte == 1 else codes[:, ::2] | codes[:, 1::2] << 4


@np.errstate(all="ignore")
def scale_values(fmt: MicroFormat, amax: float | None = None) -> np.ndarray:
    """What each scale byte multiplies its block by. Only NVFP4 needs `amax`."""
    return E4M3.values * F(amax) * (F(1) / NVFP4_RANGE) if fmt.tensor_scale else E8M0_VALUES


@np.errstate(all="ignore")
def dequantize(
    data: np.ndarray, scales: np.ndarray, fmt: MicroFormat, amax: float | None = None
) -> np.ndarray:
    codes = data if fmt.codes_per_byte == 1 else np.stack([data & 15, data >> 4], -1).reshape(len(data), -1)
    return fmt.element.values[codes] * scale_values(fmt, amax)[scales].repeat(fmt.block_size, axis=-1)


# A line is a row or a column, whichever the blocks lie along. Scales are padded to whole tiles.
TILE_LINES, TILE_BLOCKS = 128, 4


def scale_shape(rows: int, columns: int, columnwise: bool = False, block_size: int = 32) -> tuple[int, int]:
    lines, length = (columns, rows) if columnwise else (rows, columns)
    lines, blocks = lines + -lines % TILE_LINES, length // block_size + -(length // block_size) % TILE_BLOCKS
    return (blocks, lines) if columnwise else (lines, blocks)


class ScaleLayout(NamedTuple):
    """Where the scale of a line's block lies, as the strides of five digits."""

    panel: int  # line // 128
    quarter: int  # line % 128 // 32
    line: int  # line % 32
    quad: int  # block // 4
    block: int  # block % 4


def scale_layout(shape: tuple[int, ...], columnwise: bool, swizzled: bool) -> ScaleLayout:
    """For a padded array of this shape. Swizzling keeps the shape, and makes each tile 512 bytes in a row."""
    if swizzled:
        return ScaleLayout(TILE_LINES * shape[0 if columnwise else 1], 4, 16, 512, 1)
    line, block = (1, shape[1]) if columnwise else (shape[1], 1)
    return ScaleLayout(TILE_LINES * line, 32 * line, line, TILE_BLOCKS * block, block)
