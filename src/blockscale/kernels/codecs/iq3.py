"""The codec of IQ3_S and IQ3_XXS. A quad's four magnitudes travel in the bytes of a word."""

from collections.abc import Callable

import numpy as np

from blockscale.formats.iq3 import Iq3Format
from blockscale.formats.quads import entry_numbers, neighbours
from blockscale.kernels.codecs.family import Codec, weigh
from blockscale.kernels.codecs.fitting import extent, highest, sum_of_squares, whole_in
from blockscale.kernels.codecs.tile import Tile, union
from blockscale.simd.vector import (
    F32,
    I32,
    INFINITY,
    U8,
    U32,
    Ptr,
    Vec,
    bitcast,
    compiled,
    convert,
    max_lane,
    minimum,
    shuffle,
    splat,
    sqrt,
    stack,
    take,
    traced,
    where,
)

_ONES = 0x01010101


def byte_of(word: Vec, place: int) -> Vec:
    return convert(bitcast(word, I32) >> 8 * place & 0xFF, F32)


def parity_flips(negative: list[Vec], prices: list[Vec]) -> list[Vec]:
    """A mask for each of eight signs: the first of the cheapest, if an odd number are negative."""
    is_odd, least = negative[0], prices[0]
    for is_negative, price in zip(negative[1:], prices[1:], strict=True):
        is_odd, least = is_odd ^ is_negative, minimum(price, least)
    flips = []
    for price in prices:
        flips.append(is_odd & ~(price > least))
        is_odd &= price > least
    return flips


@traced
def _cell(word: Vec) -> Vec:
    """On the mesh of 8, of the magnitudes 1, 3, .. 15."""
    return union([(word >> 8 * i + 1 & 7) << 3 * i for i in range(4)])


@traced
def _nearest(x: Ptr, gain: Vec) -> Vec:
    codes = [convert(whole_in(0.5 * (gain * x[i] - 1.0), 0, 7), I32) for i in range(4)]
    return union([code << 8 * i + 1 for i, code in enumerate(codes)]) | _ONES


@traced
def _error(x: Ptr, roots: Ptr, scale: Vec, word: Vec) -> Vec:
    misses = [scale * byte_of(word, i) - x[i] for i in range(4)]
    first, *others = (roots[i] * miss * miss for i, miss in enumerate(misses))
    return sum(others, first)


@traced
def _add_quad(x: Ptr, w: Ptr, word: Vec, p: Vec, q: Vec) -> tuple[Vec, Vec]:
    for i in range(4):
        level = byte_of(word, i)
        p, q = p + w[i] * x[i] * level, q + w[i] * level * level
    return p, q


@compiled
def _sums(x: Ptr, w: Ptr, words: Ptr) -> tuple[Vec, Vec]:
    p, q = splat(0.0), splat(0.0)
    for k in range(8):
        p, q = _add_quad(x + 4 * k, w + 4 * k, words[k], p, q)
    return p, q


def _group_fitter(fmt: Iq3Format) -> Callable[..., Vec]:
    """Compiled `fit(x, w, words)`: Iq3Format._fit."""
    lists, counts = neighbours(fmt.ggml_id, fmt.shells)
    table, longest = np.ascontiguousarray(2 * lists + 1).view("<i4"), lists.shape[1]
    neighbour, count_of = traced(lambda at: take(table, at)), traced(lambda cell: take(counts, cell))
    trials, all_stray = fmt.trials, 0 if fmt.has_parity else 255

    @compiled
    def on_the_grid(x: Ptr, roots: Ptr, gain: Vec, scale: Vec, words: Ptr) -> Vec:
        """Returns a bit for each quad that strays."""
        strays = splat(0, I32)
        for k in range(8):
            nearest = _nearest(x + 4 * k, gain)
            cell = _cell(nearest)
            best, least = neighbour(cell * longest), splat(INFINITY)
            for n in range(max_lane(count_of(cell))):
                word = neighbour(cell * longest + n)
                error = _error(x + 4 * k, roots + 4 * k, scale, word)
                best, least = where(error < least, word, best), minimum(error, least)
            words[k], strays = best, strays | where(best != nearest, 1, 0) << k
        return strays

    @compiled
    def fit(x: Ptr, w: Ptr, words: Ptr) -> Vec:
        roots, tried, high = stack(32), stack(8, I32), extent(x, 32)[1]
        for i in range(32):
            roots[i] = sqrt(w[i])
        for k in range(8):
            words[k] = _ONES
        scale, best, strays = high / 15, splat(0.0), splat(all_stray, I32)
        for trial in range(-trials, trials + 1):
            gain = (15 + splat(0.2) * trial) / high
            own_strays = on_the_grid(x, roots, gain, 1.0 / gain, tried)
            p, q = _sums(x, w, tried)
            better = (q > 0) & (p * p > best * q)
            scale, best = where(better, p / q, scale), where(better, p / q * p, best)
            strays = where(better, own_strays, strays)
            for k in range(8):
                words[k] = where(better, tried[k], words[k])
        again = (strays != 0) & (scale > 0)
        on_the_grid(x, roots, 1.0 / scale, scale, tried)
        for k in range(8):
            words[k] = where(again & ((strays | all_stray) >> k & 1 != 0), tried[k], words[k])
        p, q = _sums(x, w, words)
        return where(again & (q > 0), p / q, scale)

    return fit


