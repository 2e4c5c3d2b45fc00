"""Label the output as llama-quantize does."""

from collections import Counter
from collections.abc import Iterable

from blockscale.files.gguf.dialects import FILE_TYPE_KEY
from blockscale.files.model import Metadata, Value, ValueType
from blockscale.formats import Format
from blockscale.planning.plan import PlannedTensor
from blockscale.planning.presets import PRESETS, Preset

LONGEST_TEXT = 127  # bytes, in a key or string that llama-quantize sets


def u32(number: int) -> Value:
    return Value(ValueType.UINT32, number)


def short_text(text: str) -> Value:
    cut = text.encode(errors="replace")[:LONGEST_TEXT]
    return Value(ValueType.STRING, cut.decode(errors="ignore"))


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
        file_type = metadata.get(FILE_TYPE_KEY) or u32(guess_file_type(tensors))
    return {"general.quantization_version": u32(2), FILE_TYPE_KEY: file_type}


def guess_file_type(tensors: Iterable[PlannedTensor]) -> int:
    """The first preset whose base type holds most of the weights; failing that, F32's."""
    weights: Counter[Format] = Counter()
    for tensor in tensors:
        weights[tensor.format] += tensor.weights
    commonest, _ = weights.most_common(1)[0]
    return next((preset.file_type or 0 for preset in PRESETS.values() if preset.base == commonest), 0)
