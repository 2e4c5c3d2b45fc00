"""Types that we read but do not write."""

import numpy as np

from blockscale.errors import BlockscaleError
from blockscale.formats.packing import unpack_stream
from blockscale.formats.record import Format
from blockscale.formats.rocm import LAST_SCALE


class UndecodedRocmFormat(Format):
    """Its size and the place of its scales are known, so it can be checked and copied."""

    def invalid_blocks(self, data: np.ndarray) -> np.ndarray:
        return self.blocks(data)["scales"].max(axis=1) > LAST_SCALE


def _undecoded(name: str, ggml_id: int, bits: int, scales: int) -> Format:
    return UndecodedRocmFormat(name, ggml_id, 32, (("codes", "uint8", 4 * bits), ("scales", "uint8", scales)))


# Stock types that are newer than the gguf package.
Q2_0 = Format("q2_0", 42, 64, (("d", "float16", 1), ("codes", "uint8", 16)))
F8_E4M3 = Format("f8_e4m3", 43, 1, (("value", "uint8", 1),))
UNDECODED_ROCM_FORMATS = (
    _undecoded("q4_0_rocmi4", 108, bits=4, scales=1),
    _undecoded("q5_0_rocmfpx", 109, bits=5, scales=2),
    _undecoded("q7_0_rocmfpx", 110, bits=7, scales=2),
)


def cannot_decode(fmt: Format) -> BlockscaleError:
    return BlockscaleError(f"cannot decode the type {fmt.label}; start from an F16 or BF16 model")


def decode_foreign(data: np.ndarray, fmt: Format) -> np.ndarray:
    """[rows, row bytes] to float32. The gguf package decodes those that are not named here."""
    if isinstance(fmt, UndecodedRocmFormat):
        raise cannot_decode(fmt)
    blocks = data.reshape(-1, fmt.block_bytes)
    with np.errstate(all="ignore"):
        if fmt.name == "q1_0":  # d, then a bit for each value: +d or -d
            signs = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little") * np.float32(2) - 1
            values = signs * blocks[:, :2].view(np.float16)
        elif fmt == Q2_0:  # d, then two bits for each value: -d, 0, d or 2d
            values = (unpack_stream(blocks[:, 2:], 2) - np.float32(1)) * blocks[:, :2].view(np.float16)
        elif fmt == F8_E4M3:
            import ml_dtypes  # slow to import

            values = blocks.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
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
        raise cannot_decode(fmt) from None
