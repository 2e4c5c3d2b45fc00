"""llama.cpp's K types: blocks of 256, whose groups have integer scales under a shared fp16 one."""

from dataclasses import dataclass

import numpy as np

from blockscale.array_api import Array, cast, namespace
from blockscale.formats.arithmetic import F, block_weights, peak, round_even, total
from blockscale.formats.fitting import (
    NEGLIGIBLE,
    WEIGHTED_TRIALS,
    Trials,
    fit_affine,
    fit_by_descent,
    fit_positive,
    fit_symmetric,
)
from blockscale.formats.packing import pack_planes, unpack_planes
from blockscale.formats.record import BlockFormat, Field


def _as_stored(d: np.ndarray) -> np.ndarray:
    return d.astype(np.float16).astype(F)


@dataclass(frozen=True)
class AffineKFormat(BlockFormat):
    """Q2_K, Q4_K and Q5_K: `(d * a) * code - dmin * b`, with a and b for each group."""

    bits: int
    plain_trials: Trials

    kernels = "affine_k"

    @property
    def scale_bits(self) -> int:
        return 4 if self.bits == 2 else 6

    @property
    def variance_factor(self) -> int:
        return 1 if self.bits == 2 else 2

    @property
    def level_range(self) -> tuple[int, int]:
        return 0, 2**self.bits - 1

    def split(self, blocks: Array) -> tuple[Array, Array, Array]:
        codes, packed = unpack_planes(blocks["codes"], min(self.bits, 4), 32), blocks["scales"]
        if self.bits == 5:
            codes |= unpack_planes(blocks["high"], 1, 32) << 4
        if self.scale_bits == 4:
            a, b = packed & 15, packed >> 4
        else:
            # Groups 0..3 have a byte each for a and b. Groups 4..7 have a nibble of the last four
            # bytes, and the two spare bits of those first bytes.
            first_a, first_b, nibbles = (packed[:, start : start + 4] for start in (0, 4, 8))
            a = namespace(codes).hstack([first_a & 63, (nibbles & 15) | (first_a >> 6 << 4)])
            b = namespace(codes).hstack([first_b & 63, (nibbles >> 4) | (first_b >> 6 << 4)])
        return codes, cast(blocks["d"], "float32") * a, -(cast(blocks["dmin"], "float32") * b)

    def encode_blocks(self, x: np.ndarray, importance: np.ndarray | None, search: bool) -> np.ndarray:
        top, most = 2**self.bits - 1, 2**self.scale_bits - 1
        groups = x.reshape(-1, self.group_size)
        if importance is None:
            w = np.abs(groups)
            if not self.plain_trials.is_absolute:
                w = np.sqrt(total(groups * groups) / F(self.group_size)) + w
            scales, offsets, codes = fit_affine(groups, w, top, self.plain_trials)
            (d, a), (dmin, b) = (_multiples(v.reshape(-1, self.groups), most) for v in (scales, -offsets))
        else:
            w = block_weights(x, importance, 256, self.variance_factor).reshape(groups.shape)
            scales, offsets, codes = fit_affine(groups, w, top, WEIGHTED_TRIALS)
            sums = total(w).reshape(-1, self.groups)
            (d, a), (dmin, b) = (fit_positive(v.reshape(sums.shape), sums, most) for v in (scales, -offsets))

        a, b = (v.astype(np.int32).astype(np.uint8) for v in (a, b))  # as in C, one below 0 wraps
        a, b = (a & 15, (b | a >> 4) & 15) if self.scale_bits == 4 else (np.minimum(a, 63), np.minimum(b, 63))
        step, shift = (_as_stored(d) * a).reshape(-1, 1), (_as_stored(dmin) * b).reshape(-1, 1)
        codes = np.where(step == 0, codes, round_even((groups + shift) / step).clip(0, top))
        return self.from_codes(codes.reshape(-1, 256), a, b, d, dmin)

    def assemble(self, levels: Array, scales: Array, offsets: Array, units: Array) -> Array:
        d, dmin = units[:, :1], units[:, 1:]
        return self.from_codes(levels, (scales / d).round(), (-offsets / dmin).round(), d, dmin)

    def from_codes(self, codes: Array, a: Array, b: Array, d: Array, dmin: Array) -> Array:
        codes, a, b = (cast(v, "uint8") for v in (codes, a, b))
        if self.scale_bits == 4:
            packed = a | b << 4
        else:
            first_a, first_b = (v[:, :4] | (v[:, 4:] >> 4 << 6) for v in (a, b))
            packed = namespace(a).hstack([first_a, first_b, (a[:, 4:] & 15) | (b[:, 4:] << 4)])
        low, high = pack_planes(codes, min(self.bits, 4), 32), pack_planes(codes >> 4, 1, 32)
        return self.join(d=d, dmin=dmin, scales=packed, high=high, codes=low)


