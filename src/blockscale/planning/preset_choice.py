"""The preset of a request, which `--for` and a size target may leave to us."""

from collections.abc import Collection
from dataclasses import replace

from blockscale.errors import BlockscaleError
from blockscale.formats import FORK_FORMATS, Format
from blockscale.planning.gguf.planner import GgufPlanner
from blockscale.planning.presets import PRESETS, Preset, find_preset
from blockscale.planning.request import Request

# The labels by which people, Ollama and the hub tell sizes apart. Of two equally near, the first wins.
_SIZE_LABELS = [
    "Q4_K_M",
    "Q4_K_S",
    "IQ4_XS",
    "Q3_K_M",
    "Q3_K_L",
    "IQ3_M",
    "IQ3_S",
    "IQ3_XS",
    "Q2_K",
    "Q2_K_S",
    "Q5_K_M",
    "Q5_K_S",
    "Q6_K",
    "Q8_0",
]


def preset_for(request: Request) -> Preset:
    if request.for_ not in (None, "fork", "stock"):
        raise BlockscaleError(f"unknown --for {request.for_!r}; choose fork or stock")
    is_for_stock = request.for_ == "stock"
    preset = find_preset("Q4_K_M" if is_for_stock and not request.names_a_preset else request.preset)
    if is_for_stock and preset.base in FORK_FORMATS:
        raise BlockscaleError(
            f"stock llama.cpp does not load {preset.name}; choose a preset such as Q4_K_M, or use --for fork"
        )
    return preset


def nearest_preset(
    planner: GgufPlanner, size: int | None, bits_per_weight: float | None, listed_types: Collection[Format]
) -> Preset:
    """The stock preset whose file, of this model, comes closest to a target: one of a listed type, if any."""

    def distance(preset: Preset) -> float:
        recipe = replace(planner.recipe, preset=preset, allow_requantize=True)
        plan = replace(planner, recipe=recipe).job().plan
        if size:
            return abs(plan.size - size)
        return abs(sum(8 * t.nbytes - (bits_per_weight or 0) * t.weights for t in plan.tensors))

    of_those_types = [own for own in PRESETS.values() if own.base in listed_types and not own.outside_experts]
    return min(of_those_types or [PRESETS[name] for name in _SIZE_LABELS], key=distance)
