"""A weight matrix, or a stack of experts, packed for the product."""

import numpy as np

from blockscale.formats import BlockFormat, FloatFormat, Format
from blockscale.kernels.codec import decode_rows
from blockscale.kernels.linear.layout import ROW_TILES, TileShape, block_columns, record_bytes, tile_shape
from blockscale.simd.buffers import address_of, aligned_bytes
from blockscale.simd.cache import load_kernel
from blockscale.simd.isa import active_isa
from blockscale.simd.loader import Kernel
from blockscale.simd.pool import Launch

_WEIGHTS_PER_GRAIN = 2**16
_ACTIVATIONS_PER_GRAIN = 2**14


class PackedMatrix:
    """[matrices, rows, columns] weights in bands for the active instruction set. Fill it with `put_rows`."""

    def __init__(self, fmt: Format, rows: int, columns: int, matrices: int = 1) -> None:
        self.format, self.rows, self.columns = fmt, rows, columns
        self.isa = active_isa()
        self.band_rows = ROW_TILES * self.isa.lanes
        self.bands, self.blocks = -(-rows // self.band_rows), -(-columns // block_columns(fmt))
        self.factors = np.ones(matrices, np.float32)  # tensor scales
        band_bytes = self.band_rows * fmt.row_bytes(self.blocks * block_columns(fmt))
        self.tiles = aligned_bytes(matrices * self.bands * band_bytes).reshape(
            matrices, self.bands, band_bytes
        )
        self._weights = address_of(self.tiles), rows, self.blocks, address_of(self.factors)
        # Matrices that agree in this can share their activations.
        self.activation_form = (fmt.zero_point, fmt.group_size) if isinstance(fmt, BlockFormat) else (0, 0)

    def put_rows(self, first: int, data: np.ndarray, matrix: int = 0) -> bool:
        """Pack stored rows, from the start of a band. False if any is invalid. Safe from several threads."""
        assert first % self.band_rows == 0 and first + len(data) <= self.rows
        data, tiles = np.ascontiguousarray(data), self.tiles[matrix, first // self.band_rows :]
        kind = "block" if isinstance(self.format, BlockFormat) else "float"
        pack = self._kernel(f"packing:{kind}_packer", self.format)
        return not pack(address_of(data), len(data), self.columns, self.blocks, address_of(tiles))

    def decoded_rows(self, wanted: np.ndarray) -> np.ndarray:
        """An embedding's look-up, as float32. The caller has checked the row numbers."""
        if isinstance(self.format, FloatFormat):
            bands = self.tiles[0].view(self.format.dtype).reshape(self.bands, -1, self.band_rows)
            return bands[wanted // self.band_rows, : self.columns, wanted % self.band_rows].astype(np.float32)
        wanted = np.ascontiguousarray(wanted, np.int64)
        data = np.empty((len(wanted), self.format.row_bytes(self.columns)), np.uint8)
        fetch = self._kernel("packing:row_fetcher", self.format)
        fetch(self._weights[0], self.blocks, address_of(wanted), len(wanted), address_of(data))
        return decode_rows(data, self.format)

    def activation_bytes(self, tokens: int, shape: TileShape) -> int:
        return -(-tokens // shape.tokens) * shape.tokens * -(-self.columns // 32) * record_bytes(self.format)

    def activation_launch(
        self, x: np.ndarray, shape: TileShape, records: np.ndarray, order: np.ndarray | None = None
    ) -> Launch:
        """Contiguous `x` into `records`. `order` lists the rows to take, in whole tiles."""
        kernel = self._kernel(
            "activations:activation_packer", x.dtype.name, isinstance(self.format, BlockFormat)
        )
        tokens = -(-len(x) // shape.tokens) * shape.tokens if order is None else len(order)
        source = address_of(x), len(x), self.columns, address_of(order)
        arguments = *source, shape.tokens, *self.activation_form, address_of(records)
        return Launch(kernel, tokens, arguments, max(1, _ACTIVATIONS_PER_GRAIN // max(self.columns, 1)))

    def product_launch(
        self,
        records: np.ndarray,
        shape: TileShape,
        bias: np.ndarray | None,
        out: np.ndarray,
        adds: bool = False,
    ) -> Launch:
        """Contiguous `out` gets, or with `adds` gains, `x @ Wᵀ + bias`. The bias is float32."""
        kernel = self._kernel("product:product", self.format, shape, out.dtype.name, False)
        arguments = *self._weights, address_of(bias), address_of(records), address_of(out), len(out), adds
        return Launch(kernel, self.bands, arguments, self._grain(len(out)))

    def experts_launch(
        self,
        records: np.ndarray,
        shape: TileShape,
        groups: np.ndarray,
        bias: np.ndarray | None,
        out: np.ndarray,
    ) -> Launch:
        kernel = self._kernel("product:product", self.format, shape, out.dtype.name, True)
        arguments = *self._weights, address_of(bias), address_of(records), address_of(out), address_of(groups)
        return Launch(kernel, len(groups) * self.bands, arguments, self._grain(shape.tokens))

    def multiply(self, x: np.ndarray, bias: np.ndarray | None, out: np.ndarray) -> None:
        shape = tile_shape(len(x), self.isa)
        records = aligned_bytes(self.activation_bytes(len(x), shape))
        self.activation_launch(x, shape, records).run()
        self.product_launch(records, shape, bias, out).run()

    def _kernel(self, builder: str, *constants: Format | TileShape | str | bool) -> Kernel:
        return load_kernel(f"kernels.linear.{builder}", *constants, isa=self.isa)

    def _grain(self, tokens: int) -> int:
        return max(1, _WEIGHTS_PER_GRAIN // max(self.band_rows * self.columns * tokens, 1))
