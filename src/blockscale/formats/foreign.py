"""Stock types that we read but do not write."""

import numpy as np

from blockscale.errors import BlockscaleError
from blockscale.formats.record import Format


def decode_foreign(data: np.ndarray, fmt: Format) -> np.ndarray:
    """[rows, row bytes] to float32. The gguf package decodes all but the first three."""
    blocks = data.reshape(-1, fmt.block_bytes)
    with np.errstate(all="ignore"):
        if fmt.name == "q1_0":  # d, then a bit for each value: +d or -d
            signs = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little") * np.float32(2) - 1
            values = signs * blocks[:, :2].view(np.float16)
        elif fmt.name == "q8_k":  # d as float32, the levels, then their sums
            values = blocks[:, 4:260].view(np.int8) * blocks[:, :4].view(np.float32)
        elif fmt.name == "q8_1":  # d and a sum, then the levels
            values = blocks[:, 4:].view(np.int8) * blocks[:, :2].view(np.float16).astype(np.float32)
        else:
            return _decode_with_gguf(data, fmt)
    return values.reshape(len(data), -1)


def _decode_with_gguf(data: np.ndarray, fmt: Format) -> np.ndarray:
    import gguf  # slow to import

    try:
        return gguf.dequantize(data, gguf.GGMLQuantizationType(fmt.ggml_id))
    except NotImplementedError:
        raise BlockscaleError(
            f"cannot decode the type {fmt.label}; start from an F16 or BF16 model"
        ) from None
