"""Ways in which codes narrower than a byte are packed, each with its inverse. The last axis holds them."""

import numpy as np


def codes_for(levels: np.ndarray, table: tuple[int, ...]) -> np.ndarray:
    """The first code that has each int8 level."""
    by_byte = np.zeros(256, np.uint8)
    for code, level in reversed(list(enumerate(table))):
        by_byte[level] = code
    return by_byte[levels.view(np.uint8)]


def pack_planes(codes: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Lay successive runs of codes over the same `run` bytes, from the low bits up.

    With 4 bits and a run of 16, byte j holds code j in its low nibble and code j + 16 in its high one.
    """
    planes = (codes.astype(np.uint8) & (2**bits - 1)).reshape(len(codes), -1, 8 // bits, run)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.bitwise_or.reduce(planes << shifts, axis=-2).reshape(len(codes), -1)


def unpack_planes(packed: np.ndarray, bits: int, run: int) -> np.ndarray:
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    planes = packed.reshape(len(packed), packed.shape[1] // run, 1, run) >> shifts
    return (planes & (2**bits - 1)).reshape(len(packed), packed.shape[1] * 8 // bits).astype(np.int16)


def pack_stream(codes: np.ndarray, bits: int) -> np.ndarray:
    """Code i takes bits `bits * i` and up of one little-endian integer."""
    single_bits = np.unpackbits(codes.astype(np.uint8)[..., None], axis=-1, count=bits, bitorder="little")
    return np.packbits(single_bits.reshape(len(codes), -1), axis=-1, bitorder="little")


def unpack_stream(packed: np.ndarray, bits: int) -> np.ndarray:
    single_bits = np.unpackbits(packed, axis=-1, bitorder="little")
    codes = single_bits.reshape(len(packed), packed.shape[1] * 8 // bits, bits)
    return np.packbits(codes, axis=-1, bitorder="little")[..., 0].astype(np.int16)
