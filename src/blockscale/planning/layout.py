"""Deal the planned tensors out to files, and give each its offset."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from blockscale.errors import BlockscaleError
from blockscale.files.gguf.shards import shard_metadata, shard_path
from blockscale.files.gguf.writer import lay_out
from blockscale.files.model import Metadata
from blockscale.planning.plan import Plan, PlannedTensor, Shard

Group = Sequence[PlannedTensor]

_MOST_SHARDS = 2**16 - 1  # split.count is a u16


def place(
    groups: Sequence[Group], metadata: Metadata, output: Path, ids: str, always_number: bool = False
) -> Plan:
    """One file for each group. Several are named OUTPUT-0000i-of-0000N.gguf."""
    if len(groups) > _MOST_SHARDS:
        raise BlockscaleError(f"a GGUF has at most {_MOST_SHARDS} shards; raise --split-max-size")
    count, tensor_count = len(groups), sum(map(len, groups))
    tensors: list[PlannedTensor] = []
    shards = []
    for index, group in enumerate(groups):
        keys = shard_metadata(metadata, index, count, tensor_count) if count > 1 else metadata
        layout = lay_out(keys, group, ids=ids)
        path = shard_path(output, index, count) if count > 1 or always_number else output
        shards.append(Shard(path, layout.header, layout.size))
        tensors += (replace(t, shard=index, offset=at) for t, at in zip(group, layout.offsets, strict=True))
    return Plan(tuple(tensors), tuple(shards))


def split_by_size(tensors: Group, metadata: Metadata, ids: str, limit: int | None) -> list[Group]:
    """Runs of tensors whose files, header included, are at most `limit` bytes.

    A tensor that is larger than the limit has a file to itself.
    """
    if limit is None or lay_out(metadata, tensors, ids=ids).size <= limit:
        return [tensors]
    groups: list[Group] = []
    while tensors:
        # Only the size of the split keys matters here, not their values.
        fitting = _count_that_fit(shard_metadata(metadata, min(len(groups), 1), 2, 0), tensors, ids, limit)
        # The first shard may hold the metadata alone.
        count = max(fitting, 1) if groups else fitting
        groups.append(tensors[:count])
        tensors = tensors[count:]
    return groups


def _count_that_fit(metadata: Metadata, tensors: Group, ids: str, limit: int) -> int:
    counts = range(1, len(tensors) + 1)
    return bisect_right(counts, limit, key=lambda count: lay_out(metadata, tensors[:count], ids=ids).size)
