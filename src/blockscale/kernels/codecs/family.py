"""What a family of formats supplies to the encoder, the decoder and the quantized matmul."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from importlib import import_module
from typing import Generic, TypeVar

from blockscale.formats import BlockFormat
from blockscale.kernels.codecs.tile import Tile
from blockscale.simd.vector import Ptr, Vec, compiled, is_finite, sqrt

Family = TypeVar("Family", bound=BlockFormat)


class Codec(ABC, Generic[Family]):
    """The decode step is `quad` and `scale`, which are traced. The encode step is `encoder`."""

    needs_row_variance = True  # when there is an importance vector
    variance_skips_non_finite = False

    def __init__(self, fmt: Family) -> None:
        self.fmt = fmt

    @abstractmethod
    def quad(self, tile: Tile, quad: int) -> Vec:
        """Levels 4 * quad and the next three of each row, plus the zero point, in the bytes of a word."""

    def signed_quad(self, tile: Tile, quad: int) -> Vec:
        """The same without the zero point, where that is 128."""
        return self.quad(tile, quad) ^ 0x80808080

    @abstractmethod
    def scale(self, tile: Tile, group: int) -> tuple[Vec, Vec | None]:
        """A group's scale, and its offset if the format has one."""

    def valid_scale(self, tile: Tile, group: int) -> tuple[Vec, Vec | None]:
        """The same, in a tile that is known not to be `invalid`."""
        return self.scale(tile, group)

    def invalid(self, tile: Tile) -> Vec:
        """Format.invalid_blocks, traced."""
        return ~is_finite(sum(tile[name, 0] for name, dtype, _ in self.fmt.fields if dtype == "float16"))

    @abstractmethod
    def encoder(self, weighted: bool, search: bool) -> Callable[..., None]:
        """Compiled `encode(x, importance, row_variance, tile)`, for the block's vectors `x`."""


def codec_for(fmt: BlockFormat) -> Codec:
    """`fmt` must be one of the builder's constants, or the cache would miss an edit to its codec."""
    return import_module(f"blockscale.kernels.codecs.{fmt.kernels}").FamilyCodec(fmt)


@compiled
def weigh(x: Ptr, importance: Ptr, variance: Vec, count: int, w: Ptr) -> None:
    """formats.arithmetic.row_weights."""
    for i in range(count):
        w[i] = importance[i] * sqrt(variance + x[i] * x[i])
