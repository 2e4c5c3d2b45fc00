"""The codec of Q6_K."""

from collections.abc import Callable

from blockscale.formats.kquants import SymmetricKFormat
from blockscale.kernels.codecs.family import Codec
from blockscale.kernels.codecs.fitting import NEGLIGIBLE, fit_symmetric, peak, round_even
from blockscale.kernels.codecs.tile import Tile, quad_of
from blockscale.simd.vector import (
    F16,
    F32,
    I32,
    U32,
    Ptr,
    Vec,
    clamp,
    compiled,
    convert,
    minimum,
    round_to,
    splat,
    stack,
    traced,
    where,
)


class FamilyCodec(Codec[SymmetricKFormat]):
    needs_row_variance = False

    def quad(self, tile: Tile, quad: int) -> Vec:
        return tile.plane("codes", 4, 64, quad) | (tile.plane("high", 2, 32, quad) << 4)

    def scale(self, tile: Tile, group: int) -> tuple[Vec, None]:
        return tile["d", 0] * convert(tile["scales", group], F32), None

    def encoder(self, weighted: bool, search: bool) -> Callable[..., None]:
        @traced
        def pack(start: Ptr, quads: Ptr, d: Vec, c: Ptr) -> None:
            tile = Tile(self.fmt, start)
            tile["d", 0] = d
            for j in range(16):
                tile["scales", j] = c[j]
            tile.put_planes("codes", 4, 64, [quads[i] for i in range(64)])
            tile.put_planes("high", 2, 32, [quads[i] >> 4 for i in range(64)])

        @compiled
        def encode(x: Ptr, importance: Ptr, _: Vec, tile: Ptr) -> None:
            w, codes, quads, scales, c = stack(16), stack(256, I32), stack(64, U32), stack(16), stack(16, I32)
            for j in range(16):
                group = x + 16 * j
                for i in range(16):
                    w[i] = splat(importance[16 * j + i]) if weighted else group[i] * group[i]
                scales[j] = fit_symmetric(group, w, 16, 32, codes + 16 * j)
            extreme = peak(scales, 16)
            empty, gain = abs(extreme) < NEGLIGIBLE, -128.0 / extreme
            d = where(empty, 0.0, 1.0 / gain)
            for j in range(16):
                c[j] = where(empty, 0, convert(minimum(round_even(gain * scales[j]), 127), I32) << 24 >> 24)
                step = round_to(d, F16) * convert(c[j], F32)
                for i in range(16 * j, 16 * j + 16):
                    refitted = convert(clamp(round_even(x[i] / step), -32, 31), I32) + 32
                    codes[i] = where(empty, 0, where(step == 0, codes[i], refitted))
            for i in range(64):
                quads[i] = quad_of(codes + 4 * i)
            pack(tile, quads, d, c)

        return encode
