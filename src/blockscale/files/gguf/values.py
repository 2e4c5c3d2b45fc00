"""GGUF metadata values, from bytes and back."""

import io
import struct
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from blockscale.files.gguf.cursor import Cursor, damaged, decode_text, encode_text
from blockscale.files.model import Value, ValueType

_NUMBER_CODES = {
    ValueType.UINT8: "B",
    ValueType.INT8: "b",
    ValueType.UINT16: "H",
    ValueType.INT16: "h",
    ValueType.UINT32: "I",
    ValueType.INT32: "i",
    ValueType.UINT64: "Q",
    ValueType.INT64: "q",
    ValueType.FLOAT32: "f",
    ValueType.FLOAT64: "d",
    ValueType.BOOL: "?",
}
_NESTED_ARRAY_LIMIT = 4096  # the arrays inside one value, at all depths
_DEPTH_LIMIT = 16


class PackedArray(Sequence[Any]):
    """Numbers or strings as the file holds them, decoded on first use. Compares equal to a list.

    Quantizing only copies a vocabulary, so it need not make half a million strings of it.
    """

    def __init__(self, item_type: ValueType, length: int, raw: bytes) -> None:
        self.item_type = item_type
        self.raw = raw
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        if self.item_type is not ValueType.STRING:
            yield from (item for (item,) in struct.iter_unpack("<" + _NUMBER_CODES[self.item_type], self.raw))
            return
        read = io.BytesIO(self.raw).read
        for _ in range(self._length):
            yield decode_text(read(int.from_bytes(read(8), "little")))

    @cached_property
    def _items(self) -> list[Any]:
        return list(self)

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple | PackedArray) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"PackedArray({self.item_type.name}, {self._length} items)"


def read_value(cursor: Cursor, what: str) -> Value:
    """A type tag and its value. The items of an array of arrays are themselves Values."""
    nested_arrays = 0

    def read_type() -> ValueType:
        tag = cursor.number("I", what)
        if tag > max(ValueType):
            raise damaged(cursor.path, f"{what} has the unknown type {tag}")
        return ValueType(tag)

    def read_array(depth: int) -> Value:
        nonlocal nested_arrays
        item_type, length = read_type(), cursor.number("Q", what)
        start = cursor.position
        if item_type is ValueType.ARRAY:
            nested_arrays += length
            if nested_arrays > _NESTED_ARRAY_LIMIT or depth == _DEPTH_LIMIT:
                limits = f"{_NESTED_ARRAY_LIMIT} arrays or {_DEPTH_LIMIT} levels"
                raise damaged(cursor.path, f"{what} nests more than {limits}")
            return Value(ValueType.ARRAY, [read_array(depth + 1) for _ in range(length)], item_type)
        if item_type is ValueType.STRING:
            cursor.skip_strings(length, what)
        else:
            cursor.skip(length * struct.calcsize("<" + _NUMBER_CODES[item_type]), what)
        return Value(ValueType.ARRAY, PackedArray(item_type, length, cursor.since(start)), item_type)

    kind = read_type()
    if kind is ValueType.ARRAY:
        return read_array(depth=1)
    if kind is ValueType.STRING:
        return Value(kind, cursor.string(what))
    return Value(kind, cursor.number(_NUMBER_CODES[kind], what))


def pack_string(text: str | bytes) -> bytes:
    raw = text if isinstance(text, bytes) else encode_text(text)
    return len(raw).to_bytes(8, "little") + raw


def pack_value(value: Value) -> bytes:
    """The type tag and the value. Raises struct.error or OverflowError if it does not fit its type."""
    return struct.pack("<I", value.type) + _pack_untagged(value)


def _pack_untagged(value: Value) -> bytes:
    if value.type == ValueType.STRING:
        return pack_string(value.value)
    if value.type != ValueType.ARRAY:
        return struct.pack("<" + _NUMBER_CODES[value.type], value.value)

    items, item_type = value.value, value.item_type
    assert item_type is not None
    if isinstance(items, PackedArray) and items.item_type == item_type:
        raw = items.raw
    elif item_type == ValueType.STRING:
        raw = b"".join(map(pack_string, items))
    elif item_type == ValueType.ARRAY:
        raw = b"".join(map(_pack_untagged, items))
    else:
        numbers = items.tolist() if isinstance(items, np.ndarray) else items
        raw = struct.pack(f"<{len(items)}{_NUMBER_CODES[item_type]}", *numbers)
    return struct.pack("<IQ", item_type, len(items)) + raw
