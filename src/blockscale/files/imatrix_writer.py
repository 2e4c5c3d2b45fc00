"""Importance matrices as the bytes of llama.cpp's two formats."""

import math
import struct

import numpy as np

from blockscale.files.gguf.cursor import encode_text
from blockscale.files.gguf.writer import TensorEntry, lay_out
from blockscale.files.imatrix import COUNTS, SUMS, Totals
from blockscale.files.model import Value, ValueType
from blockscale.formats import F32


def gguf_bytes(totals: Totals, chunk_size: int) -> bytes:
    metadata = {
        "general.type": Value(ValueType.STRING, "imatrix"),
        # llama-quantize refuses an empty list.
        "imatrix.datasets": Value(ValueType.ARRAY, totals.datasets or ["unknown"], ValueType.STRING),
        "imatrix.chunk_count": Value(ValueType.UINT32, totals.chunk_count),
        "imatrix.chunk_size": Value(ValueType.UINT32, chunk_size),
    }
    tensors: dict[str, np.ndarray] = {}
    for name in sorted(totals.sums):
        tensors |= {name + SUMS: totals.sums[name], name + COUNTS: totals.counts[name][:, None]}
    layout = lay_out(metadata, [TensorEntry(name, values.shape, F32) for name, values in tensors.items()])
    data = bytearray(layout.header.ljust(layout.size, b"\0"))
    for offset, values in zip(layout.offsets, tensors.values(), strict=True):
        data[offset : offset + 4 * values.size] = values.astype("<f4").tobytes()
    return bytes(data)


def legacy_bytes(totals: Totals, chunk_size: int) -> bytes:
    seen = sorted(name for name, counts in totals.counts.items() if counts.any())
    parts = [struct.pack("<i", len(seen))]
    for name in seen:
        calls, means = math.ceil(totals.counts[name].max() / chunk_size), totals.means(name)
        values = means.astype(np.float32) * np.float32(calls)
        parts += _text(name), struct.pack("<ii", calls, means.size), values.astype("<f4").tobytes()
    parts += struct.pack("<i", totals.chunk_count), _text(totals.datasets[-1] if totals.datasets else "")
    return b"".join(parts)


def _text(text: str) -> bytes:
    raw = encode_text(text)
    return struct.pack("<i", len(raw)) + raw
