"""Sizes that the linear kernels and their callers share."""

from blockscale.formats import BlockFormat, Format
from blockscale.simd.isa import Isa

# Activations are [token tile][block of 32][token] records. For float weights a record is 32 float32s.
# For block formats it is 32 signed bytes, then:
SCALE = 32  # float32
# For each of up to two groups, a float32: its sum, times minus the weights' zero point if they have one.
SUMS = 36

# A band is this many tiles of rows, stored block by block. For floats a block is [32 columns][rows].
ROW_TILES = 2


def record_bytes(fmt: Format) -> int:
    return 48 if isinstance(fmt, BlockFormat) else 128


def block_columns(fmt: Format) -> int:
    return max(fmt.block_size, 32)


def token_tile(tokens: int, isa: Isa) -> int:
    """How many a product with floats takes at once. Rows of activations come in multiples of it."""
    widest = 8 if isa.registers >= 32 else 4
    return 1 if tokens <= 1 else widest if tokens > widest else widest // 2


def tile_height(fmt: Format, tile: int, tokens: int) -> int:
    """Block formats take all tokens as one tile: of an odd number of cache lines, which spreads its sets."""
    if not isinstance(fmt, BlockFormat):
        return tile
    return 1 if tokens == 1 else -(-tokens // 8) * 8 + 4
