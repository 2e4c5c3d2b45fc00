"""Inputs and expected bytes that the microscaling tests share."""

import zlib

import ml_dtypes
import numpy as np

from blockscale.formats import microscaling as reference
from blockscale.mx import DType

BF16 = np.dtype(ml_dtypes.bfloat16)
E4M3, E5M2 = DType.kFloat8E4M3, DType.kFloat8E5M2
FP8 = {E4M3: reference.MXFP8_E4M3, E5M2: reference.MXFP8_E5M2}

# CRC-32s for `known_matrix`, from an independent implementation that was checked against torchao.
# Each has a payload, compact scales and swizzled scales.
KNOWN_CRCS = {
    E4M3: {
        "rowwise": ("b80ebcca", "e3a62a4d", "70758e35"),
        "columnwise": ("819288e3", "5e79d9a1", "7a3d65a9"),
        "transposed": ("4771ff7f", "4d70ecf0", "7a3d65a9"),
    },
    E5M2: {
        "rowwise": ("beb74e93", "3bcecf6a", "b440d7b9"),
        "columnwise": ("4301bfa1", "0695fd5b", "d1091e09"),
        "transposed": ("30572c5c", "6d0386fe", "d1091e09"),
    },
}


def known_matrix():
    i, j = np.indices((160, 96))
    x = ((131 * i + 71 * j) % 509 - 254) * 2.0 ** ((3 * (i // 32) + 5 * (j // 32) + i % 7) % 13 - 12)
    return x.astype(BF16)


def crc(array):
    return f"{zlib.crc32(np.ascontiguousarray(array)):08x}"


def noise(*shape, dtype=BF16, seed=0):
    return (4 * np.random.default_rng(seed).standard_normal(shape, np.float32)).astype(dtype)


def every_pattern(dtype):
    """All 16-bit patterns as 256 x 256. For float32, those of bf16 with low bits that decide ties."""
    patterns = np.arange(2**16, dtype=np.uint32).reshape(256, 256)
    if np.dtype(dtype).itemsize == 2:
        return patterns.astype(np.uint16).view(dtype)
    low = np.random.default_rng(1).choice(np.uint32([0, 0, 1, 2, 0x8000, 0xFFFF]), patterns.shape)
    return (patterns << 16 | low).view(dtype)


def hostile_matrix(dtype):
    """Every pattern: among its neighbours, alone in a block, and shuffled. Then noise with zeros in it."""
    rng, patterns = np.random.default_rng(2), every_pattern(dtype)
    alone = np.where(np.eye(32, dtype=bool)[np.arange(256) % 32][:, np.arange(256) % 32], patterns, 0)
    sparse = noise(256, 256, dtype=dtype) * (rng.random((256, 256)) < 0.5).astype(dtype)
    parts = [patterns, patterns.T, alone.astype(dtype), rng.permuted(patterns), sparse]
    return np.concatenate([*parts, np.zeros((256, 32), dtype)], axis=1)


def padded(scales):
    return np.pad(scales, [(0, -scales.shape[0] % 128), (0, -scales.shape[1] % 4)])


def swizzled(scales):
    """Padded row-wise scales in GEMM order, flat."""
    lines, blocks = scales.shape
    return scales.reshape(lines // 128, 4, 32, blocks // 4, 4).transpose(0, 3, 2, 1, 4).ravel()


def expected_rowwise(x, fp8_dtype):
    fmt = FP8[fp8_dtype]
    data, scales = reference.quantize(x, fmt, reference.e8m0_rule("rceil", fmt.element))
    return data, padded(scales)


def fields(tensor):
    return (
        tensor._rowwise_data,
        tensor._rowwise_scale_inv,
        tensor._columnwise_data,
        tensor._columnwise_scale_inv,
    )
