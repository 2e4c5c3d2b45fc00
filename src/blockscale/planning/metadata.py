"""Read the hyperparameters that a plan depends on, and label the output as llama-quantize does."""

from collections import Counter
from collections.abc import Iterable

from blockscale.errors import BlockscaleError
from blockscale.files.gguf.dialects import FILE_TYPE_KEY
from blockscale.files.model import Metadata, Model, Value, ValueType
from blockscale.formats import Format
from blockscale.planning.plan import PlannedTensor
from blockscale.planning.presets import PRESETS, Preset
from blockscale.planning.roles import block_of

LONGEST_TEXT = 127  # bytes, in a key or string that llama-quantize sets
_MOST_LAYERS = 2**16


def u32(number: int) -> Value:
    return Value(ValueType.UINT32, number)


def short_text(text: str) -> Value:
    cut = text.encode(errors="replace")[:LONGEST_TEXT]
    return Value(ValueType.STRING, cut.decode(errors="ignore"))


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
    if count > _MOST_LAYERS:
        raise BlockscaleError(
            f"{model.files[0]} claims {count:,} layers, so it is damaged; download it again"
        )
    return count


def mtp_layers(model: Model) -> range:
    count = layer_count(model)
    return range(max(count - hyperparameter(model, "nextn_predict_layers"), 0), count)


def with_edits(metadata: Metadata, edits: Iterable[tuple[str, Value]]) -> Metadata:
    """Setting a key moves it to the end, as it does in llama.cpp."""
    edited = dict(metadata)
    for key, value in edits:
        edited.pop(key, None)
        edited[key] = value
    return edited


def labels(metadata: Metadata, preset: Preset, tensors: Iterable[PlannedTensor]) -> Metadata:
    if preset.file_type is not None:
        file_type = u32(preset.file_type)
    else:
        file_type = metadata.get(FILE_TYPE_KEY) or u32(_guess_file_type(tensors))
    return {"general.quantization_version": u32(2), FILE_TYPE_KEY: file_type}


def _guess_file_type(tensors: Iterable[PlannedTensor]) -> int:
    """The first preset whose base type holds most of the weights; failing that, F32's."""
    weights: Counter[Format] = Counter()
    for tensor in tensors:
        weights[tensor.format] += tensor.weights
    commonest, _ = weights.most_common(1)[0]
    return next((preset.file_type or 0 for preset in PRESETS.values() if preset.base == commonest), 0)
