"""Ways in which codes narrower than a byte are packed, each with its inverse. The last axis holds them."""

import math

import numpy as np

from blockscale.array_api import Array, beside, cast, look_up, namespace


def codes_for(levels: Array, table: tuple[int, ...]) -> Array:
    """The first code that has each int8 level."""
    by_byte = np.zeros(256, np.uint8)
    for code, level in reversed(list(enumerate(table))):
        by_byte[level] = code
    return look_up(by_byte, levels.view(namespace(levels).uint8))


def places_in(table: np.ndarray, values: Array) -> Array:
    """Where a rising table has each value."""
    return namespace(values).searchsorted(beside(values, table), values.reshape(-1)).reshape(values.shape)


def pack_planes(codes: Array, bits: int, run: int) -> Array:
    """Lay successive runs of codes over the same `run` bytes, from the low bits up.

    With 4 bits and a run of 16, byte j holds code j in its low nibble and code j + 16 in its high one.
    """
    planes = (cast(codes, "uint8") & (2**bits - 1)).reshape(len(codes), -1, 8 // bits, run)
    shifted = planes << _shifts(planes, 8, bits)[:, None]
    return shifted.sum(axis=-2, dtype=planes.dtype).reshape(len(codes), -1)


def unpack_planes(packed: Array, bits: int, run: int) -> Array:
    planes = packed.reshape(len(packed), packed.shape[1] // run, 1, run) >> _shifts(packed, 8, bits)[:, None]
    return cast((planes & (2**bits - 1)).reshape(len(packed), packed.shape[1] * 8 // bits), "int16")


def pack_stream(codes: Array, bits: int) -> Array:
    """Code i takes bits `bits * i` and up of one little-endian integer."""
    return cast(_cut_anew(codes, bits, 8), "uint8")


def unpack_stream(packed: Array, bits: int) -> Array:
    return cast(_cut_anew(packed, 8, bits), "int16")


def _cut_anew(pieces: Array, old: int, new: int) -> Array:
    """A row of pieces of `old` bits, as pieces of `new` bits."""
    (rows, count), span = pieces.shape, math.lcm(old, new)
    word = "uint8" if span == 8 else "int32" if span < 32 else "int64"
    runs = (cast(pieces, word) & (2**old - 1)).reshape(rows, count * old // span, span // old)
    words = sum(runs[..., place, None] << place * old for place in range(span // old))
    return ((words >> _shifts(runs, span, new)) & (2**new - 1)).reshape(rows, count * old // new)


def _shifts(like: Array, span: int, bits: int) -> Array:
    return namespace(like).arange(0, span, bits, dtype=like.dtype, device=like.device)
