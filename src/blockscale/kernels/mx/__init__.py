"""Microscaling kernels. `launch` runs them on arrays; the other modules build them."""

from typing import NamedTuple

BLOCK = 32  # rows that share a column-wise scale
STRIP = 512  # columns that are worked on together; a multiple of 128


class Tile(NamedTuple):
    """What is transposed together."""

    rows: int  # a multiple of 64
    columns: int  # a multiple of 128

    @property
    def pitch(self) -> int:
        """In words of four rows. The extra cache line spreads a column of them over the cache's sets."""
        return self.columns + 16

    @property
    def words(self) -> int:
        return self.pitch * self.rows // 4


SMALL_TILE = Tile(128, 512)
LARGE_TILE = Tile(256, 1024)  # a quarter faster on large inputs, but too much for a thread's stack
