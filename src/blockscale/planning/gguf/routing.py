"""Choose each tensor's type: overrides first, then the preset, then a fallback if its rows do not fit."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from blockscale.errors import BlockscaleError
from blockscale.files.model import LazyTensor, Model
from blockscale.formats import (
    F16,
    IQ3_S,
    IQ3_XXS,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
    NVFP4,
    Q2_K,
    Q3_0_ROCMFPX,
    Q3_K,
    Q4_0,
    Q4_0_ROCMFP4,
    Q4_0_ROCMFP4_FAST,
    Q4_K,
    Q5_0,
    Q5_1,
    Q5_K,
    Q6_K,
    Q8_0,
    BlockFormat,
    FloatFormat,
    Format,
)
from blockscale.models.blocks import architecture_of, block_of, hyperparameter, layer_count
from blockscale.planning.plan import Decider, PlannedTensor
from blockscale.planning.presets import Preset
from blockscale.planning.recipe import Override, Recipe, exact_override
from blockscale.planning.roles import FEED_FORWARD, Role, is_eligible, role_of
from blockscale.planning.rules import LayerContext
from blockscale.planning.runtimes import UNKNOWN_TO_THE_FORK

# For rows that split into blocks of 32 but not into the type's own. All else falls back to F16.
_FALLBACKS: dict[Format, Format] = {Q2_K: Q4_0, Q3_K: Q4_0, Q4_K: Q5_0, Q5_K: Q5_1, Q6_K: Q8_0, NVFP4: Q5_0}
_FALLBACKS |= dict.fromkeys((IQ3_XXS, IQ3_S, IQ4_XS), IQ4_NL)
_SMALL_AND_SENSITIVE = {
    "glm5-next": r"attn_q_[ab]|nextn\.eh_proj",
    "muse-spark": r"ffn_latent|attn_gate\.weight",
}
_ROCMFP4_TYPES = (Q4_0_ROCMFP4, Q4_0_ROCMFP4_FAST)
_TOO_COARSE_FOR_MTP = (*_ROCMFP4_TYPES, Q3_0_ROCMFPX, Q4_0)


@dataclass(frozen=True)
class Traits:
    """What the presets ask about a model."""

    architecture: str
    layers: int
    experts: int
    tied: bool
    is_70b: bool  # as llama.cpp's loader classes it
    queries_per_key: int  # in the first layer; 0 if it has no attention

    @classmethod
    def of(cls, model: Model) -> "Traits":
        architecture, layers = architecture_of(model), layer_count(model)
        experts = hyperparameter(model, "expert_count")
        heads, key_heads = (hyperparameter(model, f"attention.head_count{kind}") for kind in ("", "_kv"))
        grouped_queries = key_heads not in (0, heads)
        is_70b = layers == 80 and (
            grouped_queries and experts != 8
            if architecture == "llama"
            else architecture in ("qwen2", "olmo", "deci")
        )
        tied = all(role_of(tensor.name) != Role.OUTPUT for tensor in model.tensors)
        return cls(architecture, layers, experts, tied, is_70b, key_heads and heads // key_heads)


def route(
    tensors: list[LazyTensor], traits: Traits, recipe: Recipe, has_imatrix: bool, is_calibrated: bool
) -> list[PlannedTensor]:
    """A type and a reason for each of `tensors`, which are in file order."""
    seen: Counter[Role] = Counter()
    planned, values = [], sum(role_of(tensor.name) == Role.V for tensor in tensors)
    for tensor in tensors:
        kept = PlannedTensor.copy_of(tensor, Decider.NEVER_QUANTIZED)
        if not is_eligible(tensor, traits.architecture):
            planned.append(kept)
            continue
        role = role_of(tensor.name)
        if role == Role.EMBEDDING and traits.tied:
            role = Role.TIED
        # In a dense model llama-quantize numbers the feed-forward layers by counting them. Overridden
        # tensors count here too, so that an override changes no tensor but its own.
        layer = seen[role] if role in FEED_FORWARD and traits.experts <= 1 else block_of(tensor.name) or 0
        place = LayerContext(layer, traits.layers, has_imatrix, is_calibrated, traits.queries_per_key)
        if role == Role.V and recipe.preset.is_upstreams_mix:
            place = place._replace(i=seen[role], n=values)
        seen[role] += 1
        asked = _asked_for(kept, role, recipe)
        if (not asked or asked[1] == Decider.PURE) and _keeps_its_trained_type(tensor, traits, recipe):
            asked = tensor.format, Decider.TRAINED_TYPE
        if asked:
            wanted, decider = asked
            reason = str(decider)
        else:
            decider = Decider.PRESET
            wanted, reason = _from_preset(kept, role, place, traits, recipe.preset)
        fitting = _fit(wanted, tensor.columns)
        chosen = replace(
            kept,
            format=fitting,
            reason=reason,
            decider=decider,
            wanted=None if fitting == wanted else wanted,
            search=recipe.search and isinstance(fitting, BlockFormat) and fitting.has_search,
        )
        _check_requantizing(chosen, recipe)
        planned.append(chosen)
    return planned


def idle_overrides(planned: list[PlannedTensor], recipe: Recipe) -> list[str]:
    """A warning for each override that decides no tensor."""
    flags: list[Decider | Override] = [*recipe.overrides]
    flags += [Decider.EMBEDDING_TYPE] if recipe.token_embedding_type else []
    flags += [Decider.OUTPUT_TYPE] if recipe.output_tensor_type else []
    deciders = {tensor.decider for tensor in planned}
    return [
        f"{flag} has no effect: it matches no tensor that can be quantized and is not already decided"
        for flag in flags
        if flag not in deciders
    ]


def mix_as_overrides(tensors: Sequence[PlannedTensor]) -> str:
    """The lines of a --tensor-type-file."""
    chosen = (t for t in tensors if t.decider != Decider.NEVER_QUANTIZED and len(t.shape) > 1)
    return "".join(f"{exact_override(tensor.name, tensor.format)}\n" for tensor in chosen)


def _asked_for(tensor: PlannedTensor, role: Role, recipe: Recipe) -> tuple[Format, Decider | Override] | None:
    """None leaves it to the preset's rules."""
    if tensor.name in recipe.mix:
        return recipe.mix[tensor.name], Decider.SIZE_TARGET
    if recipe.leave_output_tensor and tensor.name == "output.weight":
        return tensor.source, Decider.LEAVE_OUTPUT
    if recipe.token_embedding_type and role in (Role.EMBEDDING, Role.TIED):
        return recipe.token_embedding_type, Decider.EMBEDDING_TYPE
    if recipe.output_tensor_type and role == Role.OUTPUT:
        return recipe.output_tensor_type, Decider.OUTPUT_TYPE
    for override in recipe.overrides:
        if override.pattern.search(tensor.name):
            return override.format, override
    if recipe.output_tensor_type and role == Role.TIED:
        return recipe.output_tensor_type, Decider.OUTPUT_TYPE
    if recipe.preset.base is None:
        return tensor.source, Decider.COPY
    return (recipe.preset.base, Decider.PURE) if recipe.pure or recipe.preset.pure else None


