"""Deal the planned tensors out to files, and give each its offset."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

from blockscale.errors import BlockscaleError
from blockscale.files.gguf.shards import shard_metadata, shard_path
from blockscale.files.gguf.writer import lay_out
from blockscale.files.model import Metadata
from blockscale.files.staging.output import OutputFile
from blockscale.planning.job import Destination
from blockscale.planning.plan import OutputPlan, PlannedTensor
from blockscale.planning.runtimes import runtimes_for
from blockscale.words import format_size, some_of

Group = Sequence[PlannedTensor]

_MOST_SHARDS = 2**16 - 1  # split.count is a u16


def place(tensors: Group, metadata: Metadata, destination: Destination, source_shards: int = 1) -> OutputPlan:
    """Several files are named OUTPUT-0000i-of-0000N.gguf."""
    output, ids, limit = destination.path, destination.ids, destination.split_max_size
    groups: Sequence[Group]
    if destination.keep_split:
        groups = [[t for t in tensors if t.shard == shard] for shard in range(source_shards)]
    else:
        groups = _split_by_size(tensors, metadata, ids, limit)
    if len(groups) > _MOST_SHARDS:
        raise BlockscaleError(f"a GGUF has at most {_MOST_SHARDS} shards; raise --split-max-size")
    count, shards = len(groups), []
    placed: list[PlannedTensor] = []
    for index, group in enumerate(groups):
        keys = shard_metadata(metadata, index, count, len(tensors)) if count > 1 else metadata
        layout = lay_out(keys, group, ids=ids)
        path = shard_path(output, index, count) if count > 1 or destination.keep_split else output
        shards.append(OutputFile(path, layout.header, layout.size))
        placed += (replace(t, shard=index, offset=at) for t, at in zip(group, layout.offsets, strict=True))
    oversized = [shard.path.name for shard in shards if limit and shard.size > limit]
    warning = (
        f"one tensor, or the metadata, is alone over --split-max-size ({format_size(limit or 0)}) "
        f"in {some_of(oversized)}"
    )
    runtimes = runtimes_for(metadata, tensors, ids)
    return OutputPlan(
        tuple(placed), tuple(shards), warnings=(warning,) if oversized else (), runtimes=runtimes
    )


def _split_by_size(tensors: Group, metadata: Metadata, ids: str, limit: int | None) -> list[Group]:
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
