"""Leave whole blocks out of a GGUF model."""

import copy
from collections.abc import Collection
from dataclasses import replace

from blockscale.errors import BlockscaleError
from blockscale.files.model import Metadata, Model, ValueType
from blockscale.pipeline.metadata import architecture_of, layer_count, mtp_layers, u32
from blockscale.pipeline.roles import BLOCK_PREFIX, block_of

# Keys that may hold one value for each block.
_PER_BLOCK_KEYS = (
    "feed_forward_length",
    "expert_feed_forward_length",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.sliding_window_pattern",
)


def renumbered(name: str, pruned: Collection[int]) -> str | None:
    """A tensor's name after pruning; None if it goes."""
    block = block_of(name)
    if block is None:
        return name
    if block in pruned:
        return None
    return BLOCK_PREFIX.sub(f"blk.{block - sum(gone < block for gone in pruned)}.", name, count=1)


def prune(model: Model, pruned: Collection[int]) -> Model:
    count = layer_count(model)
    if absent := [block for block in pruned if block >= count]:
        raise BlockscaleError(
            f"cannot prune layer {min(absent)}: {model.files[0]} has layers 0 to {count - 1}"
        )
    if len(pruned) == count:
        raise BlockscaleError(f"cannot prune every layer of {model.files[0]}; keep at least one")
    tensors = []
    for tensor in model.tensors:
        if name := renumbered(tensor.name, pruned):
            tensors.append(copy.copy(tensor))
            tensors[-1].name = name
    return replace(model, metadata=_pruned_metadata(model, pruned), tensors=tensors)


def _pruned_metadata(model: Model, pruned: Collection[int]) -> Metadata:
    metadata, prefix, count = dict(model.metadata), architecture_of(model), layer_count(model)
    metadata[f"{prefix}.block_count"] = u32(count - len(pruned))
    for key in (f"{prefix}.{name}" for name in _PER_BLOCK_KEYS):
        entry = metadata.get(key)
        if entry and entry.type == ValueType.ARRAY and len(entry.value) == count:
            metadata[key] = replace(entry, value=[v for i, v in enumerate(entry.value) if i not in pruned])
    if mtp := mtp_layers(model):
        key, left = f"{prefix}.nextn_predict_layers", sum(block not in pruned for block in mtp)
        metadata[key] = u32(left)
        if not left:
            del metadata[key]
    return metadata


def select_mtp(model: Model, mtp: str) -> Model:
    """`--mtp` for a GGUF source."""
    head = mtp_layers(model)
    if mtp == "keep" or (mtp == "drop" and not head):
        return model
    if mtp == "drop":
        return replace(prune(model, head), notes=[*model.notes, "left out the MTP head"])
    if not any(block_of(tensor.name) in head for tensor in model.tensors):
        raise BlockscaleError(f"{model.files[0]} has no MTP head, so --mtp only has nothing to write")
    tensors = [tensor for tensor in model.tensors if block_of(tensor.name) in (None, *head)]
    return replace(model, tensors=tensors, notes=[*model.notes, "left out every block but the MTP head"])
