"""IQ3_S and IQ3_XXS: four neighbours share an entry of a grid of magnitudes, and each has a sign."""

from dataclasses import dataclass

import numpy as np

from blockscale.array_api import Array, cast, look_up, namespace
from blockscale.formats.arithmetic import F, block_weights, pick, round_even, total
from blockscale.formats.packing import pack_stream, unpack_stream
from blockscale.formats.quads import entry_numbers, grid_of, neighbours, shortlists
from blockscale.formats.record import BlockFormat, Field


@dataclass(frozen=True)
class Iq3Format(BlockFormat):
    """`d * (2c + 1) * level / magnitudes[0]`, with four bits of c for each group of 32."""

    magnitudes: tuple[int, ...]
    has_parity: bool  # of every eight signs an even number is negative, so the last is not stored
    # Of llama.cpp's encoder, which takes the magnitudes to be 1, 3, .. 15:
    trials: int  # gains on each side of the one that puts a group's peak at 15
    shells: int  # of neighbours, around a point that is not on the grid
    negligible: float  # a group with a smaller peak is not fitted
    stretch: float  # of d

    kernels, run_size = "iq3", 8

    @property
    def scale_bits(self) -> int:
        return 4

    @property
    def level_range(self) -> tuple[int, int]:
        return -self.magnitudes[-1], self.magnitudes[-1]

    @property
    def codebook(self) -> tuple[int, ...]:
        return (*(-level for level in reversed(self.magnitudes)), *self.magnitudes)

    @property
    def entries(self) -> np.ndarray:
        return np.array(self.magnitudes, np.uint8)[grid_of(self.ggml_id)]

    @property
    def shortlists(self) -> np.ndarray:
        return shortlists(self.ggml_id, self.magnitudes)

    def split(self, blocks: Array) -> tuple[Array, Array, None]:
        numbers, bits = cast(blocks["codes"], "int16"), unpack_stream(blocks["signs"], 1)
        xp, count = namespace(bits), len(bits)
        if self.has_parity:  # a group's word has four times seven signs, and then c
            words = bits.reshape(count, 8, 32)
            sevens, c = words[..., :28].reshape(count, 32, 7), sum(words[..., 28 + i] << i for i in range(4))
            bits = xp.concat([sevens, cast(sevens.sum(axis=2, keepdims=True) % 2, "int16")], axis=2)
        else:
            numbers, c = numbers | unpack_stream(blocks["high"], 1) << 8, unpack_stream(blocks["scales"], 4)
        levels = look_up(self.entries.astype(np.int16), numbers).reshape(count, 256) * (
            1 - 2 * bits.reshape(count, 256)
        )
        return levels, cast(blocks["d"], "float32") / self.magnitudes[0] * (2 * c + 1), None

    def from_codes(self, codes: Array, signs: Array, c: Array, d: Array) -> Array:
        """Block records from each value's magnitude by its number, and its sign bit: both [blocks, 256]."""
        xp, count, quads = namespace(codes), len(codes), cast(codes, "int32").reshape(len(codes), 64, 4)
        numbers = look_up(entry_numbers(self.ggml_id), sum(quads[..., i] << 3 * i for i in range(4)))
        signs, c = cast(signs, "uint8"), cast(c, "uint8")
        if self.has_parity:
            sevens = signs.reshape(count, 32, 8)[..., :7].reshape(count, 8, 28)
            signs = xp.concat([sevens, xp.stack([c >> i for i in range(4)], axis=2)], axis=2).reshape(
                count, 256
            )
        packed = {
            "high": pack_stream(numbers >> 8, 1),
            "signs": pack_stream(signs, 1),
            "scales": pack_stream(c, 4),
        }
        return self.join(d=d, codes=numbers & 255, **packed)

    def assemble(self, levels: Array, scales: Array, offsets: Array, units: Array) -> Array:
        least, unit = self.magnitudes[0], units[:, :1]
        return self.from_codes(
            abs(levels) // (2 * least), levels < 0, ((scales / unit - 1) / 2).round(), unit * least
        )

    def encode_blocks(self, x: np.ndarray, importance: np.ndarray | None, search: bool) -> np.ndarray:
        """llama.cpp's IQ3_S misplaces every group that follows one of zeros in a block. This does not."""
        w = (x * x if importance is None else block_weights(x, importance, 256)).reshape(-1, 8)
        x = x.reshape(-1, 8)
        signs = x < 0
        if self.has_parity:
            is_cheapest = (w * x * x).argmin(axis=1, keepdims=True) == np.arange(8)
            signs ^= is_cheapest & (signs.sum(axis=1, keepdims=True) % 2 == 1)
        x, signs = np.where(signs, -x, x).reshape(-1, 32), signs.reshape(-1, 32)
        scales, codes = self._fit(x, w.reshape(-1, 32))
        empty = x.max(axis=1, keepdims=True) < F(self.negligible)
        signs, codes = ~empty & (signs ^ (scales < 0)), np.where(empty, 0, codes)
        scales = np.where(empty, F(0), np.abs(scales)).reshape(-1, 8)
        d = np.fmax.reduce(scales, axis=1, keepdims=True, initial=0) / F(31)
        c = round_even(F(0.5) * (F(1) / d * scales - F(1))).clip(0, 15)
        return self.from_codes(codes.reshape(-1, 256), signs.reshape(-1, 256), c, d * F(self.stretch))

    def _fit(self, x: np.ndarray, w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        high = x.max(axis=1, keepdims=True)
        scale, best = high / F(15), np.zeros_like(high)
        codes, strays = np.zeros(x.shape, np.uint8), np.full(x.shape, not self.has_parity)

        def sums(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            levels = 2 * codes + F(1)
            return total(w * x * levels), total(w * levels * levels)

        for k in range(-self.trials, self.trials + 1):
            gain = (F(15) + F(k) * F(0.2)) / high
            own, own_strays = self._on_the_grid(x, w, gain, F(1) / gain)
            p, q = sums(own)
            better = (q > 0) & (p * p > best * q)
            scale, best = np.where(better, p / q, scale), np.where(better, p / q * p, best)
            codes, strays = np.where(better, own, codes), np.where(better, own_strays, strays)
        again = strays.any(axis=1, keepdims=True) & (scale > 0)
        own, _ = self._on_the_grid(x, w, F(1) / scale, scale)
        codes = np.where(again & (strays | (not self.has_parity)), own, codes)
        p, q = sums(codes)
        return np.where(again & (q > 0), p / q, scale), codes

    def _on_the_grid(self, x: np.ndarray, w: np.ndarray, gain: np.ndarray, scale: np.ndarray) -> tuple:
        """Codes, and whether each is in a quad whose nearest magnitudes were no entry."""
        nearest = round_even(F(0.5) * (gain * x - F(1))).clip(0, 7).astype(np.uint8).reshape(-1, 8, 4)
        tried = neighbours(self.ggml_id, self.shells)[0][nearest @ 8 ** np.arange(4)]
        misses = scale[..., None, None] * (2 * tried + F(1)) - x.reshape(-1, 8, 1, 4)
        errors = total(np.sqrt(w).reshape(-1, 8, 1, 4) * misses * misses)[..., 0]
        codes = pick(tried.swapaxes(2, 3), np.nan_to_num(errors, nan=np.inf).argmin(axis=2)[..., None])[
            ..., 0
        ]
        return codes.reshape(x.shape), (codes != nearest).any(axis=2).repeat(4, axis=1)


_START: tuple[Field, ...] = ("d", "float16", 1), ("codes", "uint8", 64)
_SIGNS = "signs", "uint8", 32

# fmt: off
IQ3_XXS = Iq3Format(
    "iq3_xxs", 18, 256, (*_START, _SIGNS), 32, (2, 6, 10, 14, 18, 22, 26, 31),
    has_parity=True, trials=15, shells=2, negligible=1e-8, stretch=1.0125)
IQ3_S = Iq3Format(
    "iq3_s", 21, 256, (*_START, ("high", "uint8", 8), _SIGNS, ("scales", "uint8", 4)), 32,
    tuple(range(1, 16, 2)), has_parity=False, trials=9, shells=3, negligible=2.0**-149, stretch=1.033)
# fmt: on
