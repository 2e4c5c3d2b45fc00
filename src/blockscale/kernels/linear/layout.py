"""Sizes that the linear kernels and their callers share."""

from typing import NamedTuple

from blockscale.simd.isa import Isa

# Quantized activations are [token tile][block of 32][token] records: 32 signed bytes, then these.
SCALE = 32  # float32
CORRECTIONS = 36  # an int32 for each of up to two groups: minus the weights' zero point times its sum
SCALED_SUM = 44  # float32: what the weights' offset multiplies
RECORD_BYTES = 48

ROW_TILES = 2  # tiles of weights that are multiplied together; a packed matrix has whole such bands


class TileShape(NamedTuple):
    tokens: int
    unpacks: bool  # decode a band once into scratch memory, rather than again for each tile of tokens


def tile_shape(tokens: int, isa: Isa) -> TileShape:
    widest = 8 if isa.registers >= 32 else 4
    if tokens > widest:
        return TileShape(widest, unpacks=True)
    return TileShape(tokens if tokens <= 2 else widest // 2, unpacks=False)
