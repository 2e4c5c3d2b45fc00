"""llama.cpp's K types: blocks of 256, whose groups have integer scales under a shared fp16 one."""

from dataclasses import dataclass

import numpy as np

from blockscale.array_api import Array, cast, namespace
from blockscale.formats.arithmetic import F, peak, round_even, total
from blockscale.formats.fitting import (
    NEGLIGIBLE,
    WEIGHTED_TRIALS,
    Trials,
    fit_affine,
    fit_positive,
    fit_symmetric,
)
from blockscale.formats.packing import pack_planes, unpack_planes
from blockscale.formats.record import BlockFormat, Field


def _as_stored(d: np.ndarray) -> np.ndarray:
    return d.astype(np.float16).astype(F)


@dataclass(frozen=True)
class AffineKFormat(BlockFormat):
    """Q4_K and Q5_K: `(d * a) * code - dmin * b`, with 6-bit a and b for each group of 32."""

    bits: int
    plain_trials: Trials

    kernels = "affine_k"
    scale_bits = 6

    @property
    def level_range(self) -> tuple[int, int]:
        return 0, 2**self.bits - 1

    def split(self, blocks: Array) -> tuple[Array, Array, Array]:
        codes = unpack_planes(blocks["codes"], 4, 32)
        if self.bits == 5:
            codes |= unpack_planes(blocks["high"], 1, 32) << 4
        # Groups 0..3 have a byte each for a and b. Groups 4..7 have a nibble of the last four
        # bytes, and the two spare bits of those first bytes.
        first_a, first_b, nibbles = (blocks["scales"][:, start : start + 4] for start in (0, 4, 8))
        xp = namespace(codes)
        a = xp.hstack([first_a & 63, (nibbles & 15) | (first_a >> 6 << 4)])
        b = xp.hstack([first_b & 63, (nibbles >> 4) | (first_b >> 6 << 4)])
        return codes, cast(blocks["d"], "float32") * a, -(cast(blocks["dmin"], "float32") * b)

    def encode_blocks(self, x: np.ndarray, importance: np.ndarray | None, search: bool) -> np.ndarray:
        top = 2**self.bits - 1
        groups = x.reshape(-1, 32)
        if importance is None:
            w = np.sqrt(total(groups * groups) / F(32)) + np.abs(groups)
            scales, offsets, codes = fit_affine(groups, w, top, self.plain_trials)
            (d, a), (dmin, b) = (self._round_to_6_bits(v.reshape(-1, 8)) for v in (scales, -offsets))
        else:
            squares = (x * x).reshape(-1, 256)
            spread = np.sqrt(F(2) * total(squares) / F(256) + squares)
            w = (importance * spread.reshape(x.shape)).reshape(-1, 32)
            scales, offsets, codes = fit_affine(groups, w, top, WEIGHTED_TRIALS)
            group_weights = total(w).reshape(-1, 8)
            (d, a), (dmin, b) = (fit_positive(v.reshape(-1, 8), group_weights) for v in (scales, -offsets))

        a, b = (np.minimum(v.astype(np.int32).astype(np.uint8), 63) for v in (a, b))
        step, shift = (_as_stored(d) * a).reshape(-1, 1), (_as_stored(dmin) * b).reshape(-1, 1)
        codes = np.where(step == 0, codes, round_even((groups + shift) / step).clip(0, top))
        return self.from_codes(codes.reshape(-1, 256), a, b, d, dmin)

    def assemble(self, levels: Array, scales: Array, offsets: Array, units: Array) -> Array:
        d, dmin = units[:, :1], units[:, 1:]
        return self.from_codes(levels, (scales / d).round(), (-offsets / dmin).round(), d, dmin)

    def from_codes(self, codes: Array, a: Array, b: Array, d: Array, dmin: Array) -> Array:
        codes, a, b = (cast(v, "uint8") for v in (codes, a, b))
        first_a, first_b = (v[:, :4] | (v[:, 4:] >> 4 << 6) for v in (a, b))
        packed_scales = namespace(a).hstack([first_a, first_b, (a[:, 4:] & 15) | (b[:, 4:] << 4)])
        high = pack_planes(codes >> 4, 1, 32)
        return self.join(d=d, dmin=dmin, scales=packed_scales, high=high, codes=pack_planes(codes, 4, 32))

    @staticmethod
    def _round_to_6_bits(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        high = np.fmax(np.fmax.reduce(values, axis=1, keepdims=True), F(0)) + F(0)
        return high / F(63), round_even(np.where(high > 0, F(63) / high, F(0)) * values)


@dataclass(frozen=True)
class SymmetricKFormat(BlockFormat):
    """Q6_K: `(d * c) * (code - 32)`, with a signed byte c for each group of 16."""

    kernels = "symmetric_k"
    scale_bits = 8
    level_range = (-32, 31)

    def split(self, blocks: Array) -> tuple[Array, Array, None]:
        codes = unpack_planes(blocks["codes"], 4, 64) | unpack_planes(blocks["high"], 2, 32) << 4
        return codes - 32, cast(blocks["d"], "float32") * blocks["scales"], None

    def from_codes(self, codes: Array, scales: Array, d: Array) -> Array:
        """Block records from stored codes [blocks, 256], group scales [blocks, 16] and `d`."""
        codes = cast(codes, "uint8")
        return self.join(
            codes=pack_planes(codes, 4, 64), high=pack_planes(codes >> 4, 2, 32), scales=scales, d=d
        )

    def assemble(self, levels: Array, scales: Array, offsets: Array, units: Array) -> Array:
        return self.from_codes(levels + self.zero_point, (scales / units[:, :1]).round(), units[:, :1])

    def encode_blocks(self, x: np.ndarray, importance: np.ndarray | None, search: bool) -> np.ndarray:
        w = x * x if importance is None else np.broadcast_to(importance, x.shape)
        groups = x.reshape(-1, 16)
        scales, codes = fit_symmetric(groups, w.reshape(-1, 16), 32)
        scales = scales.reshape(-1, 16)
        extreme = peak(np.where(np.isnan(scales), F(0), scales))
        gain = F(-128) / extreme
        d = F(1) / gain
        c = np.minimum(round_even(gain * scales), 127).astype(np.int32).astype(np.int8)
        step = (_as_stored(d) * c).reshape(-1, 1)
        codes = np.where(step == 0, codes, round_even(groups / step).clip(-32, 31) + 32)
        blocks = self.from_codes(codes.reshape(-1, 256), c, d)
        blocks[np.abs(extreme[:, 0]) < NEGLIGIBLE] = 0
        return blocks


_SCALES: tuple[Field, ...] = (("d", "float16", 1), ("dmin", "float16", 1), ("scales", "uint8", 12))
_CODES = ("codes", "uint8", 128)

Q4_K = AffineKFormat("q4_k", 12, 256, (*_SCALES, _CODES), 32, 4, Trials(-1.0, 0.1, 20))
Q5_K = AffineKFormat("q5_k", 13, 256, (*_SCALES, ("high", "uint8", 32), _CODES), 32, 5, Trials(-0.5, 0.1, 15))
Q6_K = SymmetricKFormat(
    "q6_k", 14, 256, (_CODES, ("high", "uint8", 64), ("scales", "int8", 16), ("d", "float16", 1)), 16
)
