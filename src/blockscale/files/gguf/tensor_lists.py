"""Metadata that lists tensors by name, and so has to follow them."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from blockscale.files.model import Metadata, Value, ValueType

ROTATION_PREFIX = "prism.hadamard."  # of weights that are stored in a rotated basis
_EXTRA_PREFIX = "general.tensor_extra."  # each such key is an array with an item for each of the names
_EXTRA_NAMES, _ALLOWS_4_BIT_INPUT = f"{_EXTRA_PREFIX}name", f"{_EXTRA_PREFIX}prec_a4"
_LISTS = (_EXTRA_NAMES, f"{ROTATION_PREFIX}weight_names", f"{ROTATION_PREFIX}inverse_weight_names")


def with_renamed_tensors(metadata: Metadata, successors: Callable[[str], Iterable[str]]) -> Metadata:
    """`successors` gives the names that take a tensor's place: none, one or several."""
    metadata = dict(metadata)
    for key in _LISTS:
        if names := _names(metadata, key):
            renamed = [(place, new) for place, name in enumerate(names) for new in successors(name)]
            for column in _extra_columns(metadata, len(names)) if key == _EXTRA_NAMES else ():
                values = metadata[column].value
                metadata[column] = replace(metadata[column], value=[values[place] for place, _ in renamed])
            metadata[key] = replace(metadata[key], value=[new for _, new in renamed])
    return metadata


def with_8_bit_inputs(metadata: Metadata, tensors: Iterable[str]) -> Metadata:
    """Tell llama.cpp not to round these matrices' inputs to 4 bits, as it does for FP4 on some GPUs."""
    names, added = _names(metadata, _EXTRA_NAMES), dict.fromkeys(tensors, False)
    if not added:
        return metadata
    columns = _extra_columns(metadata, len(names))
    if set(columns) - {_ALLOWS_4_BIT_INPUT}:  # we would not know what to say of a new name there
        return metadata
    allowed = dict(zip(names, metadata[_ALLOWS_4_BIT_INPUT].value, strict=True)) if columns else {}
    allowed |= added
    return metadata | {
        _EXTRA_NAMES: Value(ValueType.ARRAY, list(allowed), ValueType.STRING),
        _ALLOWS_4_BIT_INPUT: Value(ValueType.ARRAY, list(allowed.values()), ValueType.BOOL),
    }


def is_rotated(metadata: Metadata) -> bool:
    return any(key.startswith(ROTATION_PREFIX) for key in metadata)


def _names(metadata: Metadata, key: str) -> list[str]:
    entry = metadata.get(key)
    return list(entry.value) if entry and entry.item_type is ValueType.STRING else []


def _extra_columns(metadata: Metadata, length: int) -> list[str]:
    return [
        key
        for key, entry in metadata.items()
        if key.startswith(_EXTRA_PREFIX) and key != _EXTRA_NAMES
        if entry.type is ValueType.ARRAY and len(entry.value) == length
    ]
