"""A tile: one block from each of `lanes` rows, interleaved so that one load gives an item of every row.

It is as large as those blocks. The fields keep their order; packed codes are interleaved in words of
four bytes, and scales one by one.
"""

from collections.abc import Callable, Iterator, Sequence

from blockscale.formats import BlockFormat
from blockscale.simd.vector import (
    ELEMENTS,
    F16,
    I32,
    U8,
    U16,
    U32,
    Element,
    Ptr,
    Vec,
    bitcast,
    convert,
    load,
    native_lanes,
    pointer,
    store,
    traced,
)


def _items(fmt: BlockFormat) -> Iterator[tuple[str, Element, int, int]]:
    """Each field's name, item type, item count and offset in the block."""
    offset = 0
    for name, dtype, count in fmt.fields:
        element, count = (U32, count // 4) if name in ("codes", "high", "signs") else (ELEMENTS[dtype], count)
        yield name, element, count, offset
        offset += count * element.bits // 8


class Tile:
    """For traced code. Packed codes read as uint32, byte scales as int32, and fp16 as float32."""

    def __init__(self, fmt: BlockFormat, start: Ptr) -> None:
        self._fields = {
            name: pointer(start + offset * native_lanes(), element)
            for name, element, _, offset in _items(fmt)
        }

    def __getitem__(self, item: tuple[str, int]) -> Vec:
        v = load(self._fields[item[0]] + item[1] * native_lanes())
        return convert(v, I32) if v.element.bits == 8 else v

    def __setitem__(self, item: tuple[str, int], v: Vec) -> None:
        store(self._fields[item[0]] + item[1] * native_lanes(), v)

    def plane(self, field: str, bits: int, run: int, quad: int) -> Vec:
        """Codes 4 * quad and the next three, one to a byte. The inverse of `put_planes`."""
        words, planes = run // 4, 8 // bits
        word = self[field, quad // (words * planes) * words + quad % words]
        return (word >> (quad // words % planes * bits)) & (0x01010101 * (2**bits - 1))

    def put_planes(self, field: str, bits: int, run: int, quads: Sequence[Vec]) -> None:
        """The low `bits` of each byte, laid out as by formats.packing.pack_planes."""
        words, planes = run // 4, 8 // bits
        for index in range(len(quads) // planes):
            first = index // words * words * planes + index % words
            parts = [
                (quads[first + p * words] & (0x01010101 * (2**bits - 1))) << p * bits for p in range(planes)
            ]
            self[field, index] = union(parts)

    def stream(self, field: str, bits: int, quad: int) -> Vec:
        """Codes 4 * quad and the next three, one to a byte. The inverse of `put_stream`."""
        index, shift = divmod(4 * bits * quad, 32)
        packed = self[field, index] >> shift
        if shift + 4 * bits > 32:
            packed |= self[field, index + 1] << (32 - shift)
        pair, single = 2 ** (2 * bits) - 1, (2**bits - 1) * 0x00010001
        pairs = (packed & pair) | ((packed << (16 - 2 * bits)) & (pair << 16))
        return (pairs & single) | ((pairs << (8 - bits)) & (single << 8))

    def put_stream(self, field: str, bits: int, codes: Sequence[Vec]) -> None:
        """Codes of `bits` bits, laid out as by formats.packing.pack_stream."""
        words: list[list[Vec]] = [[] for _ in range(len(codes) * bits // 32)]
        for i, code in enumerate(codes):
            index, shift = divmod(bits * i, 32)
            words[index].append(bitcast(code, U32) << shift)
            if shift + bits > 32:
                words[index + 1].append(bitcast(code, U32) >> (32 - shift))
        for index, parts in enumerate(words):
            self[field, index] = union(parts)


def union(parts: Sequence[Vec]) -> Vec:
    return parts[0] if len(parts) == 1 else parts[0] | union(parts[1:])


@traced
def quad_of(codes: Ptr) -> Vec:
    """Four codes of 0..255 in the bytes of one word."""
    return bitcast(union([codes[i] << 8 * i for i in range(4)]), U32)


def block_copier(fmt: BlockFormat, to_tile: bool) -> Callable[..., None]:
    """`copy(tile, lane, block)` between one lane of a tile and a block as GGUF stores it."""

    @traced
    def copy(tile: Ptr, lane: Vec, block: Ptr) -> None:
        lanes = native_lanes()
        for _, element, count, offset in _items(fmt):
            raw = U16 if element == F16 else element
            interleaved = pointer(pointer(tile, U8) + offset * lanes, raw) + lane
            stored = pointer(block + offset, raw)
            for i in range(count):
                if to_tile:
                    interleaved[i * lanes] = stored[i]
                else:
                    stored[i] = interleaved[i * lanes]

    return copy
