"""Leave whole blocks out of a GGUF model."""

from collections.abc import Collection
from dataclasses import replace

from blockscale.errors import BlockscaleError
from blockscale.files.gguf.tensor_lists import with_renamed_tensors
from blockscale.files.model import Metadata, Model, Value, ValueType
from blockscale.models.blocks import BLOCK_PREFIX, architecture_of, block_of, layer_count, mtp_layers, renamed

MTP_MODES = ("keep", "drop", "only")
# Keys that may hold one value for each block.
_PER_BLOCK_KEYS = (
    "feed_forward_length",
    "expert_feed_forward_length",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.sliding_window_pattern",
    "attention.recurrent_layers",
    "attention.rope_pattern",
    "attention.compress_ratios",
    "swiglu_clamp_exp",
    "swiglu_clamp_shexp",
)
# Keys that, as one number n, give every n-th block full attention.
_PERIOD_KEYS = ("full_attention_interval", "attention.sliding_window_pattern")
_UNSTATED_PERIODS = {"gemma2": 2, "gemma3": 6}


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
    tensors = [renamed(tensor, name) for tensor in model.tensors if (name := renumbered(tensor.name, pruned))]
    notes = [*model.notes, *_period_notes(model, pruned)]
    return replace(model, metadata=_pruned_metadata(model, pruned), tensors=tensors, notes=notes)


def _period_notes(model: Model, pruned: Collection[int]) -> list[str]:
    """llama.cpp tells a block's kind from its number, which pruning changes."""
    prefix = architecture_of(model)
    stated = [entry.value for key in _PERIOD_KEYS if (entry := model.metadata.get(f"{prefix}.{key}"))]
    period = stated[0] if stated else _UNSTATED_PERIODS.get(prefix)
    if type(period) is not int or period < 2:
        return []
    kept = [block for block in range(mtp_layers(model).start) if block not in pruned]
    if all(((old + 1) % period == 0) == ((new + 1) % period == 0) for new, old in enumerate(kept)):
        return []
    return [
        f"one layer in {period} has full attention, and pruning breaks that pattern, so llama.cpp will "
        f"refuse the file or run it wrongly; prune the last layers, or runs of {period}"
    ]


def _pruned_metadata(model: Model, pruned: Collection[int]) -> Metadata:
    prefix, count = architecture_of(model), layer_count(model)
    metadata = with_renamed_tensors(model.metadata, lambda name: filter(None, [renumbered(name, pruned)]))
    metadata[f"{prefix}.block_count"] = Value(ValueType.UINT32, count - len(pruned))
    for key in (f"{prefix}.{name}" for name in _PER_BLOCK_KEYS):
        entry = metadata.get(key)
        if entry and entry.type == ValueType.ARRAY and len(entry.value) == count:
            metadata[key] = replace(entry, value=[v for i, v in enumerate(entry.value) if i not in pruned])
    if mtp := mtp_layers(model):
        key, left = f"{prefix}.nextn_predict_layers", sum(block not in pruned for block in mtp)
        metadata[key] = Value(ValueType.UINT32, left)
        if not left:
            del metadata[key]
    return metadata


def select_mtp(model: Model, mtp: str) -> Model:
    """`--mtp` for a GGUF source."""
    if mtp == "keep":
        return model
    head = mtp_layers(model)
    if mtp == "drop":
        return replace(prune(model, head), notes=[*model.notes, "left out the MTP head"]) if head else model
    if not any(block_of(tensor.name) in head for tensor in model.tensors):
        raise BlockscaleError(f"{model.files[0]} has no MTP head, so --mtp only has nothing to write")
    tensors = [tensor for tensor in model.tensors if block_of(tensor.name) in (None, *head)]
    return replace(model, tensors=tensors, notes=[*model.notes, "left out every block but the MTP head"])
