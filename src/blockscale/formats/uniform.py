"""llama.cpp's 32-value types: evenly spaced levels under one fp16 scale, with or without an offset."""

from dataclasses import dataclass

import numpy as np

from blockscale.array_api import Array, cast
from blockscale.formats.arithmetic import F, first_min, peak, reciprocal, round_away, row_weights, truncate
from blockscale.formats.fitting import WEIGHTED_TRIALS, fit_affine, fit_symmetric
from blockscale.formats.packing import pack_planes, pack_stream, unpack_planes, unpack_stream
from blockscale.formats.record import BlockFormat, Field


@dataclass(frozen=True)
class UniformFormat(BlockFormat):
    bits: int
    affine: bool  # d * code + m, rather than d * (code - half)

    kernels = "uniform"

    @property
    def half(self) -> int:
        return 2 ** (self.bits - 1)

    @property
    def level_range(self) -> tuple[int, int]:
        return (0, 2 * self.half - 1) if self.affine else (-self.half, self.half - 1)

    def uses_importance(self, search: bool = False) -> bool:
        return self.bits != 8

    def split(self, blocks: Array) -> tuple[Array, Array, Array | None]:
        d = cast(blocks["d"], "float32")
        if self.bits == 8:
            return cast(blocks["codes"], "int8"), d, None
        codes = unpack_planes(blocks["codes"], 4, 16)
        if self.bits == 5:
            codes |= unpack_stream(blocks["high"], 1) << 4
        return (codes, d, cast(blocks["m"], "float32")) if self.affine else (codes - self.half, d, None)

    def from_codes(self, codes: Array, **scales: Array) -> Array:
        """Block records from stored codes [blocks, 32], `d` and, if affine, `m`."""
        codes = cast(cast(codes, "int32"), "uint8")
        if self.bits == 8:
            return self.join(codes=codes, **scales)
        high = {"high": pack_stream(codes >> 4, 1)} if self.bits == 5 else {}
        return self.join(codes=pack_planes(codes, 4, 16), **high, **scales)

    def assemble(self, levels: Array, scales: Array, offsets: Array, units: Array) -> Array:
        return self.from_codes(levels if self.bits == 8 else levels + self.zero_point, d=scales, m=offsets)

    def encode_blocks(self, x: np.ndarray, importance: np.ndarray | None, search: bool) -> np.ndarray:
        top = 2**self.bits - 1
        w = None if importance is None else row_weights(x, importance).reshape(-1, 32)
        x = x.reshape(-1, 32)
        if self.bits == 8:
            d = np.abs(x).max(axis=1, keepdims=True) / F(127)
            return self.from_codes(truncate(round_away(x * reciprocal(d))), d=d)
        if self.affine and w is not None:
            d, m, codes = fit_affine(x, w, top, WEIGHTED_TRIALS)
            return self.from_codes(codes, d=d, m=m)
        if w is not None:
            d, codes = fit_symmetric(x, w, self.half)
            return self.from_codes(codes, d=d)
        if self.affine:
            m = first_min(x)
            d = (-first_min(-x) - m) / F(top)
            return self.from_codes(np.minimum(truncate((x - m) * reciprocal(d) + F(0.5)), top), d=d, m=m)
        d = peak(x) / F(-self.half)
        return self.from_codes(np.minimum(truncate(x * reciprocal(d) + F(self.half + 0.5)), top), d=d)


def _uniform(name: str, ggml_id: int, bits: int, affine: bool) -> UniformFormat:
    fields: list[Field] = [("d", "float16", 1)]
    if affine:
        fields.append(("m", "float16", 1))
    if bits == 5:
        fields.append(("high", "uint8", 4))
    fields.append(("codes", "uint8", 32 if bits == 8 else 16))
    return UniformFormat(name, ggml_id, 32, tuple(fields), 32, bits, affine)


Q4_0 = _uniform("q4_0", 2, 4, affine=False)
Q4_1 = _uniform("q4_1", 3, 4, affine=True)
Q5_0 = _uniform("q5_0", 6, 5, affine=False)
Q5_1 = _uniform("q5_1", 7, 5, affine=True)
Q8_0 = _uniform("q8_0", 8, 8, affine=False)