class FamilyCodec(Codec[Iq3Format]):
    needs_row_variance = False

    def quad(self, tile: Tile, quad: int) -> Vec:
        (group, k), number = divmod(quad, 8), tile["codes", quad // 4] >> quad % 4 * 8 & 0xFF
        if not self.fmt.has_parity:
            number |= (tile["high", quad // 32] >> quad % 32 & 1) << 8
        magnitudes, signs = bitcast(take(self.fmt.entries.view("<i4"), number), U8), self._signs(tile, group)
        own = shuffle(signs, signs, (lane // 4 * 4 + k // 2 for lane in range(signs.lanes)))
        flips = where(
            own & bitcast(splat(0x08040201 << k % 2 * 4, U32), U8) == 0, splat(0, U8, own.lanes), 255
        )
        return bitcast((magnitudes ^ flips) - flips + self.fmt.zero_point, U32)

    def _signs(self, tile: Tile, group: int) -> Vec:
        """A byte for each eight values."""
        word = tile["signs", group]
        if self.fmt.has_parity:
            word = parities = union([word << k & 127 << 8 * k for k in range(4)])
            for shift in (4, 2, 1):
                parities ^= parities << shift
            word |= parities & 0x80808080
        return bitcast(word, U8)

    def scale(self, tile: Tile, group: int) -> tuple[Vec, None]:
        c = (
            tile["signs", group] >> 28
            if self.fmt.has_parity
            else tile["scales", group // 2] >> group % 2 * 4 & 15
        )
        return tile["d", 0] * (1 / self.fmt.magnitudes[0]) * convert(bitcast(c * 2 + 1, I32), F32), None

    def encoder(self, weighted: bool, search: bool) -> Callable[..., None]:
        fmt, fit = self.fmt, _group_fitter(self.fmt)
        negligible, stretch = fmt.negligible, fmt.stretch
        number_of = traced(lambda word: take(entry_numbers(fmt.ggml_id), _cell(word)))

        @traced
        def take_signs(x: Ptr, w: Ptr, magnitudes: Ptr) -> Vec:
            """Of eight values."""
            negative = [x[i] < 0 for i in range(8)]
            if fmt.has_parity:
                flips = parity_flips(negative, [w[i] * x[i] * x[i] for i in range(8)])
                negative = [own ^ flip for own, flip in zip(negative, flips, strict=True)]
            for i, own in enumerate(negative):
                magnitudes[i] = where(own, -x[i], x[i])
            return union([where(own, 1 << i, 0) for i, own in enumerate(negative)])

        @traced
        def pack(start: Ptr, numbers: Ptr, signs: Ptr, d: Vec, c: Ptr) -> None:
            tile = Tile(fmt, start)
            tile["d", 0] = d
            tile.put_stream("codes", 8, [numbers[i] & 0xFF for i in range(64)])
            for j in range(8):
                sevens = [(signs[j] >> 8 * k & 127) << 7 * k for k in range(4)]
                tile["signs", j] = union([*sevens, c[j] << 28]) if fmt.has_parity else signs[j]
            if not fmt.has_parity:
                tile.put_stream("high", 1, [numbers[i] >> 8 for i in range(64)])
                for j in range(4):
                    tile["scales", j] = c[2 * j] | c[2 * j + 1] << 4

        @compiled
        def encode(x: Ptr, importance: Ptr, _: Vec, tile: Ptr) -> None:
            w, magnitudes, words, numbers = stack(32), stack(32), stack(8, I32), stack(64, I32)
            scales, signs, c = stack(8), stack(8, I32), stack(8, I32)
            variance = 2 * sum_of_squares(x, 256) / 256
            for j in range(8):
                group, bits = x + 32 * j, splat(0, I32)
                if weighted:
                    weigh(group, importance + 32 * j, variance, 32, w)
                else:
                    for i in range(32):
                        w[i] = group[i] * group[i]
                for i in range(0, 32, 8):
                    bits |= take_signs(group + i, w + i, magnitudes + i) << i
                scale, empty = fit(magnitudes, w, words), extent(magnitudes, 32)[1] < negligible
                scales[j], signs[j] = (
                    where(empty, 0.0, abs(scale)),
                    where(empty, 0, where(scale < 0, ~bits, bits)),
                )
                for k in range(8):
                    numbers[8 * j + k] = where(empty, 0, number_of(words[k]))
            d = highest(scales, 8) / 31
            for j in range(8):
                c[j] = whole_in(0.5 * (1.0 / d * scales[j] - 1.0), 0, 15)
            pack(tile, numbers, signs, d * stretch, c)

        return encode
