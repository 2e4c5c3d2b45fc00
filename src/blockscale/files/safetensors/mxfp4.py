"""A checkpoint's MXFP4 as GGUF's, without decoding it."""

import numpy as np

from blockscale.files.lazy_array import LazyArray
from blockscale.formats import MXFP4


class Mxfp4Blocks(LazyArray):
    """From bytes that hold neighbouring codes, the even one low, and a scale byte for each block."""

    def __init__(self, codes: LazyArray, scales: LazyArray) -> None:
        super().__init__((*codes.shape[:-1], MXFP4.row_bytes(2 * codes.columns)), codes.dtype)
        self._codes, self._scales = codes, scales

    def read(self, start: int, stop: int) -> np.ndarray:
        pairs = self._codes.read(start, stop).reshape(-1, MXFP4.block_size // 2)
        codes = np.stack([pairs & 15, pairs >> 4], axis=2).reshape(-1, MXFP4.block_size)
        blocks = MXFP4.from_codes(codes, self._scales.read(start, stop).reshape(-1, 1))
        return blocks.view(np.uint8).reshape(-1, self.columns)
