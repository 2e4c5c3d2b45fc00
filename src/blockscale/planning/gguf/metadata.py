"""Label the output: as llama-quantize does, unless that would mislead."""

from collections import Counter
from collections.abc import Iterable, Sequence

from blockscale.files.gguf.dialects import FILE_TYPE_KEY
from blockscale.files.gguf.tensor_lists import with_8_bit_inputs
from blockscale.files.model import Metadata, Value, ValueType
from blockscale.formats import FORK_FORMATS, IQ3_XXS, MXFP4, NVFP4, Format
from blockscale.planning.plan import Decider, PlannedTensor
from blockscale.planning.presets import FOREIGN_PRESETS, PRESETS
from blockscale.planning.recipe import Recipe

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


def labels(metadata: Metadata, recipe: Recipe, tensors: Sequence[PlannedTensor]) -> Metadata:
    preset = recipe.preset
    if preset.file_type is None:
        file_type = metadata.get(FILE_TYPE_KEY) or u32(guess_file_type(tensors))
    elif (
        recipe.as_llama_quantize
        or recipe.is_named_by_size
        or not (telling := _unlike_the_preset(recipe, tensors))
    ):
        file_type = u32(preset.file_type)
    else:
        file_type = u32(guess_file_type(telling))
    return {"general.quantization_version": u32(2), FILE_TYPE_KEY: file_type}


def _unlike_the_preset(recipe: Recipe, tensors: Sequence[PlannedTensor]) -> list[PlannedTensor]:
    """The tensors to name the file after, if the preset's name would mislead. ROCm types come first."""
    chosen = [tensor for tensor in tensors if tensor.decider != Decider.NEVER_QUANTIZED]
    rocm = [tensor for tensor in chosen if tensor.format in FORK_FORMATS]
    telling, is_followed = rocm or chosen, any(t.decider in (Decider.PRESET, Decider.PURE) for t in chosen)
    if not telling or (is_followed and recipe.preset.is_stock != bool(rocm)):
        return []
    return [] if _commonest(telling) == recipe.preset.base else telling


def for_weight_only_fp4(metadata: Metadata, tensors: Iterable[PlannedTensor]) -> Metadata:
    """Nothing has prepared these tensors for 4-bit activations, so the FP4 ones opt out of them."""
    return with_8_bit_inputs(metadata, (t.name for t in tensors if t.format in (MXFP4, NVFP4)))


def guess_file_type(tensors: Iterable[PlannedTensor]) -> int:
    """A preset whose base type holds most of the weights, its namesake if there is one; or else F32's."""
    commonest = _commonest(tensors)
    if commonest == IQ3_XXS:
        return FOREIGN_PRESETS[IQ3_XXS.label]
    presets = sorted(
        PRESETS.values(), key=lambda preset: not (preset.is_upstreams_mix and preset.name == commonest.label)
    )
    return next((preset.file_type or 0 for preset in presets if preset.base == commonest), 0)


def _commonest(tensors: Iterable[PlannedTensor]) -> Format:
    weights: Counter[Format] = Counter()
    for tensor in tensors:
        weights[tensor.format] += tensor.weights
    return weights.most_common(1)[0][0]
