"""Lay a checkpoint's safetensors files out before any is written, so that slabs can land in any order."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blockscale.files.model import Shaped
from blockscale.files.safetensors.checkpoint import INDEX
from blockscale.files.safetensors.reader import DTYPES
from blockscale.files.staging.output import OutputFile

_METADATA = {"__metadata__": {"format": "pt"}}
_ALIGNMENT = 8


@dataclass(frozen=True)
class Entry(Shaped):
    name: str
    dtype: str  # a key of DTYPES
    shape: tuple[int, ...]

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize

    @property
    def nbytes(self) -> int:
        return self.weights * self.itemsize

    def described_at(self, begin: int) -> dict[str, Any]:
        offsets = [begin, begin + self.nbytes]
        return {self.name: {"dtype": self.dtype, "shape": self.shape, "data_offsets": offsets}}


def json_file(path: Path, content: dict[str, Any]) -> OutputFile:
    return OutputFile.holding(path, json.dumps(content, indent=2).encode() + b"\n")


def lay_out(
    folder: Path, groups: Sequence[Sequence[Entry]], limit: int
) -> tuple[list[OutputFile], dict[str, tuple[int, int]]]:
    """Files of at most `limit` bytes, an index if there are several, and each entry's file and offset.

    A group is never split.
    """
    shards, files = _split(groups, limit), []
    places: dict[str, tuple[int, int]] = {}
    for index, entries in enumerate(shards):
        table, begins, end = dict(_METADATA), {}, 0
        # The format allows no gaps, so only this order aligns every tensor.
        for entry in sorted(entries, key=lambda entry: -entry.itemsize):
            table |= entry.described_at(end)
            begins[entry.name], end = end, end + entry.nbytes
        header = _header(table)
        places |= {name: (index, len(header) + begin) for name, begin in begins.items()}
        number = f"-{index + 1:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
        files.append(OutputFile(folder / f"model{number}.safetensors", header, len(header) + end))
    if len(shards) > 1:
        total = sum(entry.nbytes for group in groups for entry in group)
        weight_map = {name: files[index].path.name for name, (index, _) in sorted(places.items())}
        files.append(json_file(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map}))
    return files, places


def _split(groups: Sequence[Sequence[Entry]], limit: int) -> list[list[Entry]]:
    shards: list[list[Entry]] = []
    room = 0
    for group in groups:
        needed = sum(entry.nbytes + len(_compact(entry.described_at(limit))) for entry in group)
        if needed > room:
            shards.append([])
            room = limit - len(_header(_METADATA)) - _ALIGNMENT
        shards[-1] += group
        room -= needed
    return shards


def _header(table: dict[str, Any]) -> bytes:
    text = _compact(table)
    text += b" " * (-len(text) % _ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


def _compact(table: dict[str, Any]) -> bytes:
    return json.dumps(table, separators=(",", ":")).encode()
