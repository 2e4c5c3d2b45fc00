"""What the names and metadata of any GGUF model say about its blocks, whatever its architecture."""

import copy
import re

from blockscale.errors import BlockscaleError
from blockscale.files.model import LazyTensor, Model, ValueType

BLOCK_PREFIX = re.compile(r"blk\.([0-9]{1,9})\.")
MOST_LAYERS = 2**16


def block_of(name: str) -> int | None:
    match = BLOCK_PREFIX.match(name)
    return int(match[1]) if match else None


def scale_name(weight: str, kind: str = "scale") -> str:
    return weight.removesuffix("weight") + kind


def renamed(tensor: LazyTensor, name: str) -> LazyTensor:
    twin = copy.copy(tensor)
    twin.name = name
    return twin


def architecture_of(model: Model) -> str:
    entry = model.metadata.get("general.architecture")
    if entry is None or entry.type != ValueType.STRING or not model.tensors:
        kind = model.metadata.get("general.type")
        is_imatrix = kind is not None and str(kind.value) == "imatrix"
        cause = "it has no general.architecture" if model.tensors else "it has no tensors"
        raise BlockscaleError(
            f"{model.files[0]} is an importance matrix; pass it with --imatrix, and a model as the source"
            if is_imatrix
            else f"{model.files[0]} is not a model: {cause}; give a GGUF that holds a model's weights"
        )
    return entry.value


def hyperparameter(model: Model, name: str) -> int:
    """An integer under the architecture's prefix: the first layer's if each has its own, 0 if absent."""
    key = f"{architecture_of(model)}.{name}"
    entry = model.metadata.get(key)
    if entry is None:
        return 0
    value = next(iter(entry.value), 0) if entry.type == ValueType.ARRAY else entry.value
    if not hasattr(value, "__index__") or value < 0:
        raise BlockscaleError(f"{model.files[0]}: {key} is not a count; convert the model again")
    return int(value)


def layer_count(model: Model) -> int:
    """MTP blocks included. A vision tower's file has no such key, and its names decide."""
    blocks = (block_of(tensor.name) for tensor in model.tensors)
    count = hyperparameter(model, "block_count") or 1 + max(block or 0 for block in blocks)
    if count > MOST_LAYERS:
        raise BlockscaleError(
            f"{model.files[0]} claims {count:,} layers, so it is damaged; download it again"
        )
    return count


def mtp_layers(model: Model) -> range:
    count = layer_count(model)
    return range(max(count - hyperparameter(model, "nextn_predict_layers"), 0), count)
