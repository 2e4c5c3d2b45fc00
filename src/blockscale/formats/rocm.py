"""ROCmFP4 and ROCmFPX: a table of integer levels, times an unsigned E4M3 scale read at half its value."""

from dataclasses import dataclass

import numpy as np

from blockscale.array_api import Array, look_up
from blockscale.formats.arithmetic import F, reciprocal, round_away, row_weights, total
from blockscale.formats.packing import (
    codes_for,
    pack_planes,
    pack_stream,
    places_in,
    unpack_planes,
    unpack_stream,
)
from blockscale.formats.record import BlockFormat

LAST_SCALE = 126
# The value of each scale byte. Those above LAST_SCALE are invalid and decode as 0.
SCALES = np.array(
    [e * 2.0**-10 if e < 8 else (8 + e % 8) * 2.0 ** (e // 8 - 11) for e in range(LAST_SCALE + 1)]
    + [0] * 129,
    F,
)


@dataclass(frozen=True)
class RocmFormat(BlockFormat):
    bits: int
    levels: tuple[int, ...]  # by code

    kernels = "rocm"
    scale_type = "e4m3"

    @property
    def top(self) -> int:
        return max(self.levels)

    @property
    def has_bf16_tables(self) -> bool:
        return self.bits == 4

    @property
    def level_range(self) -> tuple[int, int]:
        return min(self.levels), self.top

    @property
    def codebook(self) -> tuple[int, ...]:
        return tuple(sorted(set(self.levels)))

    def invalid_blocks(self, data: np.ndarray) -> np.ndarray:
        scales = self.blocks(data)["scales"]
        return np.maximum(scales[:, 0], scales[:, -1]) > LAST_SCALE

    def split(self, blocks: Array) -> tuple[Array, Array, None]:
        packed = blocks["codes"]
        codes = unpack_planes(packed, 4, 16) if self.bits == 4 else unpack_stream(packed, self.bits)
        return look_up(np.array(self.levels, np.int16), codes), look_up(SCALES, blocks["scales"]), None

    def encode_blocks(self, x: np.ndarray, importance: np.ndarray | None, search: bool) -> np.ndarray:
        # A NaN or Inf spoils its group (and, weighted, its row) in the 4-bit types. The others skip it.
        counted = x if self.bits == 4 else np.where(np.isfinite(x), x, F(0))
        weights = np.ones_like(x)
        if importance is not None:
            usable = np.isfinite(importance) & (importance > 0)
            weights = np.where(usable, row_weights(counted, importance), F(0))
        x, weights = x.reshape(-1, self.group_size), weights.reshape(-1, self.group_size)
        scales = self.choose_scales(x, weights, search=self.bits != 8 or importance is not None)
        return self.from_codes(self.choose_codes(x, scales).reshape(-1, self.block_size), scales)

    def assemble(self, levels: Array, scales: Array, offsets: Array, units: Array) -> Array:
        return self.from_codes(codes_for(levels, self.levels), places_in(SCALES[: LAST_SCALE + 1], scales))

    def from_codes(self, codes: Array, scales: Array) -> Array:
        packed = pack_planes(codes, 4, 16) if self.bits == 4 else pack_stream(codes, self.bits)
        return self.join(codes=packed, scales=scales)

    def choose_codes(self, x: np.ndarray, scales: np.ndarray) -> np.ndarray:
        t = x * reciprocal(SCALES[scales])
        if self.bits == 2:
            codes = np.where(np.abs(t) > 2.5, 3, 2) ^ np.where(np.signbit(x), 3, 0)
        elif self.bits in (3, 4):
            magnitudes = np.array(self.levels[: 2 ** (self.bits - 1)])
            index = np.searchsorted((magnitudes[:-1] + magnitudes[1:]) / 2, np.abs(t))  # ties go down
            codes = np.where((x < 0) & (index > 0), index + len(magnitudes), index)
        else:
            # The reference rounds to a 64-bit integer and keeps its low half.
            whole = np.where(np.abs(t) < 2.0**63, round_away(t), 0).astype(np.int64).astype(np.int32)
            level = whole.clip(-32 if self.bits == 6 else -127, self.top)
            codes = np.where(level < 0, 32 + -level % 32, level) if self.bits == 6 else level & 0xFF
        return np.where(np.isfinite(x) & (scales > 0), codes, 0)

    def nearest_scales(self, ideal: np.ndarray) -> np.ndarray:
        """Scale bytes, from 1 up."""
        return 1 + np.searchsorted((SCALES[1:LAST_SCALE] + SCALES[2 : LAST_SCALE + 1]) / 2, ideal)

    def choose_scales(self, x: np.ndarray, weights: np.ndarray, search: bool) -> np.ndarray:
        """The scale byte of each group [groups, 1]: the least weighted error, and the lowest among equals."""
        finite = np.isfinite(x)
        magnitude = np.where(finite, np.abs(x), F(0))
        largest = magnitude.max(axis=1, keepdims=True)
        ideal = largest / F(self.top)
        start = self.nearest_scales(ideal)
        empty = (largest == 0) | ~finite.all(axis=1, keepdims=True) if self.bits == 4 else ideal == 0
        if self.bits != 4:
            start = np.where(empty, 0, start)
        if not search:
            return start

        peak_weight = np.where(finite & (magnitude == largest), weights, F(0)).max(axis=1, keepdims=True)
        best, least = np.full_like(start, LAST_SCALE + 1), np.full_like(largest, np.inf)
        descending = np.ones_like(empty)
        for step in sorted(range(-LAST_SCALE, LAST_SCALE + 1), key=abs):  # 0, -1, 1, -2, ...
            e = (start + step).clip(0, LAST_SCALE + 1)
            open_ = (e >= 1) & (e <= LAST_SCALE)
            if self.bits == 6 and step <= 0:
                # This test overlooks level -32, so it sometimes drops the true optimum.
                clipped = largest - F(self.top) * SCALES[e]
                descending &= ~(open_ & (clipped > 0) & (peak_weight * clipped * clipped > least))
                open_ &= descending
            miss = x - np.array(self.levels, F)[self.choose_codes(x, e)] * SCALES[e]
            error = total(np.where(finite, weights * miss * miss, F(0)))
            better = open_ & ((error < least) | ((error == least) & (e < best)))
            best, least = np.where(better, e, best), np.where(better, error, least)
        if self.bits == 4:
            return np.where(empty | np.isinf(least), 0, best)
        return np.where(largest == 0, 0, np.where(best > LAST_SCALE, start, best))


def _rocm(name: str, ggml_id: int, group_size: int, levels: tuple[int, ...]) -> RocmFormat:
    bits = len(levels).bit_length() - 1
    fields = (("codes", "uint8", 4 * bits), ("scales", "uint8", 32 // group_size))
    return RocmFormat(name, ggml_id, 32, fields, group_size, bits, levels)


def signed(*magnitudes: int) -> tuple[int, ...]:
    """The levels of a code whose top bit negates."""
    return magnitudes + tuple(-magnitude for magnitude in magnitudes)


Q4_0_ROCMFP4 = _rocm("q4_0_rocmfp4", 100, 16, signed(0, 1, 2, 3, 4, 6, 8, 10))
Q4_0_ROCMFP4_FAST = _rocm("q4_0_rocmfp4_fast", 101, 32, Q4_0_ROCMFP4.levels)
Q6_0_ROCMFPX = _rocm("q6_0_rocmfpx", 102, 16, (*range(32), -32, *range(-1, -32, -1)))
Q8_0_ROCMFPX = _rocm("q8_0_rocmfpx", 103, 32, (*range(128), *range(-128, 0)))
Q3_0_ROCMFPX = _rocm("q3_0_rocmfpx", 104, 16, signed(0, 1, 2, 4))
Q2_0_ROCMFPX = _rocm("q2_0_rocmfpx", 107, 16, (-4, -1, 1, 4))
