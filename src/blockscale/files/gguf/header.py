"""Parse one GGUF file's header, and prove that its tensors fit the file."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from blockscale.errors import BlockscaleError
from blockscale.files.gguf.cursor import Cursor, damaged, open_input
from blockscale.files.gguf.dialects import CONTESTED_IDS, identify
from blockscale.files.gguf.foreign import SNIFF_BYTES, not_gguf
from blockscale.files.gguf.values import read_value
from blockscale.files.model import Metadata
from blockscale.formats import Format

MAGIC = b"GGUF"
VERSIONS = (2, 3)
MAX_DIMENSIONS = 4
ALIGNMENT_KEY = "general.alignment"
_DEFAULT_ALIGNMENT = 32
_ALIGNMENT_LIMIT = 2**24
_KEY_LIMIT = 2**16
_TENSOR_LIMIT = 2**18
_NAME_LIMIT = 2**16 - 1
_SMALLEST_KEY, _SMALLEST_TENSOR = 13, 24  # bytes of header


class StoredTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]  # NumPy's order
    type_id: int
    offset: int  # from the start of the data


@dataclass(frozen=True)
class Header:
    path: Path
    status: os.stat_result
    version: int
    metadata: Metadata
    alignment: int
    data_start: int
    tensors: list[StoredTensor]
    formats: dict[int, Format]  # by type id


def aligned(size: int, alignment: int) -> int:
    return size + -size % alignment


def alignment_of(metadata: Metadata) -> int:
    alignment = metadata[ALIGNMENT_KEY].value if ALIGNMENT_KEY in metadata else _DEFAULT_ALIGNMENT
    if type(alignment) is not int or not 1 <= alignment <= _ALIGNMENT_LIMIT:
        raise BlockscaleError(f"{ALIGNMENT_KEY} must be a whole number from 1 to {_ALIGNMENT_LIMIT:,}")
    return alignment


def read_header(path: Path) -> Header:
    with open_input(path) as file:
        start = file.read(SNIFF_BYTES)
        if not start.startswith(MAGIC):
            raise not_gguf(path, start)
        file.seek(0)
        cursor = Cursor(path, file)
        cursor.skip(len(MAGIC), "the header")
        version = _read_version(cursor)
        tensor_count, key_count = cursor.number("Q", "the header"), cursor.number("Q", "the header")
        metadata = _read_metadata(cursor, key_count)
        tensors = _read_tensor_list(cursor, tensor_count)
    try:
        alignment = alignment_of(metadata)
    except BlockscaleError as error:
        raise damaged(path, str(error)) from None
    data_start = aligned(cursor.position, alignment)
    formats = _formats_of(path, tensors)
    header = Header(path, cursor.status, version, metadata, alignment, data_start, tensors, formats)
    _check_extents(header)
    return header


def _read_version(cursor: Cursor) -> int:
    raw = cursor.take(4, "the header")
    version = int.from_bytes(raw, "little")
    if int.from_bytes(raw, "big") in VERSIONS:
        raise BlockscaleError(
            f"{cursor.path} is a big-endian GGUF file; make it little-endian with `gguf-convert-endian`"
        )
    if version not in VERSIONS:
        remedy = "convert the original model again" if version == 1 else "it is damaged or too new"
        raise BlockscaleError(
            f"{cursor.path} has GGUF version {version}, and only 2 and 3 are read; {remedy}"
        )
    return version


def _check_count(cursor: Cursor, count: int, things: str, smallest: int, limit: int) -> None:
    cursor.require(count * smallest, f"its list of {count:,} {things}")
    if count > limit:
        raise damaged(cursor.path, f"it lists {count:,} {things}, and the limit is {limit:,}")


def _read_name(cursor: Cursor, what: str) -> str:
    name = cursor.string(what)
    if not 0 < len(name) <= _NAME_LIMIT:
        raise damaged(cursor.path, f"{what} has {len(name):,} characters")
    return name


def _read_metadata(cursor: Cursor, count: int) -> Metadata:
    _check_count(cursor, count, "metadata keys", _SMALLEST_KEY, _KEY_LIMIT)
    metadata: Metadata = {}
    for _ in range(count):
        key = _read_name(cursor, "a metadata key")
        if key in metadata:
            raise damaged(cursor.path, f"the key {key} appears twice")
        metadata[key] = read_value(cursor, f"the value of {key}")
    return metadata


def _read_tensor_list(cursor: Cursor, count: int) -> list[StoredTensor]:
    _check_count(cursor, count, "tensors", _SMALLEST_TENSOR, _TENSOR_LIMIT)
    tensors: dict[str, StoredTensor] = {}
    for _ in range(count):
        name = _read_name(cursor, "a tensor's name")
        if name in tensors:
            raise damaged(cursor.path, f"the tensor {name} appears twice")
        what = f"the description of {name}"
        rank = cursor.number("I", what)
        if rank > MAX_DIMENSIONS:
            raise damaged(cursor.path, f"{name} has {rank} dimensions, and GGUF allows {MAX_DIMENSIONS}")
        shape = tuple(reversed([cursor.number("Q", what) for _ in range(rank)])) or (1,)
        if 0 in shape:
            raise damaged(cursor.path, f"{name} has a dimension of 0")
        tensors[name] = StoredTensor(name, shape, cursor.number("I", what), cursor.number("Q", what))
    return list(tensors.values())


def _formats_of(path: Path, tensors: list[StoredTensor]) -> dict[int, Format]:
    formats = {}
    for name, shape, type_id, _ in tensors:
        if type_id not in formats:
            fmt, _dialect = identify(type_id)
            if fmt is None:
                raise _foreign_type(path, name, type_id, "which blockscale does not know")
            formats[type_id] = fmt
        fmt = formats[type_id]
        if shape[-1] % fmt.block_size:
            misfit = f"rows of {shape[-1]} values, which do not split into {fmt.label} blocks"
            if type_id in CONTESTED_IDS:
                raise _foreign_type(path, name, type_id, f"but {misfit}")
            raise damaged(path, f"{name} has {misfit}")
    return formats


def _foreign_type(path: Path, name: str, type_id: int, detail: str) -> BlockscaleError:
    elsewhere = f" (that id is {CONTESTED_IDS[type_id]})" if type_id in CONTESTED_IDS else ""
    return BlockscaleError(
        f"{path}: {name} has the type id {type_id}, {detail}{elsewhere}; "
        "use the program that wrote the file, or start from the original model"
    )


def _check_extents(header: Header) -> None:
    """Each tensor must fit before the next one, and exactly so if forks disagree about its id."""
    path, data_size = header.path, header.status.st_size - header.data_start
    tensors = sorted(header.tensors, key=lambda tensor: tensor.offset)
    for index, (name, shape, type_id, offset) in enumerate(tensors):
        if offset % header.alignment:
            raise damaged(path, f"{name} does not start at a multiple of its alignment, {header.alignment}")
        fmt, weights = header.formats[type_id], math.prod(shape)
        size = fmt.row_bytes(weights)
        is_last = index == len(tensors) - 1
        room = (data_size if is_last else tensors[index + 1].offset) - offset
        if type_id in CONTESTED_IDS and room > 0 and not size <= room <= aligned(size, header.alignment):
            found = f"{room * fmt.block_size / weights:.3g} bytes for every {fmt.block_size} values"
            doubt = ", so the file is cut short or the type is another" if is_last and room < size else ""
            detail = f"but takes {found} where {fmt.label} takes {fmt.block_bytes}{doubt}"
            raise _foreign_type(path, name, type_id, detail)
        if room < size and not is_last:
            following = tensors[index + 1].name
            raise damaged(path, f"{name} (type id {type_id}, {size:,} bytes) overlaps {following}")
        if room < size:
            raise BlockscaleError(
                f"{path} is cut short, like an unfinished download: it has {header.status.st_size:,} bytes, "
                f"but {name} ends at byte {header.data_start + offset + size:,}; download it again"
            )