def _keeps_its_trained_type(tensor: LazyTensor, traits: Traits, recipe: Recipe) -> bool:
    """gpt-oss has no 16-bit original, so any other type could only lose."""
    return recipe.keeps_trained_types and traits.architecture == "gpt-oss" and tensor.format == MXFP4


def _from_preset(
    tensor: PlannedTensor, role: Role, place: LayerContext, traits: Traits, preset: Preset
) -> tuple[Format, str]:
    """A type, and the reason for it."""
    assert preset.base
    # To the fork, the heads of latent attention are experts too.
    is_expert = "_exps." in tensor.name if traits.architecture in UNKNOWN_TO_THE_FORK else tensor.matrices > 1
    if preset.outside_experts and not is_expert:
        return preset.outside_experts, "preset: not an expert"
    small = _SMALL_AND_SENSITIVE.get(traits.architecture)
    if preset.is_upstreams_mix and small and re.search(small, tensor.name):
        return Q8_0, f"preset: rule for {traits.architecture}"
    for applies, rules, reason in (
        (traits.experts == 8, preset.with_eight_experts, "eight experts"),
        (traits.architecture == "falcon", preset.in_falcon, "rule for falcon"),
    ):
        if applies and role in rules:
            return rules[role].choose(place) or preset.base, f"preset: {reason}"
    promoted = preset.rules[role].choose(place) if role in preset.rules else None
    chosen = promoted or preset.base
    if role == Role.V and chosen in (Q3_K, Q4_K) and traits.is_70b:
        return Q5_K, "preset: 70B model"
    if role == Role.MTP_PROJECTION and chosen in _TOO_COARSE_FOR_MTP:
        return Q8_0, "preset: rule for mtp"
    return chosen, f"preset: rule for {role}" if promoted else "preset: base type"


def _fit(wanted: Format, columns: int) -> Format:
    return next(fmt for fmt in (wanted, _FALLBACKS.get(wanted, F16), F16) if columns % fmt.block_size == 0)


def _check_requantizing(tensor: PlannedTensor, recipe: Recipe) -> None:
    if tensor.copied or isinstance(tensor.source, FloatFormat) or recipe.allow_requantize:
        return
    if recipe.as_llama_quantize and tensor.source in (NVFP4, Q4_0) and tensor.format in _ROCMFP4_TYPES:
        return
    raise BlockscaleError(
        f"{tensor.name} is already quantized ({tensor.source.label}), and making it {tensor.format.label} "
        "cannot win back what was lost; start from the 16-bit model, if any, or pass --allow-requantize"
    )
