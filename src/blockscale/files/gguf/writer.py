"""Lay a GGUF file out before any of it is written, so that slabs can land in any order."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from blockscale.errors import BlockscaleError
from blockscale.files.gguf.dialects import dialect_named, relabelled
from blockscale.files.gguf.header import MAGIC, MAX_DIMENSIONS, VERSIONS, aligned, alignment_of
from blockscale.files.gguf.values import pack_string, pack_value
from blockscale.files.model import Metadata, Typed
from blockscale.formats import Format


@dataclass(frozen=True)
class TensorEntry(Typed):
    name: str
    shape: tuple[int, ...]
    format: Format


@dataclass(frozen=True)
class FileLayout:
    """All bytes that belong to neither the header nor a tensor are zero."""

    header: bytes  # with its padding
    offsets: list[int]  # of each tensor, from the start of the file
    size: int  # with the last tensor's padding


def lay_out(metadata: Metadata, entries: Sequence[TensorEntry], *, ids: str = "rocmfpx") -> FileLayout:
    """Tensors keep their order. Their type ids and general.file_type are put into the dialect `ids`."""
    dialect, alignment = dialect_named(ids), alignment_of(metadata)
    parts = [MAGIC, struct.pack("<IQQ", max(VERSIONS), len(entries), len(metadata))]
    for key, value in relabelled(metadata, dialect.written_file_type).items():
        try:
            parts += pack_string(key), pack_value(value)
        except (struct.error, OverflowError, UnicodeEncodeError) as error:
            kind = (value.type if value.item_type is None else value.item_type).name.lower()
            raise BlockscaleError(f"cannot store {key} as {kind}: {error}; correct its value") from None

    offsets: dict[str, int] = {}
    data_size = 0
    for entry in entries:
        if entry.name in offsets:
            raise BlockscaleError(f"two tensors are named {entry.name}; a GGUF file can hold only one")
        sizes = _gguf_shape(entry)
        type_id = dialect.tensor_id(entry.format, entry.name)
        parts.append(pack_string(entry.name))
        parts.append(struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, type_id, data_size))
        offsets[entry.name] = data_size
        data_size += aligned(entry.nbytes, alignment)

    parts.append(bytes(-sum(map(len, parts)) % alignment))
    header = b"".join(parts)
    return FileLayout(header, [len(header) + offset for offset in offsets.values()], len(header) + data_size)


def _gguf_shape(entry: TensorEntry) -> list[int]:
    """Row length first and, as llama.cpp writes it, no trailing 1s."""
    sizes = list(reversed(entry.shape)) or [1]
    while len(sizes) > 1 and sizes[-1] == 1:
        sizes.pop()
    if len(sizes) > MAX_DIMENSIONS or 0 in sizes:
        raise BlockscaleError(
            f"{entry.name} has the shape {entry.shape}; GGUF needs at most {MAX_DIMENSIONS} axes, none empty"
        )
    return sizes
