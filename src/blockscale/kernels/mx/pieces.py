"""A piece is one register of neighbouring source values. This is how to measure and encode one.

bf16 on its way to FP8 stays in 16-bit lanes: a scale is subtracted from the exponent field, and rounding
is an add and a shift. That cannot make subnormal codes or NaN, so it reports when it has met such a value
(about one normal deviate in 10,000), and the caller encodes those pieces again as float32.
"""

from collections.abc import Sequence
from functools import reduce

from blockscale.formats import FloatFormat
from blockscale.formats.microscaling import E8M0_NAN, MicroFormat
from blockscale.kernels.mx.elements import element_codes
from blockscale.simd.vector import (
    BF16,
    ELEMENTS,
    F32,
    I16,
    I32,
    U8,
    U16,
    Ptr,
    Vec,
    bitcast,
    clamp,
    convert,
    load,
    maximum,
    minimum,
    native_lanes,
    pointer,
    shuffle,
    store,
    where,
)

_LARGEST_BF16 = 0x7F7F


class Pieces:
    """Traced operations for one source type and one format."""

    def __init__(self, source_format: FloatFormat, fmt: MicroFormat) -> None:
        self.fmt = fmt
        self.source = ELEMENTS[source_format.dtype.name]
        self.is_quick = self.source == BF16 and fmt.element.bits == 8
        self.word = I16 if self.is_quick else I32
        self.width = native_lanes() * 32 // self.word.bits
        # Added to a magnitude's bits, this makes NaN negative, so that a signed maximum skips it.
        self.nan_wrap = 0 if fmt.nan_spoils_block else 2 ** (self.word.bits - 9) - 1

    def _bits(self, p: Ptr) -> Vec:
        return load(pointer(p, I16), self.width) if self.is_quick else bitcast(load(p), I32)

    def peaks(self, places: Sequence[Ptr]) -> Vec:
        """Lane by lane, a key that sorts as the largest magnitude does."""
        mask = 2 ** (self.word.bits - 1) - 1
        return reduce(maximum, [(self._bits(p) & mask) + self.nan_wrap for p in places])

    def magnitudes(self, peaks: Vec) -> Vec:
        bits = convert(maximum(peaks, self.nan_wrap) - self.nan_wrap, I32)
        return bitcast(bits << (32 - self.word.bits), F32)

    def merge(self, peaks: Sequence[Vec]) -> Vec:
        """One peak from each of `native_lanes` vectors, at two shuffles and a maximum apiece."""
        n, rows = native_lanes(), [bitcast(v, I32) for v in peaks]
        while span := len(rows) // 2:
            low = [n + j - span if j & span else j for j in range(n)]
            high = [n + j if j & span else j + span for j in range(n)]
            rows = [
                bitcast(maximum(*(bitcast(shuffle(a, b, side), self.word) for side in (low, high))), I32)
                for a, b in zip(rows[:span], rows[span:], strict=True)
            ]
        if not self.is_quick:
            return rows[0]
        return maximum(convert(rows[0], I16), convert(rows[0] >> 16, I16))

    def exact_codes(self, p: Ptr, reciprocal: Vec) -> Vec:
        return convert(element_codes(load(p, self.width) * reciprocal, self.fmt), self.word)

    def quick_terms(self, scales: Vec) -> tuple[Vec, Vec]:
        """What to subtract from a magnitude, and the largest magnitude for which that is right."""
        m, bias = self.fmt.element.mantissa_bits, self.fmt.element.bias
        least = bias + m + 1  # under a lower scale, subnormal inputs count
        offset = ((maximum(scales, least) - bias) << 7) - (2 ** (6 - m) - 1)
        limit = where(scales == E8M0_NAN, -1, where(scales < least, 0, _LARGEST_BF16))
        return convert(offset, I16), convert(limit, I16)

    def quick_codes(self, places: Sequence[Ptr], offset: Vec, limit: Vec) -> tuple[list[Vec], Vec]:
        """Each piece's codes, and a mask of the lanes in which any may be wrong."""
        element = self.fmt.element
        m, dropped = element.mantissa_bits, 7 - element.mantissa_bits
        codes, magnitudes, heights = [], [], []
        for bits in map(self._bits, places):
            magnitude = bits & 0x7FFF
            scaled = magnitude - offset + ((magnitude >> dropped) & 1)
            codes.append(clamp(scaled >> dropped, 0, element.largest_code) | ((bits >> 8) & 0x80))
            magnitudes.append(magnitude)
            heights.append(convert(scaled + (m << 7), U16))  # wraps around for what rounds to zero
        is_subnormal = reduce(minimum, heights) < ((m + 1) << 7) + 2 ** (dropped - 1)
        return codes, is_subnormal | (reduce(maximum, magnitudes) > limit)

    def store_codes(self, payload: Ptr, index: Vec, codes: Vec) -> None:
        """`index` counts codes."""
        if self.fmt.codes_per_byte == 2:
            low, high = (shuffle(codes, codes, range(start, codes.lanes, 2)) for start in (0, 1))
            codes = low | (high << 4)
        store(payload + index // self.fmt.codes_per_byte, convert(codes, U8))
