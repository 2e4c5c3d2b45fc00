"""Sizes that the linear kernels and their callers share."""

from typing import NamedTuple

from blockscale.formats import BlockFormat, Format
from blockscale.simd.isa import Isa

# Activations are [token tile][block of 32][token] records. For float weights a record is 32 float32s.
# For block formats it is 32 signed bytes, then:
SCALE = 32  # float32
# For each of up to two groups, its sum: as an int32, times minus the weights' zero point; or, for
# weights that have offsets instead, as a float32, times the scale.
SUMS = 36

# A band is this many tiles of rows, stored block by block. For floats a block is [32 columns][rows].
ROW_TILES = 2


def record_bytes(fmt: Format) -> int:
    return 48 if isinstance(fmt, BlockFormat) else 128


def block_columns(fmt: Format) -> int:
    return max(fmt.block_size, 32)


class TileShape(NamedTuple):
    tokens: int
    unpacks: bool  # decode a band once into scratch memory, rather than again for each tile of tokens


def tile_shape(tokens: int, isa: Isa) -> TileShape:
    widest = 8 if isa.registers >= 32 else 4
    if tokens > widest:
        return TileShape(widest, unpacks=True)
    return TileShape(1 if tokens <= 1 else widest // 2, unpacks=False)
