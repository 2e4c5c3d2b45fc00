"""A quantized weight matrix, packed for the product."""

import numpy as np

from blockscale.formats import BlockFormat
from blockscale.kernels.linear.layout import RECORD_BYTES, ROW_TILES, tile_shape
from blockscale.simd.cache import load_kernel
from blockscale.simd.isa import active_isa
from blockscale.simd.pool import parallel

_WEIGHTS_PER_GRAIN = 2**18
_ACTIVATIONS_PER_GRAIN = 2**14


def aligned_bytes(size: int) -> np.ndarray:
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size]


class PackedMatrix:
    """[rows, columns] weights in tiles for the active instruction set. Fill it with `put_rows`."""

    def __init__(self, fmt: BlockFormat, rows: int, columns: int, factor: float = 1.0) -> None:
        self.format, self.rows, self.columns, self.factor = fmt, rows, columns, factor
        self.isa = active_isa()
        self.band_rows = ROW_TILES * self.isa.lanes
        self.bands, self.blocks = -(-rows // self.band_rows), columns // fmt.block_size
        self.tiles = aligned_bytes(self.bands * self.band_rows * fmt.row_bytes(columns))
        self.address = self.tiles.ctypes.data

    def put_rows(self, first: int, data: np.ndarray) -> None:
        """Pack rows as GGUF stores them. Only the matrix's last rows may fill part of a band."""
        assert first % self.band_rows == 0 and first + len(data) <= self.rows
        data, bands = np.ascontiguousarray(data), -(-len(data) // self.band_rows)
        kernel = load_kernel("kernels.linear.kernel:tile_packer", self.format, isa=self.isa)
        tiles = self.address + first * self.format.row_bytes(self.columns)
        parallel(kernel, bands, data.ctypes.data, len(data), self.blocks, tiles, grain=self._grain(1))

    def multiply(self, x: np.ndarray, bias: np.ndarray | None, out: np.ndarray) -> None:
        """`out = x @ Wᵀ + bias`, for contiguous arrays and a float32 bias."""
        tokens, blocks, fmt = len(x), self.columns // 32, self.format
        shape = tile_shape(tokens, self.isa)
        padded = -(-tokens // shape.tokens) * shape.tokens
        activations = np.empty(padded * blocks * RECORD_BYTES, np.uint8)
        records = activations.ctypes.data

        quantize = load_kernel("kernels.linear.activations:activation_quantizer", x.dtype.name, isa=self.isa)
        arguments = x.ctypes.data, tokens, blocks, shape.tokens, fmt.zero_point, fmt.group_size, records
        parallel(quantize, padded, *arguments, grain=max(1, _ACTIVATIONS_PER_GRAIN // max(self.columns, 1)))

        kernel = load_kernel(
            "kernels.linear.kernel:quantized_product", fmt, shape, out.dtype.name, isa=self.isa
        )
        weights = self.address, self.rows, self.blocks, self.factor, 0 if bias is None else bias.ctypes.data
        parallel(kernel, self.bands, *weights, records, tokens, out.ctypes.data, grain=self._grain(tokens))

    def _grain(self, tokens: int) -> int:
        return max(1, _WEIGHTS_PER_GRAIN // max(self.band_rows * self.columns * tokens, 1))