def _multiples(values: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """A unit of which the largest value is `most`, and how many each value is."""
    high = np.fmax(np.fmax.reduce(values, axis=1, keepdims=True), F(0)) + F(0)
    return high / F(most), round_even(np.where(high > 0, F(most) / high, F(0)) * values)


@dataclass(frozen=True)
class SymmetricKFormat(BlockFormat):
    """Q3_K and Q6_K: `(d * c) * (code - half)`, with a signed c for each group of 16."""

    bits: int

    kernels = "symmetric_k"

    @property
    def scale_bits(self) -> int:
        return 6 if self.bits == 3 else 8

    @property
    def level_range(self) -> tuple[int, int]:
        return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1

    @property
    def low_bits(self) -> int:
        """Those of a code that are in `codes`. The rest are in `high`."""
        return self.bits * 2 // 3

    def split(self, blocks: Array) -> tuple[Array, Array, None]:
        low, c = self.low_bits, blocks["scales"]
        codes = unpack_planes(blocks["codes"], low, 16 * low)
        codes |= unpack_planes(blocks["high"], self.bits - low, 32) << low
        if self.scale_bits == 6:
            c = (unpack_planes(c[:, :8], 4, 8) | unpack_planes(c[:, 8:], 2, 4) << 4) - 32
        return codes - self.zero_point, cast(blocks["d"], "float32") * c, None

    def from_codes(self, codes: Array, scales: Array, d: Array) -> Array:
        """Block records from stored codes [blocks, 256], each group's c [blocks, 16] and `d`."""
        codes, low = cast(codes, "uint8"), self.low_bits
        if self.scale_bits == 6:
            c = cast(scales + 32, "uint8")
            scales = namespace(c).hstack([pack_planes(c, 4, 8), pack_planes(c >> 4, 2, 4)])
        high = pack_planes(codes >> low, self.bits - low, 32)
        return self.join(codes=pack_planes(codes, low, 16 * low), high=high, scales=scales, d=d)

    def assemble(self, levels: Array, scales: Array, offsets: Array, units: Array) -> Array:
        return self.from_codes(levels + self.zero_point, (scales / units[:, :1]).round(), units[:, :1])

    def encode_blocks(self, x: np.ndarray, importance: np.ndarray | None, search: bool) -> np.ndarray:
        groups, half = x.reshape(-1, 16), self.zero_point
        d, c, codes = (self._fit_three_bits if self.bits == 3 else self._fit_six_bits)(x, importance)
        step = (_as_stored(d) * c).reshape(-1, 1)
        codes = np.where(step == 0, codes, round_even(groups / step).clip(-half, half - 1) + half)
        return self.from_codes(codes.reshape(-1, 256), c, d)

    @staticmethod
    def _fit_three_bits(x: np.ndarray, importance: np.ndarray | None) -> tuple[np.ndarray, ...]:
        if importance is not None:
            w = block_weights(x, importance, 256).reshape(-1, 16)
            scales, codes = fit_symmetric(x.reshape(-1, 16), w, 4)
            d, c = fit_symmetric(scales.reshape(-1, 16), total(w).reshape(-1, 16), 32)
            return d, c - 32, codes
        scales, codes = fit_by_descent(x.reshape(-1, 16), 4)
        scales = scales.reshape(-1, 16)
        extreme = peak(np.where(np.isnan(scales), F(0), scales))
        gain = F(-32) / extreme
        c = round_even(gain * scales).astype(np.int32).astype(np.int8).clip(-32, 31)
        return np.where(extreme == 0, F(0), F(1) / gain), np.where(extreme == 0, -32, c).astype(F), codes

    @staticmethod
    def _fit_six_bits(x: np.ndarray, importance: np.ndarray | None) -> tuple[np.ndarray, ...]:
        w = x * x if importance is None else np.broadcast_to(importance, x.shape)
        scales, codes = fit_symmetric(x.reshape(-1, 16), w.reshape(-1, 16), 32)
        scales = scales.reshape(-1, 16)
        extreme = peak(np.where(np.isnan(scales), F(0), scales))
        empty, gain = np.abs(extreme) < NEGLIGIBLE, F(-128) / extreme
        c = np.where(empty, 0, np.minimum(round_even(gain * scales), 127)).astype(np.int32).astype(np.int8)
        return np.where(empty, F(0), F(1) / gain), c, np.where(empty.repeat(16, axis=0), F(0), codes)


_D: Field = "d", "float16", 1
_UNITS, _SCALES = (_D, ("dmin", "float16", 1)), ("scales", "uint8", 12)
_HIGH, _PAIRS, _NIBBLES = ("high", "uint8", 32), ("codes", "uint8", 64), ("codes", "uint8", 128)

# fmt: off
Q2_K = AffineKFormat(
    "q2_k", 10, 256, (("scales", "uint8", 16), _PAIRS, *_UNITS), 16, 2, Trials(-0.5, 0.1, 15, True))
Q3_K = SymmetricKFormat("q3_k", 11, 256, (_HIGH, _PAIRS, _SCALES, _D), 16, 3)
Q4_K = AffineKFormat("q4_k", 12, 256, (*_UNITS, _SCALES, _NIBBLES), 32, 4, Trials(-1.0, 0.1, 20))
Q5_K = AffineKFormat("q5_k", 13, 256, (*_UNITS, _SCALES, _HIGH, _NIBBLES), 32, 5, Trials(-0.5, 0.1, 15))
Q6_K = SymmetricKFormat("q6_k", 14, 256, (_NIBBLES, ("high", "uint8", 64), ("scales", "int8", 16), _D), 16, 6)
# fmt: on
